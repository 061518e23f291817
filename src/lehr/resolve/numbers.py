"""Refuses settings that the arithmetic cannot hold. A run file takes them, so that old run folders open."""

import numpy as np

from lehr.config import Run
from lehr.config.schema import flattened, to_plain
from lehr.config.sources import RULES
from lehr.errors import Refusal

SMALLEST = float(np.finfo(np.float32).smallest_normal)
LARGEST = float(np.finfo(np.float32).max)
_SECTIONS = ("model", "init", "optimizer", "lora", "z_loss", "lr", "phases")


def check_numbers(run: Run) -> None:
    """`run` has its recipe filled in. One that an earlier lehr has begun goes on as it was."""
    if any(source.rules < RULES for source in run.sources.values()):
        return
    betas = run.optimizer.betas or (0.0,)
    if any(np.float32(beta) == 1 for beta in betas):
        raise Refusal("is so near 1 that fp32 rounds it to 1. Lower it.", "optimizer.betas")
    for section in _SECTIONS:
        for key, value in flattened(to_plain(getattr(run, section)), section):
            if isinstance(value, float) and "options." not in key and ".mix." not in key:
                _check_is_not_zero(value, key)
    _check_rates(run, first_beta=betas[0])


def _check_is_not_zero(value: float, key: str) -> None:
    # lehr lowers the decay as the rate rises, and so little of it may as well be none.
    if 0 < abs(value) < SMALLEST and not key.endswith(("weight_decay", "table_decay")):
        raise Refusal(f"{value:g} is too small for fp32, which would make it 0. Raise it.", key)


def _check_rates(run: Run, first_beta: float) -> None:
    optimizer = run.optimizer
    multiple = max(1.0, *optimizer.multiples.values(), *(rule.multiple or 0 for rule in optimizer.rules))
    schedules = {"lr": run.lr} | {f"phases.{index}.lr": phase.lr for index, phase in enumerate(run.phases)}
    for key, schedule in schedules.items():
        if schedule and schedule.peak and schedule.peak * multiple / (1 - first_beta) > LARGEST:
            raise Refusal(f"a rate of {schedule.peak:g} makes updates too large for fp32. Lower it.", key)
