"""What micro-batches add to a step's figures, and those figures on their way to the host."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lehr.optim import Verdict


class Totals(NamedTuple):
    """`loss` and `metrics` are divided by the whole step's count already, so they only need adding up."""

    loss: Tensor
    metrics: dict[str, Tensor]
    by_source: Tensor  # [sources, 2]: summed loss and targets; it is empty in a step with one source
    loads: Mapping[int, Tensor] = {}  # by layer, the tokens of each expert; only a whole step has them

    @classmethod
    def nothing(cls, sources: Tensor | None, device: torch.device) -> "Totals":
        count = 0 if sources is None else sources.shape[1]
        return cls(torch.zeros((), device=device), {}, torch.zeros(count, 2, device=device))

    def plus(self, other: "Totals") -> "Totals":
        metrics = dict(self.metrics)
        for name, value in other.metrics.items():
            metrics[name] = metrics[name] + value if name in metrics else value
        return Totals(self.loss + other.loss, metrics, self.by_source + other.by_source)

    def detached(self) -> "Totals":
        return self._replace(loss=self.loss.detach())

    def reduced(self, reduce: Callable[[Tensor], Tensor], names: Sequence[str]) -> "Totals":
        """In one message, with exactly these metrics."""
        zero = torch.zeros_like(self.loss)
        scalars = torch.stack([self.loss, *(self.metrics.get(name, zero) for name in names)])
        flat = reduce(torch.cat([scalars, self.by_source.flatten()]))
        loss, metrics, by_source = flat.split([1, len(names), self.by_source.numel()])
        return Totals(loss[0], dict(zip(names, metrics, strict=True)), by_source.view_as(self.by_source))


class ScaleVerdict(NamedTuple):
    scale: Tensor  # on the step's loss, in fp16
    overflowed: Tensor  # and a lower scale is left to try


class StepResult(NamedTuple):
    seconds: float
    loss: float
    grad_norm: float
    accepted: bool
    spike: bool
    rejected_in_a_row: int
    metrics: dict[str, float]  # the objective's own
    by_source: list[float]  # mean losses, where the step has several sources; NaN for one without targets
    loads: dict[int, list[int]]  # by layer, the tokens that each expert got
    loss_scale: float | None = None
    overflowed: bool = False


def now(device: torch.device) -> Any:
    """On a GPU, the moment at which it will have done all that is queued."""
    if device.type == "cuda":
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
    return time.perf_counter()


class QueuedStep:
    """Reading its figures waits for this step, and for no later one."""

    def __init__(
        self, totals: Totals, verdict: Verdict, began: Any, scaling: ScaleVerdict | None = None
    ) -> None:
        scalars = [totals.loss, *verdict, *(scaling or ()), *totals.metrics.values()]
        self._is_scaled = scaling is not None
        figures = torch.cat([torch.stack([scalar.float() for scalar in scalars]), totals.by_source.flatten()])
        self._figures = figures.to("cpu", non_blocking=figures.is_cuda)
        self._experts = {layer: len(loads) for layer, loads in totals.loads.items()}
        loads = torch.cat(list(totals.loads.values())) if totals.loads else torch.zeros(0, device="cpu")
        self._loads = loads.to("cpu", non_blocking=loads.is_cuda)  # fp32 would round large counts
        self._metric_names = list(totals.metrics)
        self._began = began
        self.ended = now(figures.device)

    def timed_with(self, first: "QueuedStep") -> "QueuedStep":
        """Of a step with several updates, the last tells the figures, and the time of all."""
        self._began = first._began
        return self

    def read(self) -> StepResult:
        if isinstance(self.ended, float):
            seconds = self.ended - self._began
        else:
            self.ended.synchronize()
            seconds = self._began.elapsed_time(self.ended) / 1000
        loss, grad_norm, accepted, spike, rejected, *rest = self._figures.tolist()
        scale = rest.pop(0) if self._is_scaled else None
        overflowed = self._is_scaled and bool(rest.pop(0))
        metrics = dict(zip(self._metric_names, rest, strict=False))
        sums = rest[len(metrics) :: 2]
        targets = rest[len(metrics) + 1 :: 2]
        by_source = [total / count if count else math.nan for total, count in zip(sums, targets, strict=True)]
        if not any(targets):  # the objective does not give its tokens' losses
            by_source = []
        counts = iter(self._loads.tolist())
        loads = {layer: list(islice(counts, experts)) for layer, experts in self._experts.items()}
        return StepResult(
            seconds,
            loss,
            grad_norm,
            bool(accepted),
            bool(spike),
            int(rejected),
            metrics,
            by_source,
            loads,
            scale,
            overflowed,
        )
