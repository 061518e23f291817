"""One object with `step(batch, rate)`, which queues its work and never waits for the device."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from lehr.config import ModelSpec, Run
from lehr.config.parameter_groups import parameter_groups
from lehr.config.sharding import Box
from lehr.config.trainable import trainable
from lehr.data.batch import ALL_ROWS, Batch
from lehr.engine.lanes import Lanes, lanes_of
from lehr.engine.recompute import recompute
from lehr.engine.scorer import Scorer
from lehr.hardware import explaining_memory, is_out_of_memory
from lehr.kernels.native import library
from lehr.kernels.trials import first_line
from lehr.model import Transformer
from lehr.model.lora import add_adapters
from lehr.optim import Optimizer, Verdict
from lehr.values import TokenCount

log = logging.getLogger(__name__)


class StepResult(NamedTuple):
    seconds: float
    loss: float
    grad_norm: float
    accepted: float
    spike: float
    rejected_in_a_row: float


def _now(device: torch.device) -> Any:
    """On a GPU, the moment at which it will have done all that is queued."""
    if device.type == "cuda":
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
    return time.perf_counter()


class QueuedStep:
    """A step's figures on their way to the host. Reading them waits for that step, and for no later one."""

    def __init__(self, figures: Tensor, began: Any) -> None:
        self._figures = figures.to("cpu", non_blocking=figures.is_cuda)
        self._began, self.ended = began, _now(figures.device)

    def read(self) -> StepResult:
        own = len(StepResult._fields) - 1
        if isinstance(self.ended, float):
            return StepResult(self.ended - self._began, *self._figures[:own].tolist())
        self.ended.synchronize()
        return StepResult(self._began.elapsed_time(self.ended) / 1000, *self._figures[:own].tolist())

    def by_source(self) -> list[float]:
        """After `read`: each source's mean loss, where the step has several. One without targets has NaN."""
        return self._figures[len(StepResult._fields) - 1 :].tolist()


class Engine:
    """For one device. `lehr.distributed` has the one for several."""

    def __init__(self, run: Run, spec: ModelSpec, may_shrink: bool) -> None:
        """With `may_shrink`, running out of memory halves the micro-batch."""
        assert run.device and run.precision and run.micro_batch, "the run is not resolved"
        self.device = torch.device(run.device)
        if self.device.type == "cuda":
            _prepare_gpu(self.device, run.deterministic)
        self.compiles, self._deterministic, self._may_shrink = (
            bool(run.compile),
            run.deterministic,
            may_shrink,
        )
        self.share = ALL_ROWS  # of a step, that this device trains on
        self.boxes: dict[str, Box] = {}  # where its tensors lie in the whole ones, if they are parts
        self._flex_fault: str | None = None
        self._tally: list[Tensor] = []  # of the last step's passes
        with explaining_memory():
            self._build(run, spec)
        self.restart_clock()

    def _build(self, run: Run, spec: ModelSpec) -> None:
        assert run.precision and run.micro_batch
        with self.device:
            self.model = model_for(run, spec)
        self.scorer = Scorer(self.model, run.precision, run.micro_batch, z_loss=run.z_loss)
        trained: dict[str, Tensor] = {name: w for name, w in self.model.named_parameters() if w.requires_grad}
        settings = parameter_groups(run, spec), run.optimizer, run.guard.skip_spikes, self.scorer.dtype
        self.optimizer = Optimizer(trained, *settings)
        self._lanes = Lanes(self.scorer) if lanes_of(run, spec, self.device.type) > 1 else None

    def weights(self) -> dict[str, Tensor]:
        """The live tensors that this device holds, to be loaded into."""
        return self.model.state_dict()

    def to_save(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The weights and optimizer state that it is this device's turn to write."""
        return self.weights(), self.optimizer.state()

    def with_whole_weights(self, work: Callable[[Callable[[str], Tensor]], None]) -> None:
        """Lets `work` fetch whole weights by name, into main memory."""
        weights = self.weights()
        work(lambda name: weights[name].cpu())

    @property
    def runs_ahead(self) -> bool:
        """Whether `step` returns while the device is still at work."""
        return self.device.type == "cuda"

    def restart_clock(self) -> None:
        """A step's time runs from the end of the one before, or from here."""
        self._clock = _now(self.device)

    def step(self, batch: Batch, rate: float, supervised: int | None = None) -> QueuedStep:
        """`supervised` counts the targets of the whole step, where `batch` is a share of it."""
        is_native = self.model.kernels.cpu == "native"
        with _determinism() if self._deterministic else nullcontext(), library.using(is_native):
            loss, verdict = self._train(batch, rate, supervised or batch.supervised)
        figures = torch.stack([figure.float() for figure in (loss, *verdict)])
        if self._tally:
            figures = torch.cat([figures, torch.div(*torch.stack(self._tally).sum(0).unbind(1))])
        queued = QueuedStep(figures, self._clock)
        self._clock = queued.ended
        return queued

    def _train(self, batch: Batch, rate: float, supervised: int) -> tuple[Tensor, Verdict]:
        with record_function("lehr.passes"):
            while (loss := self._try_to_accumulate(batch)) is None:
                self.model.zero_grad()
        with record_function("lehr.optimizer"):
            return loss, self.optimizer.step(rate, loss)

    def _accumulate(self, batch: Batch) -> Tensor:
        """Every micro-batch's sum is divided by the whole step's count, so the split changes nothing."""
        (rows, seq_len), self._tally = batch.input_ids.shape, []
        if self._lanes and not self.compiles and rows > self.scorer.micro_batch_rows(seq_len):
            return self._lanes.accumulate(batch, self._tally)
        mean, supervised = torch.zeros((), device=self.device), batch.supervised
        for loss in self.scorer.tallied_losses(batch, self._tally):
            share = loss / supervised
            share.backward()
            mean += share.detach()
        return mean

    def _try_to_accumulate(self, batch: Batch) -> Tensor | None:
        """None if it has had to give up some speed, and should be asked again."""
        try:
            if self.compiles and not self.scorer.is_compiled:
                self.scorer.compile()
            with nullcontext() if self.compiles else self.scorer.uncompiled():
                loss = self._accumulate(batch)
            if self._flex_fault and self.compiles:  # only now is it known that the compiler itself works
                log.warning(f"FlexAttention does not work here, so masks are slower ({self._flex_fault})")
            self._flex_fault = None
            return loss
        except Exception as error:
            rows, seq_len = batch.input_ids.shape
            half = min(rows, self.scorer.micro_batch_rows(seq_len)) // 2
            if is_out_of_memory(error) and self._may_shrink and half:
                log.warning(f"{self.device} ran out of memory, so a pass now takes {half} rows.")
                self.scorer.micro_batch = TokenCount(half * seq_len)
            elif is_out_of_memory(error):
                raise
            elif self.compiles and self.model.kernels.masked_attention == "flex":
                self._flex_fault = first_line(error)
                self.model.kernels = replace(self.model.kernels, masked_attention="portable")
            elif self.compiles:  # any other fault comes back uncompiled
                self._give_up_compiling(first_line(error))
            else:
                raise
            return None

    def _give_up_compiling(self, reason: str) -> None:
        log.warning(f"torch.compile does not work here, so training is a little slower ({reason})")
        self.compiles = False


def model_for(run: Run, spec: ModelSpec) -> Transformer:
    """With adapters, frozen parameters and recomputation, and no values yet."""
    model, trained = Transformer(spec), trainable(run, spec)
    model.kernels, model.embedding.padding_id = run.kernels, run.padding_id
    add_adapters(model, run.lora)
    recompute(model, run.recompute)
    for name, weight in model.named_parameters():
        weight.requires_grad_(name in trained)
    return model


def _prepare_gpu(device: torch.device, deterministic: bool) -> None:
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.cuda.set_device(device.index or 0)
    # Windows would spill into main memory and crawl, where an error leads to a smaller pass.
    torch.cuda.set_per_process_memory_fraction(0.98)


@contextmanager
def _determinism() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)
