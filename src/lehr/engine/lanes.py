"""On a CPU, two micro-batches at once, each on half of the cores.

A small model's operations are so short that cores which share one spend much of it waiting for each other.
Rows are dealt out and gradients added in a fixed order, so the result does not depend on timing.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from itertools import chain

import torch
from torch import Tensor

from lehr.config import ModelSpec, Run
from lehr.data.batch import Batch
from lehr.engine.scorer import Scorer

LANES = 2
MAX_PARAMETERS = 30_000_000  # each lane holds gradients of its own


def lane_count(spec: ModelSpec, device_type: str) -> int:
    """For a model that runs uncompiled. Only OpenMP lets each thread have its own number of cores."""
    threads = torch.get_num_threads()
    can_split = device_type == "cpu" and threads % LANES == 0 and torch.backends.openmp.is_available()
    return LANES if can_split and spec.parameter_count <= MAX_PARAMETERS else 1


def lanes_of(run: Run, spec: ModelSpec, device_type: str) -> int:
    """Several processes share out the cores already, and a run that recomputes has no memory to spare."""
    return 1 if run.mesh.size > 1 or run.recompute in ("selective", "full") else lane_count(spec, device_type)


class Lanes:
    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._parameters = [weight for weight in scorer.model.parameters() if weight.requires_grad]
        self._lanes = [ThreadPoolExecutor(1, "lehr-lane") for _ in range(LANES)]
        threads = torch.get_num_threads()
        for lane in self._lanes:
            lane.submit(torch.get_num_threads).result()  # a thread's first call would undo its setting
            lane.submit(torch.set_num_threads, threads // LANES).result()
        torch.set_num_threads(threads)

    def accumulate(self, batch: Batch, tally: list[Tensor] | None = None) -> Tensor:
        """Sets the gradients of the batch's mean loss, and returns that."""
        size, supervised = -(-len(batch.input_ids) // LANES), batch.supervised
        parts = [batch.rows(slice(n * size, (n + 1) * size)) for n in range(LANES)]
        tallies: list[list[Tensor]] = [[] for _ in parts]
        work = [
            lane.submit(copy_context().run, self._run, part, supervised, own)
            for lane, part, own in zip(self._lanes, parts, tallies, strict=True)
        ]
        wait(work)  # also after an error, no lane may be left running
        mean, *gradients = _added(future.result() for future in work)
        for weight, gradient in zip(self._parameters, gradients, strict=True):
            weight.grad = gradient
        if tally is not None:
            tally += chain(*tallies)
        return mean

    def _run(self, part: Batch, supervised: int, tally: list[Tensor]) -> list[Tensor]:
        shares = (loss / supervised for loss in self._scorer.tallied_losses(part, tally))
        return _added([share.detach(), *torch.autograd.grad(share, self._parameters)] for share in shares)


def _added(terms: Iterator[list[Tensor]]) -> list[Tensor]:
    total = next(terms)
    for term in terms:
        torch._foreach_add_(total, term)
    return total
