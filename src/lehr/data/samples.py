"""Samples as rows of whole, isolated samples. There is one table of rows for each row length."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lehr.config.chat import Chat
from lehr.data.packing import kept_in_proportion, kept_tokens, pack_best_fit, pack_in_order
from lehr.data.selection import Origin
from lehr.data.source import SampleSizes
from lehr.data.store import ANSWER, BARRED, Store
from lehr.data.stream import PackedRow, Tokens
from lehr.errors import Refusal
from lehr.values import IGNORED

SAMPLE = np.dtype([("store", "i4"), ("document", "i8"), ("start", "i8"), ("length", "i8"), ("targets", "i8")])
SHORTEST_ROW = 128
LONGEST_ROW = 4096
FULL_SHARE = 0.98  # of a row
MOST_SAMPLES_PER_ROW = 16


@dataclass(frozen=True, eq=False)
class Table:
    rows: list[list[int]]  # of indices into the samples
    tokens: int  # in the rows, without padding
    overlong: int  # samples that were cut, or dropped
    answers_cut: int  # of those, the ones that lost the end of an answer too
    lengths: np.ndarray  # each sample's, in a row


class Piece(NamedTuple):
    sample: int
    number: int = 0  # of the rows that a long document fills


class Samples:
    packs = True  # whether several may share a row

    def __init__(
        self, stores: Sequence[Store], index: np.ndarray, settings: Chat, padding: int, seed: int | None
    ) -> None:
        """Samples with nothing to learn are left out. Without a seed, the others are packed in order."""
        self._stores = stores
        self._settings = settings
        self._padding = padding
        self.seed = seed
        usable = index["length"] > 1 if settings.loss == "all" else index["targets"] > 0
        self.index = index[usable]
        self.answerless = int((~usable).sum())
        self._tables: dict[tuple[int, bool], Table] = {}

    def __len__(self) -> int:
        return len(self.index)

    @cached_property
    def tokens(self) -> int:
        return int(self.index["length"].sum())

    @property
    def targets(self) -> int:
        return int(self.index["targets"].sum())

    @property
    def longest(self) -> int:
        return int(self.index["length"].max())

    def with_index(self, index: np.ndarray) -> "Samples":
        """Other samples of the same stores."""
        return Samples(self._stores, index, self._settings, self._padding, self.seed)

    def table(self, seq_len: int, alone: bool = False) -> Table:
        """With `alone`, each sample has a row to itself."""
        if (seq_len, alone) not in self._tables:
            self._tables[seq_len, alone] = self._new_table(seq_len, alone)
        return self._tables[seq_len, alone]

    def is_loose(self, seq_len: int) -> bool:
        """A last row that is not full does not count, as longer rows would not help it."""
        table = self.table(seq_len)
        return table.tokens < FULL_SHARE * seq_len * (len(table.rows) - 1)

    def check_overlong(self, seq_len: int, alone: bool) -> str | None:
        """What becomes of those that are longer than a row, if any are."""
        table = self.table(seq_len, alone)
        if not table.overlong:
            return None
        problem = self._overlong_problem(table, seq_len)
        if self._settings.overlong == "refuse" or not table.rows:
            raise Refusal(f"{problem}. Raise `seq_len`, or choose another `chat.overlong`.")
        outcomes = []
        if dropped := len(self) - sum(map(len, table.rows)):
            outcomes.append(f"{dropped:,} are dropped")
        if cut := table.overlong - dropped:
            outcomes.append(f"{cut:,} are cut, {table.answers_cut:,} of them within an answer")
        return f"{problem}: {', and '.join(outcomes)}."

    def pieces(self, sample: int, seq_len: int) -> list[tuple[Piece, int]]:
        """With their lengths, for a step that packs its own samples."""
        return [(Piece(sample), int(self.table(seq_len, alone=True).lengths[sample]))]

    def row_count(self, seq_len: int) -> int:
        return len(self.table(seq_len).rows)

    def row_at(self, number: int, seq_len: int) -> Tokens:
        pieces = [Piece(sample) for sample in self.table(seq_len).rows[number]]
        return self.gathered(pieces, seq_len, seq_len)

    def gathered(self, pieces: Sequence[Piece], seq_len: int, width: int) -> Tokens:
        """As a row of `width`, which may be less than the `seq_len` that samples are cut to."""
        inputs = np.full(width, self._padding, np.int64)
        targets = np.full(width, IGNORED, np.int64)
        starts = np.zeros(width + 1, bool)
        filled = 0
        for piece in pieces:
            ids, labels = self._pair(piece, seq_len)
            starts[filled] = True
            inputs[filled : filled + len(ids)] = ids
            targets[filled : filled + len(ids)] = labels
            filled += len(ids)
        starts[filled] = True  # the padding is a document of its own
        ends = starts[1:] & (targets == IGNORED)
        return PackedRow(inputs, targets, starts[:-1], ends, np.arange(width) < filled)

    def origins(self, samples: Sequence[int]) -> Iterator[Origin]:
        for entry in self.index[list(samples)]:
            store = self._stores[entry["store"]]
            (document,) = store.documents(entry["document"], entry["document"] + 1)
            yield Origin(store.file_labels[document["file"]], int(document["line"]))

    def _new_table(self, seq_len: int, alone: bool) -> Table:
        lengths = self.index["length"].clip(max=seq_len)
        overlong = np.flatnonzero(self.index["length"] > self._most(seq_len)).tolist()
        answers_cut = 0
        for sample in overlong:
            _, answers = self._read(sample, seq_len)
            is_kept = self._settings.overlong != "drop" and answers[1:].any()
            lengths[sample] = min(seq_len, len(answers)) if is_kept else 0
            if is_kept and answers[1:].sum() < self.index["targets"][sample]:
                answers_cut += 1
        kept = np.flatnonzero(lengths)
        sizes = lengths[kept].tolist()
        rows = [kept[row].tolist() for row in self._packed(sizes, seq_len, alone)]
        return Table(rows, sum(sizes), len(overlong), answers_cut, lengths)

    def _overlong_problem(self, table: Table, seq_len: int) -> str:
        origin = next(self.origins([self._longest_sample()]))
        return (
            f"{table.overlong:,} of {len(self):,} samples are longer than seq_len {seq_len:,} "
            f"(up to {self.longest:,} tokens, at {origin})"
        )

    def _longest_sample(self) -> int:
        return int(self.index["length"].argmax())

    def _packed(self, sizes: list[int], seq_len: int, alone: bool) -> list[list[int]]:
        if alone:
            return [[number] for number in range(len(sizes))]
        if self.seed is None:
            return pack_in_order(sizes, seq_len)
        keys = np.random.SeedSequence(self.seed).generate_state(len(sizes))
        return pack_best_fit(sizes, seq_len, keys.argsort(kind="stable").tolist())

    def _most(self, seq_len: int) -> int:
        """Tokens of a sample. Under other trainers' rules, the last may be a target and no input."""
        return seq_len + (self._settings.overlong in ("end", "proportional"))

    def _pair(self, piece: Piece, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets."""
        ids, answers = self._read(piece.sample, seq_len, piece.number * seq_len)
        targets = np.append(np.where(answers[1:], ids[1:].astype(np.int64), IGNORED), IGNORED)
        return ids[:seq_len], targets[:seq_len]

    def _read(self, sample: int, seq_len: int, skipped: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Its ids, and which of them are supervised."""
        entry = self.index[sample]
        rule = self._settings.overlong
        is_all = self._settings.loss == "all"
        store = self._stores[entry["store"]]
        start = entry["start"] + skipped
        stop = entry["start"] + entry["length"]
        if rule == "end":  # the rest of a long document is not read
            stop = min(stop, start + seq_len + 1)
        ids = store.tokens(start, stop)
        marks = store.answers(start, stop) if store.manifest.has_answers else np.full(len(ids), ANSWER)
        answers = marks == ANSWER
        supervised = marks != BARRED if is_all else answers
        if len(ids) <= self._most(seq_len):
            return ids, supervised
        if rule == "proportional":
            kept = kept_in_proportion(answers | is_all, seq_len)
        else:
            kept = kept_tokens(answers, seq_len)
        return ids[kept], supervised[kept]


class Documents(Samples):
    """Plain text in which each document is a sample. In a step, a long one takes as many rows as it needs."""

    def __init__(self, stores: Sequence[Store], index: np.ndarray, padding: int, seed: int | None) -> None:
        super().__init__(stores, index, Chat(overlong="end"), padding, seed)

    def check_overlong(self, seq_len: int, alone: bool) -> None:
        """None of them loses a token."""

    def pieces(self, sample: int, seq_len: int) -> list[tuple[Piece, int]]:
        length = int(self.index["length"][sample])
        starts = range(0, length - 1, seq_len)
        return [(Piece(sample, number), min(seq_len, length - start)) for number, start in enumerate(starts)]


def mean_length(parts: Sequence[SampleSizes]) -> float:
    return sum(part.tokens for part in parts) / sum(map(len, parts))


def row_length(parts: Sequence[SampleSizes], context_length: int | None) -> int:
    """Long enough for every sample and for full rows, as far as the model allows."""
    longest = max(part.longest for part in parts)
    if not any(part.packs for part in parts):
        return longest
    length = 2 ** math.ceil(math.log2(max(SHORTEST_ROW, longest)))
    limit = min(LONGEST_ROW, context_length or LONGEST_ROW)
    ample = MOST_SAMPLES_PER_ROW * mean_length(parts)
    while length < min(limit, ample) and any(part.is_loose(length) for part in parts):
        length *= 2
    return min(length, limit)
