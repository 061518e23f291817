"""The one loop, and what stands around it."""

from collections.abc import Mapping, Sequence
from typing import Any

from lehr.config import Run
from lehr.training.callbacks import Callback, Outcome
from lehr.training.display import Display
from lehr.training.trainer import Trainer

__all__ = ["Callback", "Display", "Outcome", "Trainer", "train"]


def train(
    run: Run | Mapping[str, Any],
    stop_after: int | None = None,
    callbacks: Sequence[Callback] = (),
    sources: Mapping[str, Any] | None = None,
    plugins: Mapping[str, Any] | None = None,
) -> Outcome:
    """Trains or resumes as `lehr train` does, showing the plan and the progress."""
    return Trainer(run, [Display(), *callbacks], sources=sources, plugins=plugins).train(stop_after)
