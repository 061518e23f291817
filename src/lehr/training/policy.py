"""The model as it is now, for sampling in the middle of a run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lehr.engine.engine import Engine
from lehr.kernels.native import library
from lehr.model.network import Network


@contextmanager
def sampling_model(engine: Engine) -> Iterator[Network]:
    """A whole model with the current weights, in the run's precision and without gradients.

    All ranks must enter together. Inside, none waits for another, however many passes each makes.
    """
    execution = engine.execution
    is_narrow = execution.dtype != torch.float32
    with (
        engine.scorer.uncompiled(),
        engine.placement.whole_model() as model,
        torch.no_grad(),
        torch.autocast(engine.device.type, execution.dtype if is_narrow else None, enabled=is_narrow),
        library.using(execution.kernels.cpu == "native"),
    ):
        yield model
