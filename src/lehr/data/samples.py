"""A source of samples as rows of whole, isolated samples. There is one table of rows for each row length.

Its position is counted in rows. A pass takes the same rows in a new order. Where a step is a number of
samples, each has a row of the table to itself, and the step packs its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lehr.config import Plan
from lehr.config.run import HOLDOUT_BUCKETS, Chat
from lehr.data.packing import kept_in_proportion, kept_tokens, pack_best_fit, pack_in_order
from lehr.data.permutation import Permutation
from lehr.data.selection import Origin, mapped, mapped_answers
from lehr.data.store import Store
from lehr.data.stream import PackedRow, Tokens
from lehr.values import IGNORED

SAMPLE = np.dtype([("store", "i4"), ("document", "i8"), ("start", "i8"), ("length", "i8"), ("targets", "i8")])
SCAN_SAMPLES = 2**14


@dataclass(frozen=True)
class Table:
    rows: list[list[int]]  # of indices into the samples
    tokens: int  # in the rows, without padding
    overlong: int  # samples that were cut, or dropped
    answers_cut: int  # of those, the ones that lost the end of an answer too
    lengths: np.ndarray = field(
        default_factory=lambda: np.zeros(0, int), compare=False
    )  # each one's, in a row


class Piece(NamedTuple):
    sample: int
    number: int = 0  # of the rows that a long document fills


class Samples:
    packs = True  # whether several may share a row
    cuts = True  # whether one that is too long loses tokens

    def __init__(
        self, stores: Sequence[Store], index: np.ndarray, settings: Chat, padding: int, seed: int | None
    ) -> None:
        """Samples with nothing to learn are left out. Without a seed, the others are packed in order."""
        self._stores, self._settings, self._padding, self.seed = stores, settings, padding, seed
        usable = index["length"] > 1 if settings.loss == "all" else index["targets"] > 0
        self.index, self.answerless = index[usable], int((~usable).sum())
        self._tables: dict[tuple[int, bool], Table] = {}

    def __len__(self) -> int:
        return len(self.index)

    @cached_property
    def tokens(self) -> int:
        return int(self.index["length"].sum())

    def table(self, seq_len: int, alone: bool = False) -> Table:
        if (seq_len, alone) not in self._tables:
            lengths, cut = self.index["length"].clip(max=seq_len), 0
            for sample in (overlong := np.flatnonzero(self.index["length"] > self._most(seq_len)).tolist()):
                _, answers = self._read(sample, seq_len)
                is_kept = self._settings.overlong != "drop" and answers[1:].any()
                lengths[sample] = min(seq_len, len(answers)) if is_kept else 0
                cut += bool(is_kept and answers[1:].sum() < self.index["targets"][sample])
            kept = np.flatnonzero(lengths)
            sizes = lengths[kept].tolist()
            samples = [kept[row].tolist() for row in self._packed(sizes, seq_len, alone)]
            self._tables[seq_len, alone] = Table(samples, sum(sizes), len(overlong), cut, lengths)
        return self._tables[seq_len, alone]

    def pieces(self, sample: int, seq_len: int) -> list[tuple[Piece, int]]:
        """With their lengths, for a step that packs its own samples."""
        return [(Piece(sample), int(self.table(seq_len, alone=True).lengths[sample]))]

    def row(self, samples: list[int], seq_len: int) -> Tokens:
        return self.gathered([Piece(sample) for sample in samples], seq_len, seq_len)

    def gathered(self, pieces: Sequence[Piece], seq_len: int, width: int) -> Tokens:
        """As a row of `width`, which may be less than the `seq_len` that samples are cut to."""
        inputs, targets = np.full(width, self._padding, np.int64), np.full(width, IGNORED, np.int64)
        starts, filled = np.zeros(width + 1, bool), 0
        for ids, labels in (self._pair(piece, seq_len) for piece in pieces):
            end, starts[filled] = filled + len(ids), True
            inputs[filled:end], targets[filled:end] = ids, labels
            filled = end
        starts[filled] = True  # the padding is a document of its own
        return PackedRow(inputs, targets, starts[:-1], starts[1:] & (targets == IGNORED))

    def origins(self, samples: Sequence[int]) -> Iterator[Origin]:
        for entry in self.index[list(samples)]:
            store = self._stores[entry["store"]]
            document = mapped(store)[1][entry["document"]]
            yield Origin(store.file_labels[document["file"]], int(document["line"]))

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
        entry, rule, is_all = self.index[sample], self._settings.overlong, self._settings.loss == "all"
        store, span = self._stores[entry["store"]], slice(entry["start"], entry["start"] + entry["length"])
        ids = mapped(store)[0][span][skipped:]
        answers = (
            mapped_answers(store)[span] if store.manifest.has_answers else np.broadcast_to(True, len(ids))
        )
        if len(ids) > self._most(seq_len):
            if rule == "proportional":
                kept = kept_in_proportion(answers | is_all, seq_len)
            else:
                kept = np.arange(seq_len + 1) if rule == "end" else kept_tokens(answers, seq_len)
            ids, answers = ids[kept], answers[kept]
        return ids, answers | is_all


class Documents(Samples):
    """Plain text in which each document is a sample. In a step, a long one takes as many rows as it needs."""

    cuts = False

    def __init__(self, stores: Sequence[Store], index: np.ndarray, padding: int, seed: int | None) -> None:
        super().__init__(stores, index, Chat(overlong="end"), padding, seed)

    def pieces(self, sample: int, seq_len: int) -> list[tuple[Piece, int]]:
        length = int(self.index["length"][sample])
        starts = range(0, length - 1, seq_len)
        return [(Piece(sample, number), min(seq_len, length - start)) for number, start in enumerate(starts)]


@dataclass(frozen=True)
class SampleSplit:
    training: Samples
    held_out: Samples


def split_samples(stores: Sequence[Store], buckets: int) -> tuple[np.ndarray, np.ndarray]:
    """The index of those to train on, and of those that are held out. Of too few, none are."""
    index = np.concatenate([_index(store, number) for number, store in enumerate(stores)])
    held = np.concatenate([mapped(store)[1]["bucket"] < buckets for store in stores if store.manifest.tokens])
    held &= len(index) * buckets >= HOLDOUT_BUCKETS and not held.all()
    return index[~held], index[held]


def _index(store: Store, number: int) -> np.ndarray:
    if not store.manifest.tokens:
        return np.zeros(0, SAMPLE)
    ends = mapped(store)[1]["end"]
    index = np.zeros(len(ends), SAMPLE)
    index["store"], index["document"], index["start"][1:] = number, np.arange(len(ends)), ends[:-1]
    index["length"] = ends - index["start"]
    if not store.manifest.has_answers:
        index["targets"] = (index["length"] - 1) * (index["length"] > store.manifest.separators)
        return index
    answers = mapped_answers(store)
    for part in np.split(index, range(SCAN_SAMPLES, len(index), SCAN_SAMPLES)):
        first, stop = part["start"] - part["start"][0], part["start"] + part["length"]
        counts = np.concatenate([[0], answers[part["start"][0] : stop[-1]].cumsum()])
        last = first + part["length"]
        part["targets"] = counts[last] - counts[np.minimum(first + 1, last)]  # nothing predicts a first token
    return index


def rows_per_pass(rows: int, rows_per_step: int, is_alone: bool) -> int:
    """Alone in its phase, a source's pass is whole steps, of which the last is short."""
    return -(-rows // rows_per_step) * rows_per_step if is_alone else rows


class SampleStream:
    """Answers `read(start, seq_len)` for the rows that the plan takes of one source."""

    def __init__(self, samples: Samples, plan: Plan, name: str) -> None:
        self.samples, self._name = samples, name
        self._phases = [phase for phase in plan.phases if phase.weights.get(name)]

    def read(self, start: int, count: int) -> Tokens:
        return self.samples.row(self.members(start, count), count)

    def origins(self, start: int, count: int) -> list[Origin]:
        return list(self.samples.origins(self.members(start, count)))

    def members(self, start: int, seq_len: int) -> list[int]:
        begun = [phase for phase in self._phases if phase.taken_before[self._name] <= start]
        alone = bool(begun) and begun[-1].by_sample
        rows, seed, passes, place = self.samples.table(seq_len, alone).rows, self.samples.seed, 0, 0
        for phase in begun:
            begin, end = phase.taken_before[self._name], phase.taken(phase.last_step)[self._name]
            if (phase.seq_len, phase.by_sample) == (seq_len, alone):
                if place >= len(rows):  # an earlier phase has ended among the empty rows
                    passes, place = passes + 1, 0
                length = rows_per_pass(len(rows), phase.rows_per_step, len(phase.mix.names) == 1)
                more, place = divmod(place + (min(start, end) - begin) // seq_len, length)
                passes += more
        if place >= len(rows):
            return []
        return rows[place if seed is None else Permutation(len(rows), seed, passes)[place]]
