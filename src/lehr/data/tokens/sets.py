"""Token files one after another, as a selection that training and evaluation read like a store's."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Protocol

import numpy as np

from lehr.config.run import HOLDOUT_BUCKETS
from lehr.config.sources import Source
from lehr.data.selection import Origin, Selection, Split, held_out_ranges
from lehr.errors import Refusal

# What is looked at when a set is opened, over all its files.
CHECKED_TOKENS = 2**24
CHECKED_ENTRIES = 2**20
HASHED_TOKENS = 2**22
LONGEST_DOCUMENT = 2**20  # that the holdout moves an edge past


class Part(Protocol):
    """What `TokenFile` offers."""

    tokens: int
    documents: int | None
    vocab_size: int | None

    @property
    def label(self) -> str: ...

    @property
    def has_boundaries(self) -> bool: ...

    @property
    def has_mask(self) -> bool: ...

    def ids(self, low: int, high: int) -> np.ndarray: ...

    def starts(self, low: int, high: int) -> np.ndarray: ...

    def counted(self, low: int, high: int) -> np.ndarray: ...

    def check_index(self, entries: int) -> None: ...


class TokenSet:
    def __init__(
        self, parts: Sequence[Part], source: Source, vocab_size: int = 0, eos_id: int | None = None
    ) -> None:
        """Only ids below `vocab_size` can be read. `eos_id` ends a document where a part records none."""
        self.parts = [part for part in parts if part.tokens]
        self.vocab_size = vocab_size
        self.eos_id = eos_id
        self._source = source
        self._offsets = [0, *accumulate(part.tokens for part in self.parts)]
        self.tokens = min(self._offsets[-1], source.max_tokens or self._offsets[-1])
        if self.tokens < 2:
            raise Refusal(f"{parts[0].label} holds no tokens to train on. Check the path.")
        masks = source.ignore_id is not None or not source.predict_starts
        self.has_mask = masks or any(part.has_mask for part in self.parts)

    @property
    def documents(self) -> int | None:
        counts = [part.documents for part in self.parts if part.documents is not None]
        return sum(counts) if len(counts) == len(self.parts) and self.tokens == self._offsets[-1] else None

    @property
    def fingerprint(self) -> str:
        """Of each part's size and of both its ends, boundaries and masks too. In a small set that is all."""
        digest = hashlib.sha256()
        for part, count in zip(self.parts, self._shares(HASHED_TOKENS), strict=True):
            digest.update(repr((part.tokens, part.documents, part.has_mask)).encode())
            for low in (0, part.tokens - (half := -(-count // 2))):
                digest.update(part.ids(low, low + half).astype("<i8", copy=False).tobytes())
                digest.update(
                    part.starts(low, low + half).tobytes() + part.counted(low, low + half).tobytes()
                )
        return digest.hexdigest()

    def check(self) -> None:
        for part, count in zip(self.parts, self._shares(CHECKED_TOKENS), strict=True):
            part.check_index(max(2, CHECKED_ENTRIES * count // min(CHECKED_TOKENS, self._offsets[-1])))
            check_ids(part.ids(0, count), self.vocab_size, part.label)

    def read(self, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
        """Ids, and for each whether it opens a document."""
        ids = np.empty(high - low, np.int64)
        opens = np.zeros(high - low, bool)
        filled = 0
        for part, start, end in self._pieces(low, high):
            ids[filled : filled + end - start] = check_ids(
                part.ids(start, end), self.vocab_size, part.label, start
            )
            opens[self._starts(part, start, end) - start + filled] = True
            opens[filled] |= start == 0
            filled += end - start
        return ids, opens

    def counted(self, low: int, high: int) -> np.ndarray:
        ids, opens = self.read(low, high)
        counted = np.concatenate([part.counted(*span) for part, *span in self._pieces(low, high)])
        return counted & (ids != self._source.ignore_id) & (self._source.predict_starts | ~opens)

    def origins(self, low: int, high: int) -> Iterator[Origin]:
        return (Origin(part.label, start) for part, start, _ in self._pieces(low, high))

    def split(self, buckets: int) -> Split:
        """Ranges are held out, as choosing by hash would read everything. They grow to whole documents."""
        edges = held_out_ranges(self.tokens, buckets) if buckets else np.zeros(0, np.int64)
        by_document = not buckets or (self.documents or 0) * buckets >= HOLDOUT_BUCKETS * len(edges)
        if by_document:
            edges = np.array([self._next_start(edge) for edge in edges.tolist()], np.int64)
        whole = np.concatenate([[0], edges, [self.tokens]])
        return Split(SetSelection(self, whole), SetSelection(self, edges), by_document)

    def _starts(self, part: Part, low: int, high: int) -> np.ndarray:
        if part.has_boundaries or self.eos_id is None:
            return part.starts(low, high)
        low = max(1, low)
        return low + np.flatnonzero(part.ids(low - 1, high - 1) == self.eos_id)

    def _next_start(self, position: int) -> int:
        for part, low, high in self._pieces(position, min(self.tokens, position + LONGEST_DOCUMENT)):
            return position + int(part.starts(low, high).min(initial=high)) - low
        return position

    def _pieces(self, low: int, high: int) -> Iterator[tuple[Part, int, int]]:
        while low < high:
            index = bisect_right(self._offsets, low) - 1
            start = self._offsets[index]
            end = min(high, self._offsets[index + 1])
            yield self.parts[index], low - start, end - start
            low = end

    def _shares(self, tokens: int) -> list[int]:
        """Of so many, by the parts' sizes."""
        return [min(part.tokens, -(-part.tokens * tokens // self._offsets[-1])) for part in self.parts]


class SetSelection(Selection):
    def __init__(self, tokens: TokenSet, edges: np.ndarray) -> None:
        self._set = tokens
        self._select(edges)

    def counted(self, start: int, count: int) -> np.ndarray | None:
        if not self._set.has_mask:
            return None
        return np.concatenate(
            [self._set.counted(low, high) for low, high, _ in self._stretches(start, count)]
        )

    def _read(self, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
        return self._set.read(low, high)

    def _origins(self, low: int, high: int) -> Iterator[Origin]:
        return self._set.origins(low, high)


def check_ids(ids: np.ndarray, vocab_size: int, place: str, offset: int = 0) -> np.ndarray:
    """On the host, where the message can say more than a device's assertion."""
    is_whole = ids.dtype.kind != "f"
    if is_whole and (not len(ids) or (ids.min() >= 0 and int(ids.max()) < vocab_size)):
        return ids
    with np.errstate(invalid="ignore"):
        wrong = ~((ids >= 0) & (ids.astype(np.float64) < vocab_size) & (is_whole or ids % 1 == 0))
    if not wrong.any():
        return ids
    found = ids[wrong.argmax()]
    at = offset + int(wrong.argmax())
    way_out = "Raise model.vocab_size to the tokenizer's size" if found > 0 else "Check the file"
    raise Refusal(
        f"{place} holds the token id {found} at offset {at} (in tokens), but the model's table has "
        f"{vocab_size} rows. {way_out}, or check the token width."
    )
