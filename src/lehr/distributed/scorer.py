"""A batch's passes through this device's stages: forward and backward in training, or forward alone."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import pipelining
from torch.distributed.fsdp import FSDPModule

from lehr.config import Run
from lehr.config.mesh import AXES
from lehr.config.sharding import SHARDING, cut
from lehr.data.batch import Batch, DataRank
from lehr.distributed.axes import Groups
from lehr.distributed.splitting import Split, VocabularyLoss
from lehr.distributed.stage import Head, Stage, Work
from lehr.engine.scorer import Scorer
from lehr.engine.tally import tallied
from lehr.hardware import keep_freed_memory
from lehr.kernels.head_loss import chunk_rows, head_loss
from lehr.model import Transformer
from lehr.values import IGNORED, micro_batch_rows

SMALL_MODEL = 30_000_000
SCHEDULES = {
    "1f1b": pipelining.Schedule1F1B,
    "afab": pipelining.ScheduleGPipe,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
}


class MeshScorer(Scorer):
    """`evaluate` and `row_losses` take a whole batch, and give every device the result."""

    def __init__(
        self,
        run: Run,
        model: Transformer,
        stages: list[Stage],
        split: Split,
        groups: Groups,
        device: torch.device,
    ) -> None:
        assert run.precision and run.micro_batch
        super().__init__(model, run.precision, run.micro_batch, device, run.z_loss)
        self.mesh, self._stages, self._split = groups.mesh, stages, split
        self._everyone, self._line = groups(*AXES), groups("pipeline")
        data = "replicate", "shard"
        self.share = DataRank(self.mesh.index(groups.rank, *data), self.mesh.count(*data))
        tensor, vocabulary = split.tensor, model.spec.vocab_size
        widest = -(-vocabulary // tensor.size)  # all devices must cut the same chunks
        self._chunk_rows = chunk_rows(widest, device.type, model.spec.hidden_size)
        if tensor.size > 1:
            first = cut(vocabulary, tensor.index, tensor.size).start
            self.chunk_loss = VocabularyLoss(tensor, first)
            self._z_loss = VocabularyLoss(tensor, first, run.z_loss) if run.z_loss else None
        if device.type == "cpu" and not self.mesh.is_whole and model.spec.parameter_count > SMALL_MODEL:
            # Gathered weights would riddle the heap, until it is as large as the model.
            keep_freed_memory(2**20)
        self._pending: list[Tensor] = []  # or each waiting pass would hold a gradient of the whole head
        self._pipeline: tuple[tuple[int, ...], Any] = (), None  # its buffers fit one shape

    def micro_batch_rows(self, seq_len: int) -> int:
        """Of all devices together."""
        return super().micro_batch_rows(seq_len) * self.share.count

    def accumulate(self, own: Batch, supervised: int, tally: list[Tensor] | None = None) -> Tensor:
        """Adds up gradients of the step's mean loss, and returns that. `own` has this device's rows."""
        rows, seq_len = own.input_ids.shape
        count, size = self.mesh.passes(rows, micro_batch_rows(self.micro_batch, seq_len))
        placed = self._rows(own.padded(count * size) if self.mesh.pipeline > 1 else own)
        passes = [placed.part(slice(n * size, (n + 1) * size)) for n in range(count)]
        train = self._train_in_pipeline if self.mesh.pipeline > 1 else self._train_in_turn
        head, waiting, by_source = self._head(own), iter(passes), list[Tensor]()

        def share_of_mean(hidden: Tensor, labels: Tensor, *weights: Any) -> Tensor:
            each: list[Tensor] = []
            loss, sources = head(hidden, labels, *weights, each), next(waiting).sources
            if sources is not None:
                by_source.append(tallied(each[0], labels, sources))
                by_source[-1][:, 1] /= self.mesh.tensor  # whose devices all have these targets
            return loss / supervised

        mean = self._summed(train(Work(passes, share_of_mean, self._precision)), ())
        if tally is not None and own.sources is not None:
            tally.append(self._summed(by_source, (own.sources.shape[1], 2)))
        return mean

    def evaluate(self, batch: Batch) -> Tensor:
        return self._summed(self._forward(batch, self._head(batch)), ())

    def row_losses(self, batch: Batch) -> Tensor:
        def by_row(hidden: Tensor, labels: Tensor, *weights: Any) -> Tensor:
            return torch.stack(
                [self._sparse_loss(*row, *weights) for row in zip(hidden, labels, strict=True)]
            )

        own = self.share.rows(len(batch.labels))
        losses = torch.zeros(len(batch.labels), device=self.device)
        for found in self._forward(batch, by_row):
            losses[own] = found[: len(losses[own])]
        return self._summed([losses], losses.shape)

    def _train_in_turn(self, work: Work) -> list[Tensor]:
        (stage,), losses = self._stages, []
        for number in range(len(work.passes)):
            if isinstance(stage, FSDPModule):
                is_last = number == len(work.passes) - 1
                # Replicas meet once a step. Shards cannot wait, or each would hold whole gradients.
                settles = is_last or self.mesh.count(*SHARDING) > 1
                stage.set_requires_gradient_sync(settles)
                stage.set_requires_all_reduce(is_last)
                stage.set_reshard_after_backward(settles)
                stage.set_is_last_backward(settles)
            loss = stage(None, work)
            loss.backward()
            losses.append(loss.detach())
        return losses

    def _train_in_pipeline(self, work: Work) -> list[Tensor]:
        shape = len(work.passes), *work.passes[0].ids.shape
        if self._pipeline[0] != shape:
            self._pipeline = shape, self._schedule(*shape)
        # torch wants an input and a target that it can cut into passes. The stages take theirs from `work`.
        unused, losses = torch.zeros(shape[0], device=self.device), list[Tensor]()
        inputs = (unused,) if self._stages[0].is_first else ()
        self._pipeline[1].step(*inputs, work=work, target=unused, losses=losses, return_outputs=False)
        return [loss.detach() for loss in losses]

    def _schedule(self, count: int, rows: int, seq_len: int) -> Any:
        """With the shapes stated, torch needs no trial pass to find them."""
        hidden = self._hidden(rows, seq_len, "meta").requires_grad_()
        unused, loss = torch.empty(1, device="meta"), torch.empty((), device="meta", requires_grad=True)
        stages = [
            pipelining.PipelineStage(
                stage,
                stage.index,
                self.mesh.stages,
                self.device,
                unused if stage.is_first else hidden,
                loss if stage.is_last else hidden,
                group=self._line,
            )
            for stage in self._stages
        ]
        given = stages if self.mesh.schedule == "interleaved" else stages[0]
        return SCHEDULES[self.mesh.schedule](given, count, lambda loss, _: loss, scale_grads=False)

    def _forward(self, batch: Batch, head: Head) -> list[Tensor]:
        """The last stage's result, if it is here. torch's schedules need one shape for all passes."""
        own, size = self.share.rows(len(batch.input_ids)), self.share.padded_size(len(batch.input_ids))
        rows = self._rows(batch.rows(own).padded(size))
        work, devices, results = Work([rows], head, self._precision), self.mesh.pipeline, []
        with torch.no_grad(), self.uncompiled():
            for stage in self._stages:
                x = self._hidden(size, rows.ids.shape[1], self.device)
                if not stage.is_first:
                    dist.recv(x, group=self._line, group_src=(stage.index - 1) % devices)
                x = stage(x, work)
                if stage.is_last:
                    results.append(x)
                else:
                    dist.send(x, group=self._line, group_dst=(stage.index + 1) % devices)
                for module in stage.modules():
                    if isinstance(module, FSDPModule):
                        module.reshard()  # no backward pass will
        return results

    def _head(self, batch: Batch) -> Callable[..., Tensor]:
        return self._sparse_loss if self._is_sparse(batch.supervised, batch.labels.size) else self._loss

    def _loss(
        self, hidden: Tensor, labels: Tensor, weight: Tensor, bias: Tensor | None, each: Any = None
    ) -> Tensor:
        settings = self.dtype, self.loss_of, bias, self._chunk_rows, self._pending
        return head_loss(hidden, weight, labels, *settings, each)

    def _sparse_loss(self, hidden: Tensor, labels: Tensor, *rest: Any) -> Tensor:
        return self._loss(hidden[labels != IGNORED], labels[labels != IGNORED], *rest)

    def _summed(self, losses: Iterable[Tensor], shape: tuple[int, ...]) -> Tensor:
        total = sum(losses, torch.zeros(shape, device=self.device))
        dist.all_reduce(total, group=self._everyone)
        return total

    def _hidden(self, rows: int, seq_len: int, device: torch.device | str) -> Tensor:
        """What goes from stage to stage."""
        return torch.empty(
            rows, -(-seq_len // self._split.both.size), self.model.spec.hidden_size, device=device
        )
