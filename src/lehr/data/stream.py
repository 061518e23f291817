"""Rows of tokens, and a source as an endless stream of them with random access.

An epoch of running text reads the segments in turn, and each segment's chunks in a seeded order that is new
for every epoch. A segment's last, short chunk comes last and is filled up from the segment's start, so no
token is dropped and none repeats before the segment is used up.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np

from lehr.config.sources import Source
from lehr.data.permutation import Permutation
from lehr.data.selection import Origin, Selection
from lehr.values import IGNORED


class Tokens(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray  # the token that follows each input in the text, whatever the shuffle does
    starts: np.ndarray  # the input opens a document, or follows a jump in the text
    ends: np.ndarray  # the target belongs to another document
    real: np.ndarray  # the input is no padding


class PackedRow(Tokens):
    """Of samples, which are always isolated. Targets that do not count are IGNORED already."""


@dataclass(frozen=True)
class StepRow:
    """A row of a step. Only the rank that it falls to reads it."""

    source: str
    width: int
    tokens: int  # that it counts for
    read: Callable[[], Tokens]
    origins: Callable[[], list[Origin]]
    given: Mapping[str, int] = field(
        default_factory=dict
    )  # for the objective; only a row of an answer has any


class Stream(Protocol):
    """One source as the plan takes it. A `start` is a position in it, in tokens."""

    def is_empty(self, start: int, seq_len: int) -> bool:
        """Whether the row only fills up the last step of an epoch."""

    def row(self, start: int, seq_len: int) -> StepRow: ...

    def needed_width(self, starts: Sequence[int], seq_len: int) -> int:
        """Of a step that is a number of samples, and so may have narrower rows than `seq_len`."""

    def packed(self, starts: Sequence[int], seq_len: int, width: int) -> list[StepRow]:
        """The rows of such a step."""


class Portion(Protocol):
    """The training or the held-out part of a source, as fixed rows that have every target once."""

    @property
    def tokens(self) -> int: ...

    def row_count(self, seq_len: int) -> int: ...

    def row_at(self, number: int, seq_len: int) -> Tokens: ...


def read_in_order(selection: Selection, start: int, count: int) -> Tokens:
    ids, opens = selection.read(start, count + 1)
    starts = opens[:-1].copy()
    starts[0] = True
    counted = selection.counted(start + 1, count)
    targets = ids[1:] if counted is None else np.where(counted, ids[1:], IGNORED)
    return Tokens(ids[:-1], targets, starts, opens[1:], np.ones(count, bool))


def in_whole_chunks(tokens: int, chunk_length: int) -> int:
    return -(-tokens // chunk_length) * chunk_length


@dataclass(frozen=True)
class TextPortion:
    selection: Selection

    @property
    def tokens(self) -> int:
        return self.selection.tokens

    def row_count(self, seq_len: int) -> int:
        return -(-(self.tokens - 1) // seq_len)

    def row_at(self, number: int, seq_len: int) -> Tokens:
        start = number * seq_len
        text = read_in_order(self.selection, start, seq_len)
        exists = start + np.arange(seq_len) < self.tokens - 1
        return text._replace(targets=np.where(exists, text.targets, IGNORED), real=exists)


class TextStream:
    def __init__(
        self, name: str, source: Source, segments: Sequence[Selection], chunk_length: int, run_seed: int
    ) -> None:
        self._name = name
        self._segments = segments
        self._chunk_length = chunk_length
        self._seed = source.order_seed(run_seed)
        self._window = source.shuffle_window
        self._offsets = [0, *accumulate(in_whole_chunks(part.tokens, chunk_length) for part in segments)]
        self._epoch_tokens = min(self._offsets[-1], source.tokens_per_pass or self._offsets[-1])

    def is_empty(self, start: int, seq_len: int) -> bool:
        return False

    def row(self, start: int, seq_len: int) -> StepRow:
        read = partial(self._read, start, seq_len)
        origins = partial(self._origins, start, seq_len)
        return StepRow(self._name, seq_len, seq_len, read, origins)

    def needed_width(self, starts: Sequence[int], seq_len: int) -> int:
        return seq_len

    def packed(self, starts: Sequence[int], seq_len: int, width: int) -> list[StepRow]:
        return [self.row(start, seq_len) for start in starts]

    def _read(self, start: int, count: int) -> Tokens:
        parts = [read_in_order(*stretch) for stretch in self._stretches(start, count)]
        return parts[0] if len(parts) == 1 else Tokens(*map(np.concatenate, zip(*parts, strict=True)))

    def _origins(self, start: int, count: int) -> list[Origin]:
        stretches = self._stretches(start, count)
        return list(dict.fromkeys(origin for part, *span in stretches for origin in part.origins(*span)))

    def _stretches(self, start: int, count: int) -> Iterator[tuple[Selection, int, int]]:
        """Each as its segment, its start in that, and its length."""
        while count:
            epoch, position = divmod(start, self._epoch_tokens)
            index = bisect_right(self._offsets, position) - 1
            place, skipped = divmod(position - self._offsets[index], self._chunk_length)
            chunk = self._chunk_at(place, index, epoch)
            length = min(count, self._chunk_length - skipped, self._epoch_tokens - position)
            yield self._segments[index], chunk * self._chunk_length + skipped, length
            start += length
            count -= length

    def _chunk_at(self, place: int, segment: int, epoch: int) -> int:
        """Without a seed, chunks come in order. With a window, they stay within groups of that many."""
        whole_chunks = self._segments[segment].tokens // self._chunk_length
        if self._seed is None or place >= whole_chunks:
            return place
        first = place - place % self._window if self._window else 0
        size = min(self._window or whole_chunks, whole_chunks - first)
        keys = (segment, epoch, first) if first else (segment, epoch)
        return first + Permutation(size, self._seed, *keys)[place - first]
