"""One checkpoint: weights, optimizer state, tokenizer and record, under checksums.

Data position, rate and phase follow from the step, so they are not saved.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lehr.checkpoint.record import Record
from lehr.data.tokenizer import Tokenizer
from lehr.files import check_format, read_json, writing_folder

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
WEIGHTS, OPTIMIZER, DESCRIPTION, CHECKSUMS = (
    "model.safetensors",
    "optimizer.safetensors",
    "checkpoint.json",
    "checksums.json",
)
FILES = {WEIGHTS, OPTIMIZER, DESCRIPTION, CHECKSUMS, *Tokenizer.FILES}


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    def damage(self) -> str | None:
        """What is wrong with it, if anything. This reads every byte."""
        if missing := sorted(name for name in FILES if not (self.path / name).is_file()):
            return f"{missing[0]} is missing"
        try:
            checksums = json.loads((self.path / CHECKSUMS).read_bytes())
            changed = [
                name for name in sorted(FILES - {CHECKSUMS}) if _checksum(self.path / name) != checksums[name]
            ]
        except (ValueError, KeyError, TypeError):
            changed = [CHECKSUMS]
        except OSError as error:
            return f"{error.filename} cannot be read"
        return f"{changed[0]} fails its checksum" if changed else None

    def describe(self) -> tuple[int, Record]:
        """The step and the record."""
        path = self.path / DESCRIPTION
        content = read_json(path)
        check_format(path, content, FORMAT)
        return content["step"], Record.from_json(content["record"], path)

    def load(self, name: str, into: Mapping[str, "Tensor"]) -> None:
        """WEIGHTS or OPTIMIZER, a tensor at a time."""
        from safetensors import safe_open

        with safe_open(self.path / name, "pt") as file:
            for key, tensor in into.items():
                tensor.detach().copy_(file.get_tensor(key))

    def write(
        self,
        step: int,
        record: Record,
        tokenizer: Tokenizer,
        weights: dict[str, "Tensor"],
        optimizer: dict[str, "Tensor"],
    ) -> None:
        with writing_folder(self.path) as folder:
            save_tensors(weights, folder / WEIGHTS)
            save_tensors(optimizer, folder / OPTIMIZER)
            tokenizer.save(folder)
            description = {"format": FORMAT, "step": step, "record": record.to_json()}
            (folder / DESCRIPTION).write_text(json.dumps(description, indent=2), encoding="utf-8")
            checksums = {file.name: _checksum(file) for file in sorted(folder.iterdir())}
            (folder / CHECKSUMS).write_text(json.dumps(checksums, indent=2), encoding="utf-8")


def save_tensors(tensors: dict[str, "Tensor"], path: Path, metadata: dict[str, str] | None = None) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    path.touch()
    mode = path.stat().st_mode  # the library's file is private to its owner, whatever the umask
    try:
        save_file(tensors, path, metadata or {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(mode)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
