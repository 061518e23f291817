"""A batch's summed loss on one device, a micro-batch at a time, in the run's precision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import record_function

from lehr.config.optimizer import ZLoss
from lehr.data.batch import Batch
from lehr.engine.tally import tallied
from lehr.hardware import keep_freed_memory
from lehr.kernels.head_loss import ChunkLoss, chunk_loss, chunk_loss_in_place, chunk_loss_with_z, head_loss
from lehr.model import Transformer
from lehr.values import IGNORED, TokenCount, micro_batch_rows

SPARSE_SHARE = 0.75  # with fewer targets than this, the head sees only their positions


class Rows(NamedTuple):
    """A batch on the device, with all its positions."""

    ids: Tensor
    labels: Tensor
    starts: Tensor | None
    keys: Tensor | None
    sources: Tensor | None = None

    def part(self, rows: slice) -> "Rows":
        return Rows(*(None if tensor is None else tensor[rows] for tensor in self))  # type: ignore[arg-type]


class Scorer:
    def __init__(
        self,
        model: Transformer,
        precision: str,
        micro_batch: int | TokenCount,
        device: torch.device | None = None,
        z_loss: ZLoss | None = None,
    ) -> None:
        self.model, self.micro_batch = model, micro_batch
        self.device = device or model.head_weight.device
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self.chunk_loss: ChunkLoss = chunk_loss_in_place if self.device.type == "cpu" else chunk_loss
        self._z_loss: ChunkLoss | None = partial(chunk_loss_with_z, z_loss) if z_loss else None
        self.is_compiled = False
        if self.device.type == "cpu":
            keep_freed_memory()

    def compile(self) -> None:
        """Block by block: equal blocks share one graph, so the wait does not grow with depth."""
        import torch._dynamo

        torch._dynamo.config.recompile_limit = 256  # each shape of micro-batch is one; past it torch gives up
        for block in self.model.blocks:
            block.compile(dynamic=False, fullgraph=True)
        if self.device.type != "cpu":
            self.chunk_loss = torch.compile(self.chunk_loss, dynamic=False, fullgraph=True)
            self._z_loss = self._z_loss and torch.compile(self._z_loss, dynamic=False, fullgraph=True)
        self.is_compiled = True

    @property
    def loss_of(self) -> ChunkLoss:
        """Only training has a z-loss."""
        return self._z_loss if self._z_loss and torch.is_grad_enabled() else self.chunk_loss

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        """For work that is too short to earn graphs of its own. FlexAttention is fast only when compiled."""
        kernels = self.model.kernels
        self.model.kernels = replace(kernels, masked_attention="portable")
        try:
            with torch.compiler.set_stance("force_eager") if self.is_compiled else nullcontext():
                yield
        finally:
            self.model.kernels = kernels

    def micro_batch_rows(self, seq_len: int) -> int:
        return micro_batch_rows(self.micro_batch, seq_len)

    def losses(self, batch: Batch, tally: list[Tensor] | None = None) -> Iterator[Tensor]:
        """Of each pass. `tally` gets them by source, where the batch has several."""
        rows, seq_len = batch.input_ids.shape
        placed, model, size = self._rows(batch), self.model, self.micro_batch_rows(seq_len)
        for part in (slice(first, first + size) for first in range(0, rows, size)):
            own, each = placed.part(part), list[Tensor]()
            with record_function("lehr.forward"), self._precision():
                hidden = model(own.ids, own.starts, keys=own.keys)
            targets, counted = own.labels, np.flatnonzero(batch.labels[part] != IGNORED)
            if own.starts is not None and len(counted) and self._is_sparse(len(counted), targets.numel()):
                hidden, targets = (x.flatten(0, 1)[self._placed(counted)] for x in (hidden, targets))
            with record_function("lehr.head"):
                weights = model.head_weight, targets, self.dtype, self.loss_of, model.head_bias
                loss = head_loss(hidden, *weights, each=each)
            if tally is not None and own.sources is not None:
                tally.append(tallied(each[0], own.labels, own.sources))
            yield loss

    def tallied_losses(self, batch: Batch, tally: list[Tensor]) -> Iterator[Tensor]:
        return self.losses(batch) if batch.sources is None else self.losses(batch, tally)

    def row_losses(self, batch: Batch) -> Tensor:
        """Each row's summed loss, in one pass. It is for rows with few targets."""
        ids, labels = self._placed(batch.input_ids), self._placed(batch.labels)
        counted, losses = labels != IGNORED, torch.zeros(labels.shape, device=self.device)
        with torch.no_grad(), self.uncompiled(), self._precision():
            logits = self.model.logits(self.model(ids)[counted])
            losses[counted] = F.cross_entropy(logits.float(), labels[counted], reduction="none")
        return losses.sum(1)

    def evaluate(self, batch: Batch) -> Tensor:
        with torch.no_grad(), self.uncompiled():
            return torch.stack(list(self.losses(batch))).sum()

    def _is_sparse(self, targets: int, positions: int) -> bool:
        """Never on a GPU, whose compiled loss needs one shape."""
        return self.device.type == "cpu" and targets < SPARSE_SHARE * positions

    def _rows(self, batch: Batch) -> Rows:
        return Rows(*(None if array is None else self._placed(array) for array in vars(batch).values()))  # type: ignore[arg-type]

    def _precision(self) -> AbstractContextManager:
        if self.dtype == torch.float32:
            return nullcontext()
        # A pass uses each weight once, and threads would share the cache.
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def _placed(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)
