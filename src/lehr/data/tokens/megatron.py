"""Megatron's pair of a .bin with the ids and an .idx with sequences and documents."""

import struct
from bisect import bisect_left
from pathlib import Path

import numpy as np

from lehr.data.tokens.file import Mapped, TokenFile

MAGIC = b"MMIDIDX\x00\x00"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, type of the ids, sequences, documents + 1
DTYPES = dict(enumerate(map(np.dtype, ("<u1", "<i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2")), 1))


class MegatronFile(TokenFile):
    def __init__(self, path: Path) -> None:
        self._index = index = Mapped(path.with_suffix(".IDX" if path.suffix.isupper() else ".idx"))
        header = index.array("u1", min(index.size, HEADER.size)).tobytes()
        if not MAGIC.startswith(header[: len(MAGIC)]):
            raise index.refusal("is no Megatron index", "For bare ids beside it, set `format: bin`.")
        if len(header) < HEADER.size:
            raise index.refusal("is truncated within its header")
        _, version, code, self._sequences, self._edges = HEADER.unpack(header)
        if version != 1 or code not in DTYPES:
            raise index.refusal(f"has version {version} and type code {code}; lehr reads 1, and 1 to 8")
        size = HEADER.size + 12 * self._sequences + 8 * self._edges
        if self._sequences and index.size == size + self._sequences:
            raise index.refusal("is multimodal", "lehr trains on text only.")
        if index.size != size:
            state = "is truncated" if index.size < size else "is too long"
            raise index.refusal(f"{state}: it has {index.size:,} bytes, and its header says {size:,}")

        data = Mapped(path)
        dtype = DTYPES[code]
        lengths, places, edges = self._columns()
        if not len(edges) or edges[0] != 0 or edges[-1] != self._sequences or places[:1].any():
            raise index.refusal("has documents that do not cover its sequences")
        needed = int(places[-1]) + int(lengths[-1]) * dtype.itemsize if self._sequences else 0
        super().__init__(data, dtype, data.size // dtype.itemsize, documents=self._edges - 1)
        self._check_sequences(0, 2)  # a wrong width shows here, and would else pass for a truncation
        if data.size != needed:
            state = "is truncated" if data.size < needed else "disagrees with its index"
            sizes = f"it has {data.size:,} bytes, and {index.path.name} says {needed:,} of {dtype.name}"
            raise data.refusal(f"{state}: {sizes}")

    def starts(self, low: int, high: int) -> np.ndarray:
        self._index.let_go()
        _, places, edges = self._columns()
        first, last = (bisect_left(places, edge * self.dtype.itemsize) for edge in (low, high))
        self._check_sequences(max(0, first - 1), last + 1)
        begin, end = (bisect_left(edges, sequence) for sequence in (first, last))
        self._check_documents(max(0, begin - 1), end + 1)
        opening = edges[begin:end]
        starts = places[opening[opening < len(places)]] // self.dtype.itemsize
        return starts[(low <= starts) & (starts < high)]

    def check_index(self, entries: int) -> None:
        self._check_sequences(0, entries)
        self._check_documents(0, entries)

    def _columns(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each sequence's length and first byte, and each document's first sequence."""
        count = self._sequences
        array = self._index.array
        lengths = array("<i4", count, HEADER.size)
        places = array("<i8", count, HEADER.size + 4 * count)
        return lengths, places, array("<i8", self._edges, HEADER.size + 12 * count)

    def _check_sequences(self, first: int, last: int) -> None:
        lengths, places = (column[first:last].astype(np.int64) for column in self._columns()[:2])
        wrong = lengths < 0
        wrong[:-1] |= np.diff(places) != lengths[:-1] * self.dtype.itemsize
        if wrong.any():
            raise self._index.refusal(
                f"disagrees with its data: sequence {first + wrong.argmax():,} does not end where the next "
                f"begins, at a width of {self.dtype.itemsize} bytes a token"
            )

    def _check_documents(self, first: int, last: int) -> None:
        edges = self._columns()[2][first:last]
        if (wrong := (np.diff(edges, prepend=0) < 0) | (edges > self._sequences)).any():
            raise self._index.refusal(
                f"disagrees with its data: document {first + wrong.argmax():,} is misplaced"
            )
