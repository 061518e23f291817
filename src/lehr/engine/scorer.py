"""Next-token losses for evaluation. Every rank gives the whole batch, and gets the result."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lehr.data.batch import Batch
from lehr.engine.placement import OneDevice, Placement
from lehr.engine.stage import Finish, Rows
from lehr.model.network import DTYPES, Network
from lehr.model.seeding import seeded
from lehr.objectives.head import Head, HeadKernels
from lehr.spec.model import ModelSpec
from lehr.values import IGNORED, TokenCount, micro_batch_rows


class Scorer:
    def __init__(self, placement: Placement, micro_batch: int | TokenCount) -> None:
        self._placement = placement
        self._micro_batch = micro_batch
        self.model = placement.stages[0].model

    @classmethod
    def of(cls, model: Network, precision: str, micro_batch: int | TokenCount) -> "Scorer":
        """For a whole model on one device."""
        kind = model.device.type
        head_kernels = HeadKernels.of(kind, DTYPES[precision], is_aligned=kind == "cuda")
        return cls(OneDevice(model, head_kernels), micro_batch)

    def micro_batch_rows(self, seq_len: int) -> int:
        """Of all ranks together."""
        return micro_batch_rows(self._micro_batch, seq_len) * self._placement.data_rank.count

    def evaluate(self, batch: Batch) -> Tensor:
        """The summed loss."""
        return self.row_losses(batch).sum()

    def row_losses(self, batch: Batch) -> Tensor:
        return self.row_values(batch, _row_losses)

    def row_values(self, batch: Batch, finish: Finish[Tensor], shape: tuple[int, ...] = ()) -> Tensor:
        """`finish` gives each row values of this shape, which are sums over its positions."""
        placement = self._placement
        total, seq_len = batch.input_ids.shape
        batch = with_padding_apart(batch, self.model.spec)
        own = placement.data_rank.rows(total)
        rows = Rows.of(batch.rows(own).padded(placement.data_rank.padded_size(total)), placement.device)
        rows = rows.for_head(placement.own_targets)
        with torch.no_grad(), self.uncompiled():
            micro_batches = rows.split(micro_batch_rows(self._micro_batch, seq_len))
            results = [placement.schedule.score(micro_batch, finish) for micro_batch in micro_batches]
        values = torch.zeros(total, *shape, device=placement.device)
        if found := [result for result in results if result is not None]:
            values[own] = torch.cat(found)[: len(own)]
        return placement.sum_over_ranks(values)

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        """For evaluating and generating, which must give the same whenever they are done."""
        with ExitStack() as stack:
            for stage in self._placement.stages:
                stack.enter_context(stage.uncompiled())
            if self.model.spec.custom_layers:
                stack.enter_context(seeded("evaluation", self._placement.device))
            yield


def with_padding_apart(batch: Batch, spec: ModelSpec) -> Batch:
    """For LongRoPE, what follows a row's last target becomes a document, and adds nothing to its length."""
    places = np.arange(batch.labels.shape[1])
    if batch.starts is not None or all(switch >= len(places) for switch in spec.rope_switches):
        return batch
    ends = np.where(batch.labels != IGNORED, places + 1, 0).max(1, keepdims=True)
    return replace(batch, starts=(places == 0) | (places == ends))


def _row_losses(hidden: Tensor, head: Head, rows: Rows) -> Tensor:
    return head.token_losses(hidden, rows.labels).sum(1)
