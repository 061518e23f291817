"""The rows of a step as arrays, and how data-parallel ranks deal them out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lehr.data.stream import PackedRow, Tokens
from lehr.values import IGNORED


@dataclass(frozen=True)
class Batch:
    """Arrays are [rows, seq_len]. `labels[r, i]` is the target at position i, or IGNORED."""

    input_ids: np.ndarray
    labels: np.ndarray
    starts: np.ndarray | None  # where documents open, if they are isolated
    keys: np.ndarray | None = None  # [rows], which seed dropout; none outside training
    sources: np.ndarray | None = None  # [rows, sources], 1 where a row is from it; none for a single one
    real: np.ndarray | None = None  # the inputs that are no padding, prompts too; without it, all
    given: Mapping[str, np.ndarray] = field(default_factory=dict)  # for the objective: [rows], or like labels

    @classmethod
    def of(cls, rows: Sequence[Tokens], isolate: bool) -> "Batch":
        inputs, targets, starts, ends, real = map(np.stack, zip(*rows, strict=True))
        isolated = np.array([[isolate or isinstance(row, PackedRow)] for row in rows])
        if not isolated.any():
            return cls(inputs, targets, None, real=real)
        # Alone, a document's end would have nothing to predict.
        return cls(inputs, np.where(ends & isolated, IGNORED, targets), starts & isolated, real=real)

    def rows(self, part: slice | list[int]) -> "Batch":
        others = (None if x is None else x[part] for x in (self.starts, self.keys, self.sources, self.real))
        given = {name: array[part] for name, array in self.given.items()}
        return Batch(self.input_ids[part], self.labels[part], *others, given=given)  # type: ignore[misc,arg-type]

    def padded(self, rows: int) -> "Batch":
        """To this many rows, with empty ones."""

        def pad(array: Any, value: int = 0) -> Any:
            if array is None or len(array) == rows:
                return array
            return np.concatenate([array, np.full((rows - len(array), *array.shape[1:]), value, array.dtype)])

        others = map(pad, (self.starts, self.keys, self.sources, self.counted))
        given = {name: pad(array) for name, array in self.given.items()}
        return Batch(pad(self.input_ids), pad(self.labels, IGNORED), *others, given=given)  # type: ignore[misc]

    @property
    def counted(self) -> np.ndarray:
        """The tokens in the experts' load."""
        return np.ones(self.input_ids.shape, bool) if self.real is None else self.real

    @property
    def supervised(self) -> int:
        return int((self.labels != IGNORED).sum())


@dataclass(frozen=True)
class DataRank:
    """One of `count` data-parallel ranks, which take a step's rows in turn, `together` at a time."""

    index: int = 0
    count: int = 1
    together: int = 1

    def rows(self, total: int) -> list[int]:
        return [row for row in range(total) if row // self.together % self.count == self.index]

    def padded_size(self, total: int) -> int:
        """The number of rows to which every rank fills its own up."""
        return -(-total // (self.count * self.together)) * self.together


ALL_ROWS = DataRank()
