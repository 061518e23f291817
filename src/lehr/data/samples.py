"""A source of samples as rows of whole, isolated samples. There is one table of rows for each row length.

Its position is counted in rows. A pass takes the same rows in a new order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lehr.config import Plan
from lehr.config.run import HOLDOUT_BUCKETS, Chat
from lehr.config.values import IGNORED
from lehr.data.packing import kept_tokens, pack_best_fit, pack_in_order
from lehr.data.permutation import Permutation
from lehr.data.selection import Origin, mapped, mapped_answers
from lehr.data.store import Store
from lehr.data.stream import PackedRow

SAMPLE = np.dtype([("store", "i4"), ("document", "i8"), ("start", "i8"), ("length", "i8"), ("targets", "i8")])
SCAN_SAMPLES = 2**14


@dataclass(frozen=True)
class Table:
    rows: list[list[int]]  # of indices into the samples
    tokens: int  # in the rows, without padding
    overlong: int  # samples that were cut, or dropped
    answers_cut: int  # of those, the ones that lost the end of an answer too


class Samples:
    def __init__(
        self, stores: Sequence[Store], index: np.ndarray, settings: Chat, padding: int, seed: int | None
    ) -> None:
        """Samples with nothing to learn are left out. Without a seed, the others are packed in order."""
        self._stores, self._settings, self._padding, self.seed = stores, settings, padding, seed
        usable = index["length"] > 1 if settings.loss == "all" else index["targets"] > 0
        self.index, self.answerless = index[usable], int((~usable).sum())
        self._tables: dict[int, Table] = {}

    def __len__(self) -> int:
        return len(self.index)

    @cached_property
    def tokens(self) -> int:
        return int(self.index["length"].sum())

    def table(self, seq_len: int) -> Table:
        if seq_len not in self._tables:
            lengths, cut = self.index["length"].copy(), 0
            for sample in (overlong := np.flatnonzero(lengths > seq_len).tolist()):
                _, answers = self._read(sample, seq_len)
                is_kept = self._settings.overlong != "drop" and answers[1:].any()
                lengths[sample] = len(answers) if is_kept else 0
                cut += bool(is_kept and answers[1:].sum() < self.index["targets"][sample])
            kept = np.flatnonzero(lengths)
            sizes = lengths[kept].tolist()
            if self.seed is None:
                rows = pack_in_order(sizes, seq_len)
            else:
                keys = np.random.SeedSequence(self.seed).generate_state(len(sizes))
                rows = pack_best_fit(sizes, seq_len, keys.argsort(kind="stable").tolist())
            samples = [kept[row].tolist() for row in rows]
            self._tables[seq_len] = Table(samples, sum(sizes), len(overlong), cut)
        return self._tables[seq_len]

    def row(self, samples: list[int], seq_len: int) -> PackedRow:
        inputs, targets = np.full(seq_len, self._padding, np.int64), np.full(seq_len, IGNORED, np.int64)
        starts, filled = np.zeros(seq_len + 1, bool), 0
        for ids, answers in (self._read(sample, seq_len) for sample in samples):
            end, starts[filled] = filled + len(ids), True
            inputs[filled:end] = ids
            targets[filled : end - 1] = np.where(answers[1:], inputs[filled + 1 : end], IGNORED)
            filled = end
        starts[filled] = True  # the padding is a document of its own
        return PackedRow(inputs, targets, starts[:-1], starts[1:])

    def origins(self, samples: list[int]) -> Iterator[Origin]:
        for entry in self.index[samples]:
            store = self._stores[entry["store"]]
            document = mapped(store)[1][entry["document"]]
            yield Origin(store.file_labels[document["file"]], int(document["line"]))

    def _read(self, sample: int, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
        """Its ids, and which of them are supervised."""
        entry = self.index[sample]
        store, span = self._stores[entry["store"]], slice(entry["start"], entry["start"] + entry["length"])
        ids, answers = mapped(store)[0][span], mapped_answers(store)[span]
        if len(ids) > seq_len:
            kept = kept_tokens(answers, seq_len)
            ids, answers = ids[kept], answers[kept]
        return ids, answers | (self._settings.loss == "all")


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
    ends, answers = mapped(store)[1]["end"], mapped_answers(store)
    index = np.zeros(len(ends), SAMPLE)
    index["store"], index["document"], index["start"][1:] = number, np.arange(len(ends)), ends[:-1]
    index["length"] = ends - index["start"]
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
        self._samples, self._name = samples, name
        self._phases = [phase for phase in plan.phases if phase.weights.get(name)]

    def read(self, start: int, count: int) -> PackedRow:
        return self._samples.row(self.members(start, count), count)

    def origins(self, start: int, count: int) -> list[Origin]:
        return list(self._samples.origins(self.members(start, count)))

    def members(self, start: int, seq_len: int) -> list[int]:
        rows, seed, passes, place = self._samples.table(seq_len).rows, self._samples.seed, 0, 0
        for phase in self._phases:
            begin, end = phase.taken_before[self._name], phase.taken(phase.last_step)[self._name]
            if phase.seq_len == seq_len and begin <= start:
                if place >= len(rows):  # an earlier phase has ended among the empty rows
                    passes, place = passes + 1, 0
                length = rows_per_pass(len(rows), phase.rows_per_step, len(phase.mix.names) == 1)
                more, place = divmod(place + (min(start, end) - begin) // seq_len, length)
                passes += more
        if place >= len(rows):
            return []
        return rows[place if seed is None else Permutation(len(rows), seed, passes)[place]]
