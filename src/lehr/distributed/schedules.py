"""The order of micro-batches where FSDP or a pipeline has a say in it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import pipelining
from torch.distributed.fsdp import FSDPModule

from lehr.config.mesh import Mesh, MicroBatches
from lehr.engine.schedules import InTurn
from lehr.engine.stage import Finish, Rows, Stage
from lehr.engine.totals import Totals
from lehr.errors import Failure
from lehr.objectives.head import Head

TORCH_SCHEDULES = {
    "1f1b": pipelining.Schedule1F1B,
    "afab": pipelining.ScheduleGPipe,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
}


class InTurnWithFsdp(InTurn):
    def __init__(self, stage: Stage, has_shards: bool) -> None:
        super().__init__(stage)
        self._has_shards = has_shards

    def train(self, rows: Rows, micro_batch_rows: int, finish: Finish[Totals]) -> list[Totals]:
        try:
            return super().train(rows, micro_batch_rows, finish)
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" not in str(error):
                raise
            problem = "A plugin reads a block's weight outside that block, where each rank has only a shard."
            raise Failure(f"{problem} Put all devices on `parallel.replicate`.") from error

    def prepare(self, is_last: bool) -> None:
        """Replicas meet once a step. Shards cannot wait, or each would hold whole gradients."""
        stage: Any = self.stage
        reduces = is_last or self._has_shards
        stage.set_requires_gradient_sync(reduces)
        stage.set_requires_all_reduce(is_last)
        stage.set_reshard_after_backward(reduces)
        stage.set_reshard_after_backward(is_last, recurse=False)  # the next one begins with the tables
        stage.set_is_last_backward(reduces)

    def score(self, rows: Rows, finish: Finish[Tensor]) -> Tensor | None:
        result = super().score(rows, finish)
        _reshard(self.stage)
        return result


class _Feed:
    """A step's micro-batches, which every stage takes in this order. torch hands it to each of them."""

    def __init__(self, stages: list[Stage], micro_batches: list[Rows], finish: Finish[Totals]) -> None:
        self.waiting = {stage.index: iter(micro_batches) for stage in stages}
        self.results: list[Totals] = []
        self._finish = finish

    def finish(self, hidden: Tensor, head: Head, rows: Rows) -> Tensor:
        """torch's stages give tensors only, so the other figures stay here."""
        totals = self._finish(hidden, head, rows)
        self.results.append(totals.detached())
        return totals.loss


def _take_from_feed(stage: Stage, inputs: tuple, keywords: dict[str, Any]) -> tuple[tuple, dict] | None:
    if "feed" not in keywords:
        return None
    feed = keywords["feed"]
    return (*inputs, next(feed.waiting[stage.index]), feed.finish), {}


class Pipeline:
    def __init__(
        self,
        stages: list[Stage],
        mesh: Mesh,
        group: dist.ProcessGroup,
        device: torch.device,
        rows_together: int,
    ) -> None:
        self._stages = stages
        self._together = rows_together
        self._mesh = mesh
        self._group = group
        self._device = device
        self._shape: tuple[MicroBatches, int] | None = None  # the one that the buffers of `_schedule` fit
        self._schedule: Any = None
        for stage in stages:
            stage.register_forward_pre_hook(_take_from_feed, with_kwargs=True, prepend=True)
        self._greet_neighbours()

    def _greet_neighbours(self) -> None:
        """Once round the ring. NCCL connects each pair at its first message, and holds both up meanwhile."""
        index = self._group.rank()
        size = self._group.size()
        greeting = torch.zeros(1, device=self._device)
        if index:
            dist.recv(greeting, group=self._group, group_src=index - 1)
        dist.send(greeting, group=self._group, group_dst=(index + 1) % size)
        if not index:
            dist.recv(greeting, group=self._group, group_src=size - 1)

    def train(self, rows: Rows, micro_batch_rows: int, finish: Finish[Totals]) -> list[Totals]:
        count, seq_len = rows.ids.shape
        # A phase on single rows may ask for fewer than another phase keeps together.
        cut = self._mesh.micro_batches(count // self._together, max(1, micro_batch_rows // self._together))
        cut = cut._replace(rows=cut.rows * self._together)
        if self._shape != (cut, seq_len):
            self._shape = (cut, seq_len)
            self._schedule = self._build_schedule(cut, seq_len)
        feed = _Feed(self._stages, rows.padded(cut.number * cut.rows).split(cut.rows), finish)
        unused = torch.zeros(cut.number, device=self._device)  # torch wants an input and a target to cut
        inputs = [unused] if self._stages[0].model.is_first else []
        self._schedule.step(*inputs, feed=feed, target=unused, return_outputs=False)
        return feed.results

    def score(self, rows: Rows, finish: Finish[Tensor]) -> Tensor | None:
        """By plain sends, since torch's schedules need one shape for all micro-batches."""
        ranks = self._mesh.pipeline
        result = None
        for stage in self._stages:
            hidden = self._hidden(len(rows.ids), rows.ids.shape[1], self._device)
            if not stage.model.is_first:
                dist.recv(hidden, group=self._group, group_src=(stage.index - 1) % ranks)
            output = stage(hidden, rows, finish)
            if stage.model.is_last:
                result = output
            else:
                dist.send(output, group=self._group, group_dst=(stage.index + 1) % ranks)
            _reshard(stage)
        return result

    def _build_schedule(self, cut: MicroBatches, seq_len: int) -> Any:
        """With the shapes stated, torch needs no trial to find them."""
        hidden = self._hidden(cut.rows, seq_len, device="meta").requires_grad_()
        unused = torch.empty(1, device="meta")
        loss = torch.empty((), device="meta", requires_grad=True)
        stages = [
            pipelining.PipelineStage(
                stage,
                stage.index,
                self._mesh.stages,
                self._device,
                unused if stage.model.is_first else hidden,
                loss if stage.model.is_last else hidden,
                group=self._group,
            )
            for stage in self._stages
        ]
        given = stages if self._mesh.schedule == "interleaved" else stages[0]
        return TORCH_SCHEDULES[self._mesh.schedule](
            given, cut.number, lambda loss, _: loss, scale_grads=False
        )

    def _hidden(self, rows: int, seq_len: int, device: torch.device | str) -> Tensor:
        """What goes from stage to stage."""
        positions = -(-seq_len // self._mesh.count("context", "tensor"))
        return torch.empty(rows, positions, self._stages[0].model.spec.hidden_size, device=device)


def _reshard(stage: Stage) -> None:
    """After a forward pass that no backward pass follows."""
    for module in stage.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
