"""When a run must not go on, with the cause and with advice that leads on from there."""

import shlex
from collections.abc import Mapping

import torch
from torch import Tensor

from lehr.config import Run
from lehr.config.frozen import SCALES
from lehr.distributed.team import Team
from lehr.errors import Refusal
from lehr.history.divergence import DivergenceWatch
from lehr.report.metrics import Metrics
from lehr.resolve.job import Job
from lehr.values import Steps

# No trained weight comes near this, and not far above it a layer's products overflow.
LARGEST_WEIGHT = 1e6


def describe_runaway(weights: Mapping[str, Tensor], job: Job, team: Team) -> str | None:
    """The first parameter with a value that no model can have, on any rank.

    Of one in NF4, the scales are the largest values.
    """
    weights = {key.removesuffix(SCALES): x for key, x in weights.items()} | dict(weights)
    names = [name for name, part in job.setup.parameters.items() if part.role != "buffer"]
    own = [name for name in names if name in weights and weights[name].numel()]
    extremes = [torch.linalg.vector_norm(weights[name], torch.inf).float() for name in own]
    largest = dict(zip(own, torch.stack(extremes).tolist() if own else [], strict=True))
    beyond = {name: value for name, value in largest.items() if not value <= LARGEST_WEIGHT}
    beyond = {name: value for part in team.all_gather(beyond) for name, value in part.items()}
    return next((f"`{name}` holds the value {beyond[name]:.3g}" for name in names if name in beyond), None)


def before_training(runaway: str, job: Job) -> Refusal:
    if job.base:
        return Refusal(f"{job.base.reference} is damaged or has diverged: {runaway}. Name another.", "model")
    return Refusal(f"{runaway} before the first step. Draw smaller weights.", "init")


def after_runaway(runaway: str, step: int, job: Job, watch: DivergenceWatch) -> str:
    problem = f"The run has diverged: after step {step:,}, {runaway}, so these weights are not saved."
    since = watch.ongoing.step if watch.ongoing else step
    return f"{problem} The likely cause is {watch.likely_cause(since)}. {way_back(job, since)}"


def after_bad_steps(line: Metrics, saved_step: int, job: Job, watch: DivergenceWatch) -> str:
    step = line["step"]
    streak = line["bad_steps_in_a_row"]
    first = step - streak + 1
    problem = f"Giving up after {streak} bad steps in a row; none of them changed the weights."
    if watch.ongoing:
        return f"{problem} {watch.ongoing.message} {way_back(job, watch.ongoing.step)}"
    if line["skipped"] != "spike" and job.run.precision == "fp16":
        cause = "even at the lowest loss scale" if line["loss"] is not None else "which no loss scale mends"
        what = "gradient" if line["loss"] is not None else "loss"
        problem += (
            f" The {what} is not finite, {cause}. If the model's values pass fp16's 65,504, run again with"
            " precision=bf16 or precision=fp32."
        )
    if line["skipped"] == "spike":
        otherwise = "If it is just harder than the text before, set guard.skip_spikes=false."
    elif first == 1 and streak >= min(2, job.plan.steps):
        return (
            f"{problem} No loss or gradient has been finite, so neither the rate nor the text is the likely "
            "cause. Check the `model`, its `init`, the `objective`, `z_loss` and the `precision`."
        )
    else:
        advice = f"{watch.likely_cause(first)}. {way_back(job, first)}"
        if any(map(job.plan.skips, range(first - 1, step))):
            return f"{problem} Passing over steps has not helped, so the likely cause is {advice}"
        otherwise = f"Otherwise the likely cause is {advice}"
    skipping = skipping_also(job.run, Steps(max(first, saved_step + 1), step))
    return f"{problem} If the text is at fault, run again with {skipping}. {otherwise}"


def way_back(job: Job, step: int) -> str:
    """From trouble at `step`. What has been saved fixes the settings, so changing them is not enough."""
    if not job.folder.has_saved:
        return "Change that, and run again."
    advice = "Change that, and train with another `output`."
    if sound := next((saved for saved in job.folder.checkpoint_steps() if saved < step - 1), None):
        advice += f" Or delete the checkpoints and models after step {sound:,}, and go on at a lower rate."
    return advice


def skipping_also(run: Run, steps: Steps) -> str:
    """An override replaces the list, so it repeats what is skipped already."""
    if not run.skip_steps:
        return f"skip_steps={steps if steps.first < steps.last else steps.first}"
    return shlex.quote(f"skip_steps=[{','.join(map(str, (*run.skip_steps, steps)))}]")
