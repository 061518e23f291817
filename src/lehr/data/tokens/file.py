"""One file of ids, and the arrays in a file, by memory map."""

import mmap
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from lehr.errors import Refusal
from lehr.files import explaining_map

NO_STARTS = np.zeros(0, np.int64)
HELD_BYTES = 2**22
DAMAGED = "Copy or write the set again."


class Mapped:
    """A set may have thousands of files, so only the last few that were read stay open."""

    def __init__(self, path: Path) -> None:
        try:
            self.path = path
            self.size = path.stat().st_size
        except OSError as error:
            raise Refusal(f"Cannot read {path}: {error.strerror}. Check the path.") from None

    def array(self, dtype: str | np.dtype, count: int, offset: int = 0) -> np.ndarray:
        """The caller has checked that the file is long enough."""
        return np.frombuffer(_map_of(self), dtype, count, offset) if count else np.zeros(0, dtype)

    def let_go(self) -> None:
        """Of the pages that were read. They stay in the system's cache, but no longer swell the process."""
        if self.size > HELD_BYTES and hasattr(mmap, "MADV_DONTNEED"):
            _map_of(self).madvise(mmap.MADV_DONTNEED)

    def refusal(self, problem: str, way_out: str = DAMAGED) -> Refusal:
        return Refusal(f"{self.path} {problem}. {way_out}")


@lru_cache(maxsize=64)
def _map_of(file: Mapped) -> mmap.mmap:
    try:
        with file.path.open("rb") as opened, explaining_map(file.path):
            return mmap.mmap(opened.fileno(), file.size, access=mmap.ACCESS_READ)
    except ValueError:
        raise file.refusal("has become shorter since it was opened") from None
    except OSError as error:
        raise Refusal(f"Cannot read {file.path}: {error.strerror}. Check the path.") from None


@dataclass
class TokenFile:
    """With no index. Positions count tokens from the start of the file's ids."""

    data: Mapped
    dtype: np.dtype
    tokens: int
    offset: int = 0  # of the first id, in bytes
    documents: int | None = None
    vocab_size: int | None = None  # if the format records it

    @property
    def label(self) -> str:
        return str(self.data.path)

    @property
    def has_boundaries(self) -> bool:
        return self.documents is not None

    @property
    def has_mask(self) -> bool:
        return False

    def ids(self, low: int, high: int) -> np.ndarray:
        self.data.let_go()
        return self.data.array(self.dtype, high - low, self.offset + low * self.dtype.itemsize)

    def starts(self, low: int, high: int) -> np.ndarray:
        """The positions in this range at which a document opens."""
        return NO_STARTS

    def counted(self, low: int, high: int) -> np.ndarray:
        """Which of these tokens are targets."""
        return np.ones(high - low, bool)

    def check_index(self, entries: int) -> None:
        """Up to this many of its first entries."""


def whole_ids(data: Mapped, dtype: np.dtype) -> int:
    """How many there are in a file that holds nothing else."""
    count, rest = divmod(data.size, dtype.itemsize)
    if rest:
        raise data.refusal(f"is truncated, or its ids are not {dtype.name}: it has {data.size:,} bytes")
    return count
