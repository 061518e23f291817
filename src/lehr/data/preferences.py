"""Stored pairs and labelled answers as rows: one prompt and one answer to a row, the chosen one first."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from lehr.config.chat import Chat
from lehr.data.answer_rows import answer_rows, step_width
from lehr.data.batch import Batch
from lehr.data.packing import kept_in_proportion, kept_tokens
from lehr.data.sample_index import SCAN_SAMPLES, places_in
from lehr.data.samples import SAMPLE, Samples, Table
from lehr.data.store import ANSWER, UNDESIRABLE, Store
from lehr.data.stream import Tokens

# With the tokens of its prompt, of its desirable answer and of its undesirable one, which lie in this order.
PREFERENCE = np.dtype([*SAMPLE.descr, ("prompt", "i8"), ("good", "i8"), ("bad", "i8")])


class Sample(NamedTuple):
    prompt: np.ndarray
    answers: list[np.ndarray]
    desirable: list[bool]

    @property
    def row_lengths(self) -> list[int]:
        """An answer's last token is no input."""
        return [len(self.prompt) + len(answer) - 1 for answer in self.answers]


class Preferences(Samples):
    """A sample's `number` is 1 + its place in the source's stores, whatever is held out or left out."""

    def __init__(
        self, stores: Sequence[Store], index: np.ndarray, settings: Chat, padding: int, seed: int | None
    ) -> None:
        super().__init__(stores, index, replace(settings, loss="answers"), padding, seed)
        self.padding = padding
        firsts = np.array(list(accumulate((store.manifest.documents for store in stores), initial=1)))
        self._numbers = firsts[self.index["store"]] + self.index["document"]
        self._good_places: dict[int, np.ndarray] = {}

    @cached_property
    def rows_per_sample(self) -> int:
        return 2 if np.logical_and(self.index["good"], self.index["bad"]).any() else 1

    @property
    def desirable_share(self) -> float:
        """Of the answers."""
        return int(np.count_nonzero(self.index["good"])) / max(1, len(self) * self.rows_per_sample)

    @property
    def longest(self) -> int:
        return int(self._widths.max())

    def numbers(self, seq_len: int) -> np.ndarray:
        """Of the samples that are used in rows of this length, in the order of their records."""
        return self._numbers[self.table(seq_len).lengths > 0]

    def evenly_spaced(self, seq_len: int, tokens: int | None) -> np.ndarray:
        """The numbers of all those samples or, beyond `tokens`, of some whose rows have about as many."""
        numbers = self.numbers(seq_len)
        total = self.table(seq_len).tokens
        wanted = len(numbers) if tokens is None or tokens >= total else -(-len(numbers) * tokens // total)
        return numbers[np.arange(wanted) * len(numbers) // max(1, wanted)]

    def number_at(self, place: int) -> int:
        return int(self._numbers[place])

    def sample(self, number: int, seq_len: int) -> Sample:
        """Cut so that each answer fits a row together with the prompt."""
        place = int(self._numbers.searchsorted(number))
        if place == len(self) or self._numbers[place] != number:
            raise KeyError(f"sample {number} is not in this part of the source")
        return self._sample_at(place, seq_len)

    def batch(self, numbers: Sequence[int] | np.ndarray, seq_len: int) -> Batch:
        samples = [self.sample(number, seq_len) for number in numbers]
        prompts = [sample.prompt for sample in samples for _ in sample.answers]
        answers = [answer for sample in samples for answer in sample.answers]
        width = step_width(max(max(sample.row_lengths) for sample in samples), seq_len)
        given = {
            "sample": np.repeat(np.asarray(numbers, np.int64), self.rows_per_sample),
            "desirable": np.array([each for sample in samples for each in sample.desirable], np.int64),
        }
        return replace(answer_rows(prompts, answers, width, self.padding), given=given)

    def row_lengths(self, place: int, seq_len: int) -> dict[bool, int]:
        """By whether the row's answer is desirable. Only an overlong sample is read for this."""
        if self._widths[place] > seq_len:
            sample = self._sample_at(place, seq_len)
            return dict(zip(sample.desirable, sample.row_lengths, strict=True))
        entry = self.index[place]
        answers = {True: entry["good"], False: entry["bad"]}
        return {verdict: int(entry["prompt"] + length - 1) for verdict, length in answers.items() if length}

    def row(self, place: int, is_desirable: bool, seq_len: int, width: int) -> Tokens:
        sample = self._sample_at(place, seq_len)
        answer = sample.answers[sample.desirable.index(is_desirable)]
        rows = answer_rows([sample.prompt], [answer], width, self.padding)
        return Tokens(
            rows.input_ids[0], rows.labels[0], np.arange(width) == 0, np.zeros(width, bool), rows.counted[0]
        )

    def row_count(self, seq_len: int) -> int:
        """For a plain loss, which is that of the desirable answers."""
        return len(self._desirable_places(seq_len))

    def row_at(self, number: int, seq_len: int) -> Tokens:
        return self.row(int(self._desirable_places(seq_len)[number]), True, seq_len, seq_len)

    def with_index(self, index: np.ndarray) -> "Preferences":
        return Preferences(self._stores, index, self._settings, self.padding, self.seed)

    def table(self, seq_len: int, alone: bool = True) -> Table:
        """It has a line for each sample. Its `lengths` are those of a sample's longer row."""
        return super().table(seq_len, alone=True)

    def is_loose(self, seq_len: int) -> bool:
        """A step is no wider than its rows need, so a greater `seq_len` would fill nothing."""
        return False

    @cached_property
    def _widths(self) -> np.ndarray:
        return self.index["prompt"] + np.maximum(self.index["good"], self.index["bad"]) - 1

    def _desirable_places(self, seq_len: int) -> np.ndarray:
        if seq_len not in self._good_places:
            is_good = np.logical_and(self.table(seq_len).lengths, self.index["good"])
            self._good_places[seq_len] = np.flatnonzero(is_good)
        return self._good_places[seq_len]

    def _new_table(self, seq_len: int, alone: bool) -> Table:
        lengths = self._widths.copy()
        tokens = (self.index["prompt"] - 1) * self.rows_per_sample + self.index["targets"]
        overlong = np.flatnonzero(lengths > seq_len).tolist()
        answers_cut = 0
        for place in overlong:
            sample = self._sample_at(place, seq_len)
            is_kept = self._settings.overlong != "drop" and _has_signal(sample)
            lengths[place] = max(sample.row_lengths) if is_kept else 0
            tokens[place] = sum(sample.row_lengths) if is_kept else 0
            if is_kept and sum(map(len, sample.answers)) < self.index["targets"][place]:
                answers_cut += 1
        rows = [[place] for place in np.flatnonzero(lengths).tolist()]
        return Table(rows, int(tokens.sum()), len(overlong), answers_cut, lengths)

    def _longest_sample(self) -> int:
        return int(self._widths.argmax())

    def _sample_at(self, place: int, seq_len: int) -> Sample:
        entry = self.index[place]
        ids = self._stores[entry["store"]].tokens(entry["start"], entry["start"] + entry["length"])
        prompt, good, bad = np.split(ids.astype(np.int64), [entry["prompt"], entry["prompt"] + entry["good"]])
        answers = {verdict: answer for verdict, answer in ((True, good), (False, bad)) if len(answer)}
        sample = Sample(prompt, list(answers.values()), list(answers))
        return _cut(sample, seq_len, self._settings.overlong) if self._widths[place] > seq_len else sample


def preference_index(store: Store, number: int) -> np.ndarray:
    """A sample without a prompt has no targets, as nothing would predict its first token."""
    index = places_in(store, number, PREFERENCE)
    for scanned in range(0, len(index), SCAN_SAMPLES):
        part = index[scanned : scanned + SCAN_SAMPLES]
        first = part["start"] - part["start"][0]
        last = first + part["length"]
        marks = store.answers(part["start"][0], part["start"][0] + last[-1])
        for name, mark in (("good", ANSWER), ("bad", UNDESIRABLE)):
            counts = np.concatenate([[0], (marks == mark).cumsum()])
            part[name] = counts[last] - counts[first]
    index["prompt"] = index["length"] - index["good"] - index["bad"]
    index["targets"] = np.where(index["prompt"] > 0, index["good"] + index["bad"], 0)
    return index


def _cut(sample: Sample, seq_len: int, rule: str) -> Sample:
    """The longer answer decides what stays of the prompt, so that a pair still has one prompt."""
    prompt = sample.prompt
    most = seq_len + 1
    is_answer = np.arange(max(sample.row_lengths) + 1) >= len(prompt)
    if rule == "end":
        kept = np.arange(most)
    elif rule == "proportional":
        kept = kept_in_proportion(is_answer, seq_len)
    else:
        kept = kept_tokens(is_answer, most)
    prompt = prompt[kept[kept < len(prompt)]]
    room = len(kept) - len(prompt)
    return Sample(prompt, [answer[:room] for answer in sample.answers], sample.desirable)


def _has_signal(sample: Sample) -> bool:
    """A cut may leave no answer, or two that are the same."""
    first, *others = sample.answers
    return bool(len(sample.prompt) and len(first)) and not any(np.array_equal(first, each) for each in others)
