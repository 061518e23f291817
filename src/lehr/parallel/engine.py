"""One object with `step(batch, rate)`, which queues its work and never waits for the device."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from lehr.config import ModelSpec, Run
from lehr.config.treatment import treatments
from lehr.data.batches import Batch
from lehr.errors import Failure
from lehr.model import Transformer
from lehr.optim import Optimizer
from lehr.parallel.scorer import Scorer

log = logging.getLogger(__name__)


class StepResult(NamedTuple):
    loss: float
    grad_norm: float
    accepted: float
    spike: float
    rejected_in_a_row: float


class QueuedStep:
    """A step's figures on their way to the host. Reading them waits for that step, and for no later one."""

    def __init__(self, figures: Tensor) -> None:
        self._figures = figures.to("cpu", non_blocking=figures.is_cuda)
        self._copied = torch.cuda.current_stream().record_event() if figures.is_cuda else None

    def read(self) -> StepResult:
        if self._copied:
            self._copied.synchronize()
        return StepResult(*self._figures.tolist())


class Engine:
    def __init__(self, run: Run, spec: ModelSpec) -> None:
        assert run.device and run.precision and run.micro_batch, "the run is not resolved"
        self.device = torch.device(run.device)
        if self.device.type == "cuda":
            _prepare_gpu(self.device, run.deterministic)
        with self._memory_explained(), self.device:
            self.model = Transformer(spec)
            self.scorer = Scorer(self.model, run.precision, run.micro_batch)
            self.optimizer = Optimizer(
                dict(self.model.named_parameters()),
                treatments(run.optimizer, spec),
                run.optimizer,
                run.guard.skip_spikes,
                self.scorer.dtype,
            )
        self.compiles = False
        if run.compile:
            with self._falling_back():
                self.scorer.compile()
                self.compiles = True
        self._deterministic = run.deterministic

    @property
    def runs_ahead(self) -> bool:
        """Whether `step` returns while the device is still at work."""
        return self.device.type == "cuda"

    def step(self, batch: Batch, rate: float) -> QueuedStep:
        with self._memory_explained(), _determinism() if self._deterministic else nullcontext():
            loss = None
            if self.compiles:
                with self._falling_back():
                    loss = self._accumulate(batch)
            if loss is None:
                with self.scorer.uncompiled():
                    loss = self._accumulate(batch)
            verdict = self.optimizer.step(rate, loss)
        return QueuedStep(torch.stack([figure.float() for figure in (loss, *verdict)]))

    def _accumulate(self, batch: Batch) -> Tensor:
        """Every micro-batch's sum is divided by the whole step's count, so the split changes nothing."""
        mean, supervised = torch.zeros((), device=self.device), batch.supervised
        for loss in self.scorer.losses(batch):
            share = loss / supervised
            share.backward()
            mean += share.detach()
        return mean

    @contextmanager
    def _falling_back(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a fault that is not the compiler's comes back uncompiled
            reason = str(error).strip().partition("\n")[0][:200]
            log.warning(f"torch.compile does not work here, so training goes on a little slower ({reason})")
            self.compiles = False
            self.model.zero_grad()

    @contextmanager
    def _memory_explained(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise Failure(
                f"{self.device} ran out of memory. Run the same command with a lower `micro_batch`, "
                "which changes the speed and not the result."
            ) from None


def _prepare_gpu(device: torch.device, deterministic: bool) -> None:
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.cuda.set_device(device.index or 0)
    # Windows would spill into main memory and crawl, where an error says what to do.
    torch.cuda.set_per_process_memory_fraction(0.98)


@contextmanager
def _determinism() -> Iterator[None]:
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
