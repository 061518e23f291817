"""The default recipe: rates, decay and momentum as rules in width and length, and how often to evaluate."""

import logging
from dataclasses import replace
from typing import Any, TypeVar

from lehr.config import ModelSpec, Plan, Run
from lehr.config.blocks import Parameters
from lehr.config.run import Evaluation, Optimizer
from lehr.config.schedule import Schedule
from lehr.config.trainable import all_parameters
from lehr.config.values import Span
from lehr.errors import Refusal, suggest
from lehr.resolve import fine_tuning

log = logging.getLogger(__name__)

Settings = TypeVar("Settings", bound=Any)

BASE_RATE, BASE_WIDTH = 1e-3, 256  # the base rate falls with the root of the width
PRETRAINED_RATE = 0.1  # of the rate for a new model
MUON_MULTIPLES = {
    "hidden": 10.0,
    "embedding": 10.0,
    "head": 10.0,
    "norm": 10.0,
    "bias": 1.0,
    "state": 10.0,
    "adapter": 10.0,
}
# For a new model. What a block adds starts at 0, and would drown the embedding if it grew like the rest.
NEW_MODEL_MULTIPLES = {"hidden": 50.0, "output": 3.0, "head": 13.0, "norm": 4.0}
SHORT_RUN = 1000  # steps
MAX_EVAL_TOKENS = 2_000_000


def filled(settings: Settings, **defaults: Any) -> Settings:
    """With the defaults in the keys that are left open."""
    left_open = {key: value for key, value in defaults.items() if getattr(settings, key) is None}
    return replace(settings, **left_open)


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
    optimizer = _optimizer(optimizer, all_parameters(run, spec), steps, first_peak, _is_new(run))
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


def _is_new(run: Run) -> bool:
    """Whether Muon trains a new model, at rates that nothing has set. A run that has begun has set them."""
    optimizer = run.optimizer
    is_set = "hidden" in optimizer.multiples or any(rule.name or rule.join for rule in optimizer.rules)
    return optimizer.name == "muon" and not (is_set or (run.model and run.model.pretrained))


def _optimizer(given: Optimizer, parameters: Parameters, steps: int, peak: float, is_new: bool) -> Optimizer:
    roles: dict[str, None] = dict.fromkeys(parameter.role for parameter in parameters.values())
    usual = {role: MUON_MULTIPLES[role] if given.name == "muon" else 1.0 for role in roles}
    known = [*roles, "output"]
    for role in given.multiples:
        if role not in known:
            raise Refusal(f"this model has no such role. {suggest('', known)}", f"optimizer.multiples.{role}")
    if is_new:
        usual |= {role: multiple for role, multiple in NEW_MODEL_MULTIPLES.items() if role in known}
        given = filled(given, momentum=0.9, momentum_warmup=100) if steps < SHORT_RUN else given
    given = replace(given, multiples=usual | given.multiples)
    if given.uses_muon:
        given = filled(given, momentum=0.95, momentum_warmup=200, muon_scaling="aspect")
    if given.name == "sgd":
        return filled(
            given, betas=(0.9, 0.95) if any(rule.name for rule in given.rules) else None, weight_decay=0.0
        )
    if given.name == "adamw":
        return filled(given, betas=(0.9, 0.95), weight_decay=0.1)
    # Decay forgets within 1 / (rate x decay) steps, which should be no less than a fifth of the run.
    decay = min(0.1, 5 / (peak * usual["hidden"] * steps))
    return filled(given, betas=(0.6, 0.99), weight_decay=float(f"{decay:.2g}"))


def _evaluation(run: Run, steps: int) -> Evaluation:
    """By default evaluation takes under 3% of the time."""
    if not run.eval.enabled:
        return run.eval
    batch = run.phases[0].tokens_per_step or run.tokens_per_step or 0
    every = min(1000, max(100, steps // 1000 * 100))
    given = filled(run.eval, every=every, tokens=min(MAX_EVAL_TOKENS, max(32_768, 8 * batch)))
    return given if given.sources else filled(given, holdout=0.01)
