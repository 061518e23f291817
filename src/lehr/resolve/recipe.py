"""The default recipe: rates, decay and momentum as rules in width and length, and how often to evaluate."""

import logging
from dataclasses import replace

from lehr.config import ModelSpec, Plan, Run
from lehr.config.run import Evaluation, Phase
from lehr.config.schedule import Schedule
from lehr.config.schema import filled
from lehr.errors import Refusal
from lehr.resolve import fine_tuning
from lehr.resolve.numbers import check_numbers
from lehr.resolve.optimizer import fill_optimizer
from lehr.values import Span

log = logging.getLogger(__name__)


BASE_RATE = 1e-3
BASE_WIDTH = 256  # the base rate falls with the root of the width
PRETRAINED_RATE = 0.1  # of the rate for a new model
PREFERENCE_RATE = 0.05  # of the rate for imitation
REWARD_RATE = 0.15
MAX_EVAL_TOKENS = 2_000_000


def fill_recipe(run: Run, spec: ModelSpec) -> Run:
    steps = sum(phase.steps or 0 for phase in run.phases)
    is_tuning = fine_tuning.is_fine_tuning(run) and run.optimizer.name == "adamw"
    peak = _usual_peak(run, spec, is_tuning)

    def schedule(given: Schedule, phase: Phase, length: int, is_cold: bool) -> Schedule:
        warmup = _usual_warmup(run, length) if is_cold else 0
        if run.learns_from_feedback(phase):
            return _schedule(given, _feedback_peak(run, phase, peak), warmup, is_tuning=True)
        return _schedule(given, peak, warmup, is_tuning)

    phases = list(run.phases)
    for index, phase in enumerate(run.phases):
        if phase.lr:
            _check_length(phase.lr, phase.steps or 0, f"phases.{index}.lr")
            is_cold = index == 0 or phase.reset_optimizer or run.learns_from_feedback(phase)
            phases[index] = replace(phase, lr=schedule(phase.lr, phase, phase.steps or 0, is_cold))
        elif run.lr:
            _check_length(run.lr, run.scheduled_steps, "lr")
    overall = None
    if sharing := [phase for phase in phases if not phase.lr]:
        overall = schedule(run.lr or Schedule(), sharing[0], run.scheduled_steps, is_cold=True)
    optimizer = filled(run.optimizer, weight_decay=0.0) if is_tuning else run.optimizer
    first_peak = (overall or phases[0].lr or Schedule()).peak or peak
    optimizer = fill_optimizer(replace(run, optimizer=optimizer), spec, steps, first_peak)
    run = replace(run, phases=tuple(phases), lr=overall, optimizer=optimizer, eval=_evaluation(run, steps))
    check_numbers(run)
    return run


def _usual_peak(run: Run, spec: ModelSpec, is_tuning: bool) -> float:
    """The last that a phase names, or else one for the model."""
    for phase in reversed(run.phases):
        if phase.lr and phase.lr.peak and not run.learns_from_feedback(phase):
            return phase.lr.peak
    peak = BASE_RATE * (BASE_WIDTH / spec.hidden_size) ** 0.5
    if is_tuning:
        peak = fine_tuning.peak_rate(run, spec)
    elif run.model and run.model.pretrained:
        peak *= PRETRAINED_RATE
    return float(f"{peak:.2g}")


def _feedback_peak(run: Run, phase: Phase, usual: float) -> float:
    """Random weights have nothing to forget, and take the usual one."""
    is_new = not (run.model and run.model.pretrained) and all(map(run.learns_from_feedback, run.phases))
    share = REWARD_RATE if run.objective_of(phase).reward else PREFERENCE_RATE
    return usual if is_new else float(f"{usual * share:.2g}")


def _usual_warmup(run: Run, steps: int) -> int:
    if run.optimizer.name == "muon":
        return min(40, -(-steps // 50))
    return min(2000, -(-steps // 20))


def _schedule(given: Schedule, peak: float, warmup: int, is_tuning: bool) -> Schedule:
    has_plateau = not (is_tuning or given.decay or given.decay_start is not None)
    given = filled(given, peak=peak, decay="linear")
    if given.warmup_ratio is None:
        given = filled(given, warmup=Span(warmup))
    if not given.decays:
        return given
    given = filled(given, decay_span=Span(share=0.7 if has_plateau else 1.0))
    return filled(given, final=0.0) if given.floor is None else given


def _check_length(schedule: Schedule, steps: int, key: str) -> None:
    if schedule.length and schedule.length < schedule.offset + steps:
        raise Refusal("the steps go on past the schedule's end. Raise or remove it.", f"{key}.length")


def warn_of_idle_settings(run: Run, plan: Plan) -> None:
    """Settings that are valid, and that a run of this length does not get to use as they were meant."""
    for phase in plan.phases:
        lr = phase.schedule
        end = lr.offset + phase.steps
        if end < (lr.length or 0):
            continue  # the schedule goes on in a later phase
        if lr.warmup and lr.warmup.of(end) > end:
            log.warning(f"{phase.name}: the warm-up of {lr.warmup} steps outlasts its schedule.")
        elif (lr.decay_start or 0) >= end:
            log.warning(f"{phase.name}: the decay would start after the last step.")
        elif not plan.rate(phase.last_step):
            log.warning(f"{phase.name}: the last steps have rate 0, and learn nothing.")
    for steps in run.skip_steps:
        if steps.first > plan.steps:
            log.warning(f"skip_steps: {steps} lies beyond the last step, {plan.steps:,}.")
    if run.lora and run.lora.unquantized and run.lora.base != "nf4":
        log.warning("`lora.unquantized` has no effect, as `lora.base` is not nf4.")


def _evaluation(run: Run, steps: int) -> Evaluation:
    """By default evaluation takes under 3% of the time."""
    if not run.eval.enabled:
        return run.eval
    batch = run.phases[0].tokens_per_step or run.tokens_per_step or 0
    every = min(1000, max(100, steps // 1000 * 100))
    given = filled(run.eval, every=every, tokens=min(MAX_EVAL_TOKENS, max(32_768, 8 * batch)))
    return given if given.sources else filled(given, holdout=0.01)
