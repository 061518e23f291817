"""The KL divergence between a student's and a teacher's logits, as a chunk's loss for the fused head.

Both distributions are over the ids that both tables have. Rows of the student's beyond those are pushed down
by one more term, the negative logarithm of the share that they leave, which has a gradient and no value.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lehr.kernels.native import functions as native
from lehr.kernels.native.library import takes


class Divergence(NamedTuple):
    reverse: bool = False  # KL(student, teacher), in place of KL(teacher, student)
    temperature: float = 1.0


# (the student's logits, the teacher's, which divergence, room for the result)
# → each row's loss, and the gradient of their sum by the student's logits.
ChunkDivergence = Callable[[Tensor, Tensor, Divergence, Tensor | None], tuple[Tensor, Tensor]]


def plain_divergence(student: Tensor, teacher: Tensor, kind: Divergence) -> Tensor:
    """Of each position, from all logits."""
    shared = min(student.shape[-1], teacher.shape[-1])
    scaled = student.float() / kind.temperature
    log_student = scaled[..., :shared].log_softmax(-1)
    log_teacher = (teacher[..., :shared].float() / kind.temperature).log_softmax(-1)
    first, second = (log_student, log_teacher) if kind.reverse else (log_teacher, log_student)
    losses = (first.exp() * (first - second).where(~first.isneginf(), 0.0)).sum(-1)
    if shared == student.shape[-1]:
        return losses
    spare = scaled.logsumexp(-1) - scaled[..., :shared].logsumexp(-1)
    return losses + (spare - spare.detach())


def _alone(figures: Tensor) -> Tensor:
    return figures


def chunk_divergence(
    student: Tensor,
    teacher: Tensor,
    kind: Divergence,
    out: Tensor | None = None,
    gather: Callable[[Tensor], Tensor] = _alone,
) -> tuple[Tensor, Tensor]:
    """`teacher` has the first of the student's columns. `out` may be the student's logits themselves.

    Where ranks each have a part of the vocabulary, `gather` makes [rows, ranks, ...] of [rows, 1, ...].
    """
    if gather is _alone and takes(student, teacher):
        gradient = torch.empty_like(student) if out is None else out
        return native.divergence(student, teacher, kind.reverse, kind.temperature, gradient), gradient
    shared = teacher.shape[1]
    scaled = student.float() / kind.temperature
    log_teacher = teacher.float() / kind.temperature
    own = [x.logsumexp(1) for x in (scaled[:, :shared], scaled[:, shared:], log_teacher)]
    total, spare, teacher_total = gather(torch.stack(own, 1)[:, None]).logsumexp(1).split(1, 1)
    log_student = scaled[:, :shared] - total
    log_teacher.sub_(teacher_total)
    gradient = scaled.sub_(total.logaddexp(spare)).exp_()

    first, second = (log_student, log_teacher) if kind.reverse else (log_teacher, log_student)
    gaps = second.neg_().add_(first)
    weights = first.exp_()
    terms = gaps.mul_(weights).masked_fill_(weights == 0, 0.0)
    losses = gather(terms.sum(1, keepdim=True)).sum(1, keepdim=True)
    gradient[:, :shared] -= weights
    if kind.reverse:
        gradient[:, :shared] += terms.sub_(weights.mul_(losses))
    return losses, gradient.div_(kind.temperature).to(student.dtype)
