"""A source as an endless stream of tokens with random access: `read(start, count)`.

A pass reads the segments in turn, and each segment's chunks in a seeded order that is new for every pass.
A segment's last, short chunk comes last and is filled up from the segment's start, so no token is dropped
and none repeats before the segment is used up.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np

from lehr.data.permutation import Permutation
from lehr.data.selection import Origin, Selection
from lehr.values import IGNORED


class Tokens(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray  # the token that follows each input in the text, whatever the shuffle does
    starts: np.ndarray  # the input opens a document, or follows a jump in the text
    ends: np.ndarray  # the target belongs to another document


class PackedRow(Tokens):
    """Of samples, which are always isolated. Targets that do not count are IGNORED already."""


class TokenSource(Protocol):
    def read(self, start: int, count: int) -> Tokens: ...

    def origins(self, start: int, count: int) -> list[Origin]: ...


def read_in_order(selection: Selection, start: int, count: int) -> Tokens:
    ids, opens = selection.read(start, count + 1)
    starts = opens[:-1].copy()
    starts[0] = True
    counted = selection.counted(start + 1, count)
    return Tokens(
        ids[:-1], ids[1:] if counted is None else np.where(counted, ids[1:], IGNORED), starts, opens[1:]
    )


def pass_length(tokens: int, chunk_length: int) -> int:
    return -(-tokens // chunk_length) * chunk_length


class Stream:
    def __init__(
        self,
        segments: Sequence[Selection],
        chunk_length: int,
        seed: int | None,
        window: int | None = None,
        tokens_per_pass: int | None = None,
    ) -> None:
        """Without a seed, chunks come in order. With a window, they stay within groups of that many."""
        self._segments, self._chunk_length, self._seed, self._window = segments, chunk_length, seed, window
        self._offsets = [0, *accumulate(pass_length(segment.tokens, chunk_length) for segment in segments)]
        self._pass_length = min(self._offsets[-1], tokens_per_pass or self._offsets[-1])

    def read(self, start: int, count: int) -> Tokens:
        parts = [read_in_order(*stretch) for stretch in self._stretches(start, count)]
        return parts[0] if len(parts) == 1 else Tokens(*map(np.concatenate, zip(*parts, strict=True)))

    def origins(self, start: int, count: int) -> list[Origin]:
        stretches = self._stretches(start, count)
        return list(dict.fromkeys(origin for part, *span in stretches for origin in part.origins(*span)))

    def _stretches(self, start: int, count: int) -> Iterator[tuple[Selection, int, int]]:
        while count:
            passes, position = divmod(start, self._pass_length)
            index = bisect_right(self._offsets, position) - 1
            segment = self._segments[index]
            chunk, skipped = divmod(position - self._offsets[index], self._chunk_length)
            whole_chunks = segment.tokens // self._chunk_length
            if self._seed is not None and chunk < whole_chunks:
                first = chunk - chunk % self._window if self._window else 0
                size = min(self._window or whole_chunks, whole_chunks - first)
                keys = (index, passes, first) if first else (index, passes)
                chunk = first + Permutation(size, self._seed, *keys)[chunk - first]
            length = min(count, self._chunk_length - skipped, self._pass_length - position)
            yield segment, chunk * self._chunk_length + skipped, length
            start, count = start + length, count - length
