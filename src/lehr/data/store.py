"""A token store: a source's tokens and documents in two flat files, read by memory map.

`store.json` says how much of them is valid. It is replaced only after they are synced, so a build that
is killed loses at most the work since its last commit.
"""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from lehr.errors import Refusal
from lehr.files import check_format, explaining_map, read_json, write_json

FORMAT = 1
DOCUMENT = np.dtype([("end", "<i8"), ("line", "<i8"), ("file", "<u4"), ("bucket", "<u2")])


@dataclass
class Manifest:
    dtype: str  # follows the tokenizer's largest id
    separators: int  # tokens added to each document
    description: str  # what it was built from, for `lehr cache`
    format: int = FORMAT
    complete: bool = False
    tokens: int = 0  # with separators
    documents: int = 0
    text_bytes: int = 0
    largest_id: int = 0
    bad_records: int = 0
    first_bad_record: list = field(default_factory=list)  # file number, line, problem
    files_done: int = 0  # where a build carries on:
    records_done: int = 0  # in the next file
    has_answers: bool = False  # a store of samples, with a byte for each token that says if it is in one
    partial_samples: int = 0  # of which the template leaves text out

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        """None where there is no store, or a damaged one, which is simply built again."""
        path = folder / "store.json"
        try:
            content = read_json(path)
        except Refusal:
            return None
        check_format(path, content, FORMAT)
        manifest = cls(**content)
        files = manifest.file_sizes(folder).items()
        return (
            manifest if all(path.exists() and path.stat().st_size >= size for path, size in files) else None
        )

    def write(self, folder: Path) -> None:
        # A store of text stays as an earlier lehr, which may share the cache, reads it.
        left_out = () if self.has_answers else ("has_answers", "partial_samples")
        write_json(
            folder / "store.json", {key: value for key, value in asdict(self).items() if key not in left_out}
        )

    def file_sizes(self, folder: Path) -> dict[Path, int]:
        return {
            folder / "tokens.bin": self.tokens * np.dtype(self.dtype).itemsize,
            folder / "documents.bin": self.documents * DOCUMENT.itemsize,
        } | ({folder / "answers.bin": self.tokens} if self.has_answers else {})


class Store:
    def __init__(self, folder: Path, manifest: Manifest, file_labels: list[str]) -> None:
        self.folder = folder
        self.manifest = manifest
        self.file_labels = file_labels

    def map(self) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and documents. Each map holds a file open for as long as it lives."""
        manifest = self.manifest
        tokens = _mapped(self.folder / "tokens.bin", manifest.dtype, manifest.tokens)
        return tokens, _mapped(self.folder / "documents.bin", DOCUMENT, manifest.documents)

    def leading(self, documents: int) -> "Store":
        """With only so many of its first documents."""
        manifest = self.manifest
        if documents >= manifest.documents:
            return self
        tokens = int(self.map()[1]["end"][documents - 1])
        sizes = {
            "documents": documents,
            "tokens": tokens,
            "text_bytes": manifest.text_bytes * tokens // manifest.tokens,
        }
        return Store(self.folder, replace(manifest, **sizes), self.file_labels)  # type: ignore[arg-type]

    def map_answers(self) -> np.ndarray:
        return _mapped(self.folder / "answers.bin", "bool", self.manifest.tokens)


def _mapped(path: Path, dtype: str | np.dtype, count: int) -> np.ndarray:
    with explaining_map(path):
        return np.memmap(path, dtype, "r", shape=count).view(np.ndarray)
