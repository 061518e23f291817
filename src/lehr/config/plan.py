"""Step → phase, rate, rows and each source's position. All of it is computed, so none of it is saved."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from lehr.config.mix import Mix
from lehr.config.run import Phase, Run
from lehr.config.schedule import Schedule
from lehr.config.values import exact
from lehr.errors import Refusal


@dataclass(frozen=True)
class Row:
    source: str
    start: int  # in the source's endless stream of tokens


@dataclass(frozen=True)
class PlannedPhase:
    name: str
    steps_before: int
    steps: int
    seq_len: int
    rows_per_step: int
    mix: Mix
    schedule: Schedule  # with its length and offset filled in
    reset_optimizer: bool
    taken_before: Counter[str]  # tokens, by source

    @property
    def last_step(self) -> int:
        return self.steps_before + self.steps

    @property
    def tokens_per_step(self) -> int:
        return self.rows_per_step * self.seq_len

    def taken(self, step: int) -> Counter[str]:
        rows = self.mix.counts((step - self.steps_before) * self.rows_per_step)
        return self.taken_before + Counter({name: count * self.seq_len for name, count in rows.items()})


class Plan:
    """Steps count from 1. `pass_tokens` is each source's size, which only a budget in epochs needs."""

    def __init__(self, run: Run, pass_tokens: Mapping[str, int]) -> None:
        lengths = [budget_steps(run, index, pass_tokens) for index in range(len(run.phases))]
        self.steps = sum(lengths)
        self.phases: list[PlannedPhase] = []
        self._skipped = run.skip_steps
        before, taken = 0, Counter[str]()
        for name, phase, steps in zip(run.phase_names, run.phases, lengths, strict=True):
            assert phase.seq_len and phase.mix, "the run is not resolved"
            planned = PlannedPhase(
                name=name,
                steps_before=before,
                steps=steps,
                seq_len=phase.seq_len,
                rows_per_step=_tokens_per_step(run, phase) // phase.seq_len,
                mix=Mix(phase.mix),
                schedule=_placed(phase.lr, 0, steps) if phase.lr else _placed(run.lr, before, self.steps),
                reset_optimizer=phase.reset_optimizer,
                taken_before=taken,
            )
            self.phases.append(planned)
            before, taken = planned.last_step, planned.taken(planned.last_step)

    def phase(self, step: int) -> PlannedPhase:
        return self.phases[bisect_left(self.phases, step, key=lambda phase: phase.last_step)]

    def rate(self, step: int) -> float:
        phase = self.phase(step)
        return phase.schedule.rate(step - 1 - phase.steps_before, phase.steps)

    def skips(self, step: int) -> bool:
        return any(steps.first <= step <= steps.last for steps in self._skipped)

    def taken(self, step: int) -> Counter[str]:
        """Tokens read from each source once `step` is done."""
        return self.phase(step).taken(step)

    def tokens(self, step: int) -> int:
        phase = self.phase(step)
        return phase.taken_before.total() + (step - phase.steps_before) * phase.tokens_per_step

    def rows(self, step: int) -> list[Row]:
        phase = self.phase(step)
        before, after = phase.taken(step - 1), phase.taken(step)
        return [
            Row(name, start)
            for name in phase.mix.names
            for start in range(before[name], after[name], phase.seq_len)
        ]


def budget_steps(run: Run, index: int, pass_tokens: Mapping[str, int]) -> int:
    """The smallest of a phase's budgets, rounded down to whole steps."""
    phase = run.phases[index]
    per_step = _tokens_per_step(run, phase)
    budgets = {"steps": phase.steps, "tokens": phase.tokens and phase.tokens // per_step}
    if phase.epochs:
        # An epoch is over when the first source of the mix is used up.
        weights = {name: exact(weight) for name, weight in (phase.mix or {}).items() if weight}
        epoch = sum(weights.values()) * min(pass_tokens[name] / weight for name, weight in weights.items())
        budgets["epochs"] = exact(phase.epochs) * epoch // per_step
    steps, key = min((steps, key) for key, steps in budgets.items() if steps is not None)
    if steps == 0:
        raise Refusal(
            f"this is less than one step of {per_step:,} tokens. Raise it, or lower tokens_per_step.",
            f"phases.{index}.{key}",
        )
    return steps


def _tokens_per_step(run: Run, phase: Phase) -> int:
    tokens = phase.tokens_per_step or run.tokens_per_step
    assert tokens, "the run is not resolved"
    return tokens


def _placed(schedule: Schedule | None, steps_before: int, steps: int) -> Schedule:
    assert schedule, "the run is not resolved"
    return replace(
        schedule, length=schedule.length or steps + schedule.offset, offset=schedule.offset + steps_before
    )
