"""The order in which a rank runs its micro-batches. A schedule computes nothing itself."""

from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lehr.config.run import Recompute
from lehr.engine.stage import Finish, Rows, Stage
from lehr.engine.totals import Totals
from lehr.spec.model import ModelSpec

LANES = 2
MAX_LANE_PARAMETERS = 30_000_000  # each lane holds gradients of its own


class Schedule(Protocol):
    def train(self, rows: Rows, micro_batch_rows: int, finish: Finish[Totals]) -> list[Totals]:
        """Accumulates the gradients. Returns what the last stage made, if it is on this rank."""

    def score(self, rows: Rows, finish: Finish[Tensor]) -> Tensor | None:
        """One forward pass. Returns what the last stage made, if it is on this rank."""


class InTurn:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage

    def train(self, rows: Rows, micro_batch_rows: int, finish: Finish[Totals]) -> list[Totals]:
        micro_batches = rows.split(micro_batch_rows)
        results = []
        for micro_batch in micro_batches:
            self.prepare(is_last=micro_batch is micro_batches[-1])
            totals = self.stage(None, micro_batch, finish)
            totals.loss.backward()
            results.append(totals.detached())
        return results

    def score(self, rows: Rows, finish: Finish[Tensor]) -> Tensor | None:
        return self.stage(None, rows, finish)

    def prepare(self, is_last: bool) -> None:
        """Before each micro-batch. One device has nothing to prepare."""


def lane_count(spec: ModelSpec, device_type: str, recompute: Recompute | None, has_user_code: bool) -> int:
    """For one uncompiled process. Only OpenMP lets each thread have its own number of cores.

    A run that recomputes has no memory to spare, and a user's code may not be safe in threads.
    """
    if device_type != "cpu" or recompute in ("selective", "full") or has_user_code:
        return 1
    can_split = torch.get_num_threads() % LANES == 0 and torch.backends.openmp.is_available()
    return LANES if can_split and spec.parameter_count <= MAX_LANE_PARAMETERS else 1


class _LaneResult(NamedTuple):
    totals: list[Totals]
    gradients: list[Tensor]


class Lanes(InTurn):
    """On a CPU, two micro-batches at once, each on half of the cores.

    A small model's operations are so short that cores which share one spend much of it waiting for each
    other. Rows are dealt out and gradients added in a fixed order, so the result does not depend on timing.
    """

    def __init__(self, stage: Stage, rows_together: int) -> None:
        super().__init__(stage)
        self._together = rows_together
        self._parameters = [weight for weight in stage.parameters() if weight.requires_grad]
        self._lanes = [ThreadPoolExecutor(1, "lehr-lane") for _ in range(LANES)]
        threads = torch.get_num_threads()
        for lane in self._lanes:
            lane.submit(torch.get_num_threads).result()  # a thread's first call would undo its setting
            lane.submit(torch.set_num_threads, threads // LANES).result()
        torch.set_num_threads(threads)

    def train(self, rows: Rows, micro_batch_rows: int, finish: Finish[Totals]) -> list[Totals]:
        if self.stage.compiles or len(rows.ids) <= micro_batch_rows:
            return super().train(rows, micro_batch_rows, finish)
        halves = rows.split(-(-len(rows.ids) // (LANES * self._together)) * self._together)
        work = [
            lane.submit(copy_context().run, self._run, half.split(micro_batch_rows), finish)
            for lane, half in zip(self._lanes, halves, strict=True)
        ]
        wait(work)  # also after an error, no lane may be left running
        first, second = (future.result() for future in work)
        torch._foreach_add_(first.gradients, second.gradients)
        for weight, gradient in zip(self._parameters, first.gradients, strict=True):
            weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)
        return first.totals + second.totals

    def _run(self, micro_batches: list[Rows], finish: Finish[Totals]) -> _LaneResult:
        result = _LaneResult([], [])
        for micro_batch in micro_batches:
            totals = self.stage(None, micro_batch, finish)
            if result.gradients:
                torch._foreach_add_(result.gradients, torch.autograd.grad(totals.loss, self._parameters))
            else:
                result.gradients.extend(torch.autograd.grad(totals.loss, self._parameters))
            result.totals.append(totals.detached())
        return result
