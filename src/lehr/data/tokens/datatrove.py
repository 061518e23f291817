"""A shard of datatrove (nanotron's Nanoset): X.ds, and perhaps X.ds.index, X.ds.metadata and X.ds.loss."""

import re
from bisect import bisect_left
from pathlib import Path

import numpy as np

from lehr.data.tokens.file import DAMAGED, NO_STARTS, Mapped, TokenFile, whole_ids
from lehr.data.tokens.flat import unstated_type
from lehr.errors import Refusal
from lehr.files import read_text

SIDECARS = (".index", ".metadata", ".loss")
DTYPES: dict[int, np.dtype] = {2: np.dtype("<u2"), 4: np.dtype("<u4")}


class DatatroveFile(TokenFile):
    def __init__(self, path: Path, dtype: np.dtype | None) -> None:
        data = Mapped(path)
        index, metadata, mask = (path.with_name(path.name + end) for end in SIDECARS)
        self._index, self._mask = (Mapped(file) if file.exists() else None for file in (index, mask))
        self._count = whole_ids(self._index, np.dtype("<u8")) if self._index else 0
        indexed = int(self._ends()[-1]) if self._count else 0
        if metadata.exists():
            width, tokens = _read_metadata(metadata)
            dtype = DTYPES[width]
            if data.size != tokens * width:
                state = "is truncated" if data.size < tokens * width else "is too long"
                sizes = f"{data.size:,} bytes, and {metadata.name} says {tokens:,} tokens of width {width}"
                raise data.refusal(f"{state}, or its ids have another width: it has {sizes}")
        elif indexed and data.size in (2 * indexed, 4 * indexed):
            dtype = DTYPES[data.size // indexed]
        dtype = dtype or unstated_type(data)
        super().__init__(data, dtype, whole_ids(data, dtype), documents=self._count if self._index else None)
        if self._index and indexed != self.tokens:
            sizes = f"it ends at token {indexed:,}, and {path.name} has {self.tokens:,} of {dtype.name}"
            raise self._index.refusal(f"disagrees with its data, so one of them may be truncated: {sizes}")
        if self._mask and self._mask.size != self.tokens:
            raise self._mask.refusal(f"has {self._mask.size:,} entries for {self.tokens:,} tokens")

    @property
    def has_mask(self) -> bool:
        return self._mask is not None

    def starts(self, low: int, high: int) -> np.ndarray:
        if not self._index:
            return NO_STARTS
        self._index.let_go()
        ends = self._ends()
        first, last = (bisect_left(ends, edge) for edge in (low, high))
        self._check(max(0, first - 1), last + 1)
        return ends[first:last].astype(np.int64)

    def counted(self, low: int, high: int) -> np.ndarray:
        return self._mask.array("u1", high - low, low) != 0 if self._mask else super().counted(low, high)

    def check_index(self, entries: int) -> None:
        self._check(0, entries)

    def _ends(self) -> np.ndarray:
        return self._index.array("<u8", self._count) if self._index else NO_STARTS

    def _check(self, first: int, last: int) -> None:
        ends = self._ends()[first:last]
        wrong = ends > self.tokens
        wrong[1:] |= ends[1:] < ends[:-1]
        if self._index and wrong.any():
            raise self._index.refusal(
                f"disagrees with its data: document {first + wrong.argmax():,} is misplaced"
            )


def _read_metadata(path: Path) -> tuple[int, int]:
    """Bytes a token, and tokens."""
    if not (match := re.match(r"\s*.*\|([24])\s*\n\s*(\d{1,19})\s", read_text(path, limit_mb=1) + "\n")):
        raise Refusal(f"{path} does not give a token width of 2 or 4 and then a count. {DAMAGED}")
    return int(match[1]), int(match[2])
