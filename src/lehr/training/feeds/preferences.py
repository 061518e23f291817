"""Feeds DPO, ORPO, SimPO and KTO. Each rank reads the whole step, to know what goes by all of its rows."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lehr.config.plan import PlannedPhase
from lehr.corpus.held_out_preferences import HeldOutPreferences, held_out_preferences
from lehr.data.answer_rows import mismatched
from lehr.data.batch import Batch
from lehr.engine.scorer import with_padding_apart
from lehr.evaluation import MIN_SHARE, Abandoned, finite
from lehr.objectives.objective import Objective
from lehr.objectives.preference import Preference
from lehr.objectives.table import build_preference, with_terms
from lehr.report.metrics import Metrics
from lehr.training.feeds.feed import Fed, Feed, Launch
from lehr.training.feeds.reference import Reference
from lehr.training.starting_weights import whole_phase
from lehr.values import IGNORED


class _HeldOut(NamedTuple):
    weight: float
    batches: list[Callable[[], Batch]]


class PreferenceFeed(Feed):
    _preference: Preference
    _reference: Reference

    def __init__(self, launch: Launch, phase: PlannedPhase) -> None:
        super().__init__(launch, phase)
        self._steps = launch.job.batches()
        held_out = held_out_preferences(launch.job.corpus, launch.job.run, phase, self.settings.name)
        self._held_out = {name: self._in_batches(each) for name, each in held_out.items()}

    def build_objective(self) -> Objective:
        self._preference = build_preference(self.settings)
        return with_terms(self._preference, self.settings, self.launch.plugins)

    def begin(self, steps_done: int, should_stop: Callable[[], bool]) -> None:
        if not self._preference.needs_reference:
            return
        plan = self.launch.job.plan
        parts = whole_phase(plan, self.phase)
        numbers = range(parts[0].steps_before + 1, parts[-1].last_step + 1)
        reads = [read for held_out in self._held_out.values() for read in held_out.batches]
        reads += [partial(self._steps.fetch, number) for number in numbers if not plan.skips(number)]
        self._reference = Reference(self.launch, self.phase, steps_done, self._preference.rows_together)
        self._reference.score([partial(self._for_reference, read) for read in reads], should_stop)

    def fetch(self, number: int) -> Fed:
        batch = self._completed(self._steps[number])
        batch = replace(batch, given={**batch.given, **self._preference.over_step(batch.given)})
        total = len(batch.labels)
        data_rank = self.launch.engine.placement.data_rank
        own = with_padding_apart(batch, self.launch.job.spec).rows(data_rank.rows(total))
        count = self._preference.count(batch)
        return Fed(own.padded(data_rank.padded_size(total)), self._steps.tokens(number), count=count)

    @property
    def evaluates(self) -> bool:
        return bool(self._held_out)

    def evaluate(self, should_stop: Callable[[], bool]) -> Metrics:
        if not self._held_out:
            return {}
        figures = {name: self._figures(held_out, should_stop) for name, held_out in self._held_out.items()}

        def overall(figure: str) -> float | None:
            weighted = [(each.weight, figures[name][figure]) for name, each in self._held_out.items()]
            return finite(sum(weight * value for weight, value in weighted if weight))

        results = {f"eval_{figure}": overall(figure) for figure in ("loss", "accuracy", "margin")}
        return results | {"eval_losses": {name: finite(each["loss"]) for name, each in figures.items()}}

    def _for_reference(self, read: Callable[[], Batch]) -> list[Batch]:
        batch = read()
        return [batch, self._mismatched(batch)] if self._preference.needs_drift else [batch]

    def _completed(self, batch: Batch) -> Batch:
        """With what the objective needs to know of each row."""
        given = dict(batch.given)
        if self._preference.needs_reference:
            given["reference"] = self._reference.of(batch)
        if self._preference.needs_drift:
            others = self._mismatched(batch)
            given["drift"] = self._log_probabilities(others) - self._reference.of(others)
        return self._preference.with_targets(replace(batch, given=given))

    def _mismatched(self, batch: Batch) -> Batch:
        return mismatched(batch, self.phase.seq_len, self.launch.job.tokenizer.eos_id)

    def _log_probabilities(self, batch: Batch) -> np.ndarray:
        return -self.launch.engine.row_losses(batch, self._preference.rows_together).cpu().numpy()

    def _figures(self, held_out: _HeldOut, should_stop: Callable[[], bool]) -> dict[str, float]:
        """All its rows count as one step."""
        parts = []
        for read in held_out.batches:
            if should_stop():
                raise Abandoned
            answers = read()
            batch = self._completed(answers)
            part = {name: values for name, values in batch.given.items() if values.ndim == 1}
            part["log_probabilities"] = self._log_probabilities(answers)
            if (in_prompt := batch.given.get("in_prompt")) is not None:
                prompts = replace(batch, labels=np.where(in_prompt, batch.labels, IGNORED))
                part["of_prompts"] = self._log_probabilities(prompts)
            parts.append(part)
        return self._preference.means(
            {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        )

    def _in_batches(self, held_out: HeldOutPreferences) -> _HeldOut:
        """Of about a step's size."""
        seq_len = self.phase.seq_len
        tokens = math.ceil(self.launch.job.evaluation.tokens * max(held_out.weight, MIN_SHARE))
        numbers = held_out.samples.evenly_spaced(seq_len, tokens)
        groups = np.array_split(numbers, max(1, len(numbers) // self.phase.rows_per_step))
        return _HeldOut(held_out.weight, [partial(held_out.samples.batch, each, seq_len) for each in groups])
