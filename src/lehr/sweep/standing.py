"""Where a run of a sweep stands, as its folder tells."""

import statistics
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from lehr.history.divergence import DivergenceWatch
from lehr.report import metrics
from lehr.sweep import logs
from lehr.sweep.folder import Member
from lehr.sweep.measure import Measure

# In the order of a ranking.
State = Literal["finished", "stopped", "waiting", "diverged", "failed"]

HELD_OUT = ("eval_loss", "eval_accuracy", "eval_reward", "eval_exact_match")
MOST_AVERAGED = 100  # steps, and at most a tenth of the run


@dataclass(frozen=True)
class Standing:
    member: Member
    measure: Measure
    state: State
    steps: int
    step: int = 0
    tokens: int = 0
    figures: dict[str, float] = field(default_factory=dict)  # of its last evaluation, and its last steps
    evaluated_at: int | None = None
    reason: str | None = None  # why it has diverged or failed, or what it has recovered from

    @classmethod
    def read(cls, member: Member, measure: Measure, steps: int, failure: str | None = None) -> "Standing":
        """`failure` is why its process has failed, if it just has."""
        folder = member.folder
        if not folder.is_run:
            return cls(member, measure, "failed" if failure else "waiting", steps, reason=failure)
        watch = DivergenceWatch(folder.record())
        last = deque[metrics.Metrics](maxlen=max(1, min(MOST_AVERAGED, steps // 10)))
        for line in metrics.read_steps(folder.metrics):
            watch.see(line)
            last.append(line)
        step = last[-1]["step"] if last else 0
        evaluation = metrics.last_evaluation(folder.metrics, step) or {}
        figures = {name: evaluation[name] for name in HELD_OUT if evaluation.get(name) is not None}
        for name in ("loss", "reward"):
            if values := [line[name] for line in last if line.get(name) is not None]:
                figures[name] = statistics.fmean(values)

        reason = watch.divergence.message if watch.divergence else None
        state: State = "finished" if folder.finished_step == steps else "stopped"
        if member.has_given_up:
            state = "diverged"
            reason = reason if watch.ongoing else logs.last_words(member)
        elif failure:
            state = "failed"
            reason = failure
        elif state == "finished" and watch.ongoing:
            state = "diverged"
        elif state == "finished" and evaluation.get("eval_loss", 0) is None:
            state = "diverged"
            reason = "Its held-out loss is not finite."
        tokens = last[-1]["tokens"] if last else 0
        return cls(member, measure, state, steps, step, tokens, figures, evaluation.get("step"), reason)

    def score(self, figure: str) -> float | None:
        return self.figures.get(figure) if self.measure.figure == figure else None
