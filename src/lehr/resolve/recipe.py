"""The default recipe: rates, decay and momentum as rules in width and length, and how often to evaluate."""

import logging
from dataclasses import replace

from lehr.config import ModelSpec, Plan, Run
from lehr.config.run import Evaluation
from lehr.config.schedule import Schedule
from lehr.config.schema import filled
from lehr.errors import Refusal
from lehr.resolve import fine_tuning
from lehr.resolve.optimizer import fill_optimizer
from lehr.values import Span

log = logging.getLogger(__name__)


BASE_RATE, BASE_WIDTH = 1e-3, 256  # the base rate falls with the root of the width
PRETRAINED_RATE = 0.1  # of the rate for a new model
MAX_EVAL_TOKENS = 2_000_000


def fill_recipe(run: Run, spec: ModelSpec) -> Run:
    steps = sum(phase.steps or 0 for phase in run.phases)
    peak = BASE_RATE * (BASE_WIDTH / spec.hidden_size) ** 0.5
    peak *= PRETRAINED_RATE if run.model and run.model.pretrained else 1
    is_tuning = fine_tuning.is_fine_tuning(run) and run.optimizer.name == "adamw"
    peak = float(f"{fine_tuning.peak_rate(run, spec) if is_tuning else peak:.2g}")
    peak = next((phase.lr.peak for phase in reversed(run.phases) if phase.lr and phase.lr.peak), peak)
    uses_muon = run.optimizer.name == "muon"

    def schedule(given: Schedule | None, length: int, cold: bool) -> Schedule:
        given = given or Schedule()
        warmup = (min(40, -(-length // 50)) if uses_muon else min(2000, -(-length // 20))) if cold else 0
        span = Span(share=1.0 if is_tuning or given.decay or given.decay_start is not None else 0.7)
        given = filled(given, peak=peak, decay="linear")
        given = filled(given, warmup=Span(warmup) if given.warmup_ratio is None else None)
        return (
            filled(given, decay_span=span, final=0.0 if given.floor is None else None)
            if given.decays
            else given
        )

    phases = tuple(
        replace(
            phase, lr=phase.lr and schedule(phase.lr, phase.steps or 0, not index or phase.reset_optimizer)
        )
        for index, phase in enumerate(run.phases)
    )
    for index, phase in enumerate(phases):
        lr, length, key = (phase.lr, phase.steps, f"phases.{index}.lr") if phase.lr else (run.lr, steps, "lr")
        if lr and lr.length and lr.length < lr.offset + (length or 0):
            raise Refusal("the steps go on past the schedule's end. Raise or remove it.", f"{key}.length")
    overall = None if all(phase.lr for phase in phases) else schedule(run.lr, steps, cold=True)
    optimizer = filled(run.optimizer, weight_decay=0.0) if is_tuning else run.optimizer
    first_peak = (overall or phases[0].lr or Schedule()).peak or peak
    optimizer = fill_optimizer(replace(run, optimizer=optimizer), spec, steps, first_peak)
    return replace(run, phases=phases, lr=overall, optimizer=optimizer, eval=_evaluation(run, steps))


def warn_of_idle_settings(run: Run, plan: Plan) -> None:
    """Settings that are valid, and that a run of this length does not get to use as they were meant."""
    for phase in plan.phases:
        lr, end = phase.schedule, phase.schedule.offset + phase.steps
        if end < (lr.length or 0):
            continue  # the schedule goes on in a later phase
        if lr.warmup and lr.warmup.of(end) > end:
            log.warning(f"{phase.name}: the warm-up of {lr.warmup} steps outlasts its schedule.")
        elif (lr.decay_start or 0) >= end:
            log.warning(f"{phase.name}: the decay would start after the last step.")
        elif not plan.rate(phase.last_step):
            log.warning(f"{phase.name}: the last steps have rate 0, and learn nothing.")
    for steps in (steps for steps in run.skip_steps if steps.first > plan.steps):
        log.warning(f"skip_steps: {steps} lies beyond the last step, {plan.steps:,}.")


def _evaluation(run: Run, steps: int) -> Evaluation:
    """By default evaluation takes under 3% of the time."""
    if not run.eval.enabled:
        return run.eval
    batch = run.phases[0].tokens_per_step or run.tokens_per_step or 0
    every = min(1000, max(100, steps // 1000 * 100))
    given = filled(run.eval, every=every, tokens=min(MAX_EVAL_TOKENS, max(32_768, 8 * batch)))
    return given if given.sources else filled(given, holdout=0.01)
