"""What micro-batches add to a step's figures, and those figures on their way to the host."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lehr.optim import Verdict


class Totals(NamedTuple):
    """`loss` and `metrics` are divided by the whole step's count already, so they only need adding up."""

    loss: Tensor
    metrics: dict[str, Tensor]
    by_source: Tensor | None  # [sources, 2]: summed loss and targets, in a step that has several

    @classmethod
    def sum(cls, parts: Sequence["Totals"]) -> "Totals":
        def added(tensors: Iterable[Tensor]) -> Tensor:
            return torch.stack(list(tensors)).sum(0)

        names = dict.fromkeys(name for part in parts for name in part.metrics)
        metrics = {
            name: added(part.metrics[name] for part in parts if name in part.metrics) for name in names
        }
        by_source = [part.by_source for part in parts if part.by_source is not None]
        return cls(added(part.loss for part in parts), metrics, added(by_source) if by_source else None)

    def detached(self) -> "Totals":
        return self._replace(loss=self.loss.detach())

    def reduced(self, reduce: Callable[[Tensor], Tensor], names: Sequence[str]) -> "Totals":
        """In one message, with exactly these metrics."""
        zero = torch.zeros_like(self.loss)
        scalars = torch.stack([self.loss, *(self.metrics.get(name, zero) for name in names)])
        flat = reduce(scalars if self.by_source is None else torch.cat([scalars, self.by_source.flatten()]))
        by_source = None if self.by_source is None else flat[len(scalars) :].view(-1, 2)
        return Totals(flat[0], dict(zip(names, flat[1 : len(scalars)], strict=True)), by_source)


class StepResult(NamedTuple):
    seconds: float
    loss: float
    grad_norm: float
    accepted: bool
    spike: bool
    rejected_in_a_row: int
    metrics: dict[str, float]  # the objective's own
    by_source: list[float]  # mean losses, where the step has several sources; NaN for one without targets


def now(device: torch.device) -> Any:
    """On a GPU, the moment at which it will have done all that is queued."""
    if device.type == "cuda":
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
    return time.perf_counter()


class QueuedStep:
    """Reading its figures waits for this step, and for no later one."""

    def __init__(self, totals: Totals, verdict: Verdict, began: Any) -> None:
        scalars = [totals.loss, *verdict, *totals.metrics.values()]
        figures = torch.stack([scalar.float() for scalar in scalars])
        if totals.by_source is not None:
            figures = torch.cat([figures, totals.by_source[:, 0] / totals.by_source[:, 1]])
        self._figures = figures.to("cpu", non_blocking=figures.is_cuda)
        self._metric_names = list(totals.metrics)
        self._began = began
        self.ended = now(figures.device)

    def read(self) -> StepResult:
        if isinstance(self.ended, float):
            seconds = self.ended - self._began
        else:
            self.ended.synchronize()
            seconds = self._began.elapsed_time(self.ended) / 1000
        loss, grad_norm, accepted, spike, rejected, *rest = self._figures.tolist()
        metrics = dict(zip(self._metric_names, rest, strict=False))
        by_source = rest[len(metrics) :]
        return StepResult(
            seconds, loss, grad_norm, bool(accepted), bool(spike), int(rejected), metrics, by_source
        )
