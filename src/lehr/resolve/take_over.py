"""Carries on a run that transformers' Trainer has begun, from one of its checkpoints."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from lehr.config import ModelSpec, Plan, Run
from lehr.config.model import Model
from lehr.config.parameter_groups import FROZEN, parameter_groups
from lehr.config.presets import find_preset
from lehr.config.refusals import about
from lehr.config.schema import build
from lehr.config.start import TakeOver
from lehr.errors import Refusal, suggest
from lehr.formats.trainer_checkpoint import TrainerCheckpoint

log = logging.getLogger(__name__)

RATE_TOLERANCE = 0.01


@dataclass(frozen=True)
class Handover:
    checkpoint: TrainerCheckpoint
    step: int  # of this run


class Place(NamedTuple):
    steps_before: int  # of this run, before the Trainer began to count
    steps: int  # that the Trainer was to make


def with_checkpoint(run: Run) -> Run:
    """The checkpoint's weights stand in for any that the Trainer's run began with."""
    if not run.take_over:
        return run
    optimizer = replace(run.optimizer, name="adamw") if run.optimizer.is_left_open else run.optimizer
    if {optimizer.name, *(rule.name or "adamw" for rule in optimizer.rules)} != {"adamw"} or run.lora:
        raise Refusal(
            "carries on with AdamW on all weights. Set `optimizer: adamw`, and no `lora`.", "take_over"
        )
    model = run.model or Model()
    if preset := find_preset(model.base or ""):
        model = replace(build(Model, preset | {"vocab_size": None}, ("model",), run.document), **model.given)
    return replace(run, model=replace(model, base=run.take_over.path), optimizer=optimizer)


def with_budget(run: Run) -> Run:
    """The Trainer's, where the run has none."""
    if not run.take_over or run.phases[0].has_budget:
        return run
    return replace(run, phases=(replace(run.phases[0], steps=_opened(run.take_over).last_step),))


def handover(run: Run, take_over: TakeOver, asked: Run, spec: ModelSpec, plan: Plan) -> Handover:
    checkpoint = _opened(take_over)
    before, length = _place(take_over, plan, checkpoint)
    if checkpoint.step >= plan.steps - before or checkpoint.step > length:
        problem = f"the Trainer has made {checkpoint.step:,} steps, and this run leaves it {length:,}."
        raise Refusal(f"{problem} Raise the budget.", "take_over")
    with about("take_over"):
        theirs = checkpoint.settings(spec)
    step = before + checkpoint.step
    if not (asked.lr or all(phase.lr for phase in asked.phases)):
        problem = f"a checkpoint does not hold its schedule, whose next rate is {theirs['lr']:.4g}."
        raise Refusal(f"{problem} Describe it with `lr`, with `start_at_zero: true`.", "take_over")
    notes = []
    if length != checkpoint.last_step:
        notes.append(f"steps: {checkpoint.last_step:,} → {length:,}")
    if checkpoint.step < length and not math.isclose(
        theirs["lr"], plan.rate(step + 1), rel_tol=RATE_TOLERANCE
    ):
        notes.append(f"the next rate: {theirs['lr']:.4g} → {plan.rate(step + 1):.4g}")
    for key in ("betas", "eps", "weight_decay"):
        if theirs[key] != (ours := getattr(run.optimizer, key)):
            notes.append(f"optimizer.{key}: {theirs[key]} → {ours}")
    if theirs["norm_decay"] != (ours := parameter_groups(run, spec).get("norm.weight", FROZEN).weight_decay):
        notes.append(f"the decay of norms: {theirs['norm_decay']} → {ours}")
    notes += _balance_notes(checkpoint, spec)
    heading = f"Taking over after step {step:,}, with AdamW's moments. From here the data order differs."
    log.warning("\n  ".join([f"{heading} So do these settings:", *notes]) if notes else heading)
    log.warning(
        f"Gradients are clipped at {run.optimizer.clip:g}. Check that against the Trainer's max_grad_norm."
    )
    return Handover(checkpoint, step)


def _balance_notes(checkpoint: TrainerCheckpoint, spec: ModelSpec) -> list[str]:
    """The Trainer moves no bias, and adds the auxiliary loss only on request."""
    mixture = next(iter(spec.mixtures.values()), None)
    if mixture is None:
        return []
    if mixture.balance == "bias":
        return [f"model.balance_rate: 0 → {mixture.balance_rate:g}"] if mixture.balance_rate else []
    if not mixture.balance_weight:
        return []
    if checkpoint.adds_balance_loss:
        return ["the balance loss: of each micro-batch, over all layers → of the step, in each layer"]
    return [f"model.balance_weight: 0 → {mixture.balance_weight:g}"]


def _opened(take_over: TakeOver) -> TrainerCheckpoint:
    with about("take_over"):
        return TrainerCheckpoint.open(Path(take_over.path))


def _place(take_over: TakeOver, plan: Plan, checkpoint: TrainerCheckpoint) -> Place:
    places = {phase.name: Place(phase.steps_before, phase.steps) for phase in plan.phases}
    name = take_over.phase
    if name:
        if name not in places:
            raise Refusal(f"no phase has this name. {suggest(name, places)}", "take_over.phase")
        return places[name]
    candidates = {Place(0, plan.steps), *places.values()}
    fitting = [place for place in candidates if place.steps == checkpoint.last_step or len(candidates) == 1]
    if len(fitting) != 1:
        problem = f"the Trainer's {checkpoint.last_step:,} steps do not tell which phase it was in."
        raise Refusal(f"{problem} Set take_over.phase to one of: {', '.join(places)}.", "take_over")
    return fitting[0]
