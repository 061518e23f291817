"""Distillation: the divergence from a teacher at each target, through the student's fused head.

The head is given each target's place as its label. A chunk's loss finds the teacher's hidden states and the
true targets by those, so all that the head can do (bias, cap, frozen tables, fp16) holds here too.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lehr.kernels.divergence import Divergence, plain_divergence
from lehr.kernels.head_loss import (
    MIN_CHUNK_ROWS,
    chunk_loss,
    chunk_loss_in_place,
    chunk_loss_with_cap,
    chunk_loss_with_padding,
    chunk_rows,
)
from lehr.kernels.native.library import takes
from lehr.kernels.scaled_head_loss import chunk_loss_with_factor
from lehr.objectives.head import HeadKernels
from lehr.objectives.objective import Forward, Loss, Objective
from lehr.objectives.teacher import Teacher
from lehr.values import IGNORED

PARTS = ("divergence", "cross_entropy")  # of the loss; they are logged where it has both


def _all_positions(x: Tensor, padding: int) -> Tensor:
    return x


@dataclass
class _ChunkLoss:
    """Of one micro-batch."""

    teacher: Teacher
    hidden: Tensor  # the teacher's, by place
    labels: Tensor  # by place
    kernels: HeadKernels
    kind: Divergence
    share: float  # of the cross-entropy
    sums: Tensor  # of `PARTS`, so far

    def __call__(self, logits: Tensor, places: Tensor, supervised: Tensor) -> tuple[Tensor, Tensor]:
        first = self.kernels.first_id
        taught = self.teacher.logits(self.hidden[places[:, 0]], slice(first, first + logits.shape[1]))
        room = None if self.share else logits
        divergences, gradient = self.kernels.divergence_of(logits, taught, self.kind, room)
        divergences = divergences.where(supervised, 0.0)
        if not self.share:
            return divergences, gradient
        loss_of = (self.kernels.scoring if self.kernels.z_loss else self.kernels.training).loss_of
        if loss_of is chunk_loss_in_place and not takes(logits):  # it may give up, having spoilt the logits
            loss_of = chunk_loss
        losses, by_labels = loss_of(logits, self.labels[places].clamp(min=0), supervised)
        self.sums += torch.stack([divergences.sum(), losses.sum()])
        return divergences.lerp(losses, self.share), gradient.lerp_(by_labels, self.share)


class Distillation(Objective):
    """`own_positions` cuts a row's positions to those that this rank's head sees.

    A rank without the head has no teacher.
    """

    def __init__(
        self,
        teacher: Teacher | None,
        kind: Divergence,
        share: float = 0.0,
        own_positions: Callable[[Tensor, int], Tensor] = _all_positions,
    ) -> None:
        self.teacher = teacher
        self.metric_names = PARTS if share else ()
        self._kind = kind
        self._share = share
        self._own_positions = own_positions

    def loss(self, forward: Forward) -> Loss:
        assert self.teacher
        hidden = self.teacher.read(forward.ids, forward.starts, forward.labels)
        hidden = self._own_positions(hidden, 0).flatten(0, 1)
        if forward.head.table is None:
            return self._plain(forward, self.teacher.logits(hidden, slice(None)))
        return self._fused(forward, self.teacher, hidden)

    def _fused(self, forward: Forward, teacher: Teacher, hidden: Tensor) -> Loss:
        head = forward.head
        assert head.table is not None
        labels = forward.labels
        sums = torch.zeros(len(PARTS), device=labels.device)
        loss_of = _ChunkLoss(teacher, hidden, labels.flatten(), head.kernels, self._kind, self._share, sums)
        training = head.kernels.training
        # Only a table's gradient makes a CPU's small chunks costly.
        width = head.table.shape[1] if head.table.requires_grad else 2 * MIN_CHUNK_ROWS
        by_table = training.is_aligned and head.table.requires_grad
        rows = training.rows_per_chunk or chunk_rows(len(head.table), labels.device.type, width, by_table)
        # A chunk has both models' logits. A compiler gets only the arithmetic on them, and not this class.
        training = replace(
            training,
            loss_of=loss_of,
            rows_per_chunk=-(-rows // 2),
            with_cap=chunk_loss_with_cap,
            with_padding=chunk_loss_with_padding,
        )
        kernels = replace(head.kernels, training=training, with_factor=chunk_loss_with_factor)
        places = (
            torch.arange(labels.numel(), device=labels.device).view_as(labels).where(forward.mask, IGNORED)
        )
        total, losses = replace(head, kernels=kernels).loss(forward.hidden, places)
        return Loss(total, dict(zip(self.metric_names or (), sums, strict=False)), losses)

    def _plain(self, forward: Forward, taught: Tensor) -> Loss:
        """For a student whose hidden states are its logits."""
        divergences = plain_divergence(forward.logits().flatten(0, 1), taught, self._kind)
        divergences = divergences.view_as(forward.labels).where(forward.mask, 0.0)
        if not self._share:
            return Loss(divergences.sum(), token_losses=divergences.detach())
        imitation = forward.token_losses()
        losses = divergences.lerp(imitation, self._share)
        parts = dict(zip(PARTS, (divergences.sum(), imitation.sum()), strict=True))
        return Loss(losses.sum(), parts, losses.detach())
