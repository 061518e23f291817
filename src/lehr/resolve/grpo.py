"""The settings with which GRPO could learn nothing, or that it would not use."""

from lehr.config.objective import METHODS, Objective
from lehr.errors import Refusal


def check_grpo(objective: Objective, key: str) -> None:
    """Its own keys are filled in."""
    if objective.group == 1:
        raise Refusal("GRPO compares the answers to one prompt, so it needs at least 2.", f"{key}.group")
    for name in ("clip_low", "clip_high"):
        if objective.updates == 1 and getattr(objective, name) != METHODS["grpo"].defaults[name]:
            raise Refusal(
                "has no effect on a step's first update. Raise `updates`, or remove it.", f"{key}.{name}"
            )
