"""Tells from a run's losses that it has diverged. They are in metrics.jsonl, so a resume says the same.

The loss is held against its level: the lowest that it has kept up on the present data. It has diverged once
it stays far above that, and the farther, the fewer steps it takes to be sure. A preference's loss has a
scale of its own, so it is held against the one with which its phase began.
"""

import math
import statistics
from collections import deque
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from lehr.checkpoint.record import Record
from lehr.config import Plan
from lehr.config.plan import PlannedPhase
from lehr.config.schema import flattened, to_plain
from lehr.history.edits import name_before_edits
from lehr.report import metrics
from lehr.report.metrics import Metrics

WINDOW = 10  # steps
MARGIN = 1.0  # nats
SHARE_UNLEARNED = 0.4  # of the way from the level back to guessing
EXPLODED = 3.0  # times the loss of guessing
IMPOSSIBLE = 30.0  # likewise; after one such step a model may be dead, and then guess for ever


@dataclass(frozen=True)
class Divergence:
    step: int  # the first with a loss that was too high
    loss_before: float
    highest_loss: float
    cause: str
    recovered_at: int | None = None

    @property
    def message(self) -> str:
        rise = f"its loss rose from {self.loss_before:,.2f} to {self.highest_loss:,.2f}"
        if self.recovered_at:
            return (
                f"The run diverged at step {self.step:,}: {rise}, and was back at step "
                f"{self.recovered_at:,}. The model may have suffered. The likely cause is {self.cause}."
            )
        return f"The run has diverged since step {self.step:,}: {rise}. The likely cause is {self.cause}."


class DivergenceWatch:
    def __init__(self, record: Record) -> None:
        self.divergence: Divergence | None = None  # the latest
        self._record = record
        self._plan = Plan(record.run)
        model = record.run.model
        self._guessing = math.log(model.vocab_size) if model and model.vocab_size else math.inf
        self._phase: PlannedPhase | None = None
        self._level = math.inf
        self._is_steady = True
        self._untaught: float | None = None  # of a preference: the loss with which its phase began
        self._losses: deque[tuple[int, float]] = deque(maxlen=WINDOW)

    @classmethod
    def after(cls, path: Path, record: Record) -> "DivergenceWatch":
        """Having seen this file of metrics."""
        watch = cls(record)
        for line in metrics.read_steps(path):
            watch.see(line)
        return watch

    @property
    def ongoing(self) -> Divergence | None:
        return self.divergence if self.divergence and not self.divergence.recovered_at else None

    def see(self, line: Metrics) -> bool:
        """Whether the run turns out to have diverged with this step."""
        step = line["step"]
        if line["loss"] is None or "skipped" in line or step > self._plan.steps:
            return False
        if "uniform_groups" in line:  # a policy gradient's loss follows the rewards' spread, and has no level
            return False
        self._enter(self._plan.phase(step), line["loss"])
        self._losses.append((step, line["loss"]))
        losses = [loss for _, loss in self._losses]
        if ongoing := self.ongoing:
            is_back = len(losses) == WINDOW and statistics.median(losses) <= self._recovered()
            highest = max(ongoing.highest_loss, losses[-1])
            self.divergence = replace(ongoing, highest_loss=highest, recovered_at=step if is_back else None)
            return False
        for steps, limit in self._limits().items():
            if len(losses) >= steps and min(losses[-steps:]) > limit:
                risen = takewhile(lambda seen: seen[1] > self._level + MARGIN, reversed(self._losses))
                first = min((number for number, _ in risen), default=step)
                self.divergence = Divergence(first, self._level, max(losses), self.likely_cause(first))
                self._losses.clear()
                return True
        if len(losses) == WINDOW:
            self._level = min(self._level, statistics.median(losses))
        return False

    def likely_cause(self, step: int) -> str:
        run = self._record.run
        request = self._record.request
        phase = self._plan.phase(step)
        own = [n for n, name in enumerate(request.phase_names) if name_before_edits(phase.name) == name]
        key = f"phases.{own[0]}.lr" if own and request.phases[own[0]].lr else "lr"
        causes = [f"too high a learning rate (`{key}` is {phase.schedule.peak:g})"]
        asked = to_plain(self._record.asked, brief=True)
        set_by_user = flattened({key: asked[key] for key in ("optimizer", "init") if key in asked})
        if keys := [f"`{key}`" for key, _ in set_by_user if key != "optimizer.name"]:
            causes.append(f"the setting of {', '.join(keys[:5])}")
        if phase.objective or run.objective:
            causes.append("the `objective`")
        if self._is_ordered(phase):
            causes.append(f"a change in the text, which `lehr batch --step {step}` shows")
        return ", or else ".join(causes)

    def _limits(self) -> dict[int, float]:
        """By the steps in a row that must be above each."""
        level = self._level
        ceiling = max(abs(level), self._guessing)
        if self._untaught:
            ceiling = max(ceiling, self._untaught)
            return {1: IMPOSSIBLE * ceiling, WINDOW: EXPLODED * self._untaught}
        if not self._is_steady:
            return {1: IMPOSSIBLE * ceiling, WINDOW // 2: EXPLODED * ceiling}
        return {
            1: IMPOSSIBLE * ceiling,
            2: EXPLODED * ceiling,
            WINDOW // 2: ceiling + MARGIN,
            WINDOW: level + max(MARGIN, SHARE_UNLEARNED * (ceiling - level)),
        }

    def _recovered(self) -> float:
        if self._untaught:
            return self._untaught
        return min(self._level + MARGIN, self._guessing - MARGIN if self._is_steady else math.inf)

    def _enter(self, phase: PlannedPhase, loss: float) -> None:
        """Other data has another level, which its first loss tells, unless the model is wrecked already."""
        before = self._phase
        if phase is before:
            return
        self._phase = phase
        is_alike = before and all(
            getattr(before, key) == getattr(phase, key) for key in ("weights", "seq_len", "objective")
        )
        run = self._record.run
        if run.learns_from_feedback(run.phases[run.phase_names.index(phase.name)]):
            so_far = self._untaught if is_alike and self._untaught else MARGIN
            self._untaught = so_far if self.ongoing else max(so_far, loss)
        else:
            self._untaught = None
        if is_alike:
            return
        self._level = self._limits().get(WINDOW, self._guessing) - MARGIN if self.ongoing else loss
        self._is_steady = not (self._is_ordered(phase) or phase.objective or self._record.run.objective)
        self._losses.clear()

    def _is_ordered(self, phase: PlannedPhase) -> bool:
        """Then the text may get harder as it goes."""
        sources = (self._record.run.sources.get(name) for name in phase.mix.names)
        return any(source and (not source.shuffle or source.shuffle_window) for source in sources)
