"""The fused head in fp16, where the gradient of a large vocabulary's logits would underflow.

It is multiplied by a factor before it is narrowed, and the backward pass divides that out again.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lehr.kernels.head_loss import ChunkLoss, HeadKernel, HeadLoss, head_loss
from lehr.values import IGNORED


class _GradientTimes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor) -> Tensor:
        ctx.save_for_backward(factor)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.saved_tensors[0], None


def with_gradient_times(x: Tensor, factor: Tensor) -> Tensor:
    return _GradientTimes.apply(x, factor)


def chunk_loss_with_factor(
    loss_of: ChunkLoss, factor: Tensor, logits: Tensor, targets: Tensor, supervised: Tensor
) -> tuple[Tensor, Tensor]:
    losses, gradient = loss_of(logits.float(), targets, supervised)
    return losses, gradient.mul_(factor).to(logits.dtype)


def scaled_head_loss(
    hidden: Tensor,
    table: Tensor,
    labels: Tensor,
    kernel: HeadKernel,
    factor: Tensor,
    with_factor: Callable[..., tuple[Tensor, Tensor]] = chunk_loss_with_factor,
    weights: Tensor | None = None,
    **options: Any,
) -> HeadLoss:
    """As `head_loss`. `with_factor` may be the default, compiled."""
    kernel = replace(kernel, loss_of=partial(with_factor, kernel.loss_of, factor), always_sums_in_fp32=True)
    largest: Tensor | float = 1.0
    if weights is not None and weights.numel():  # they are narrowed too, and may be of any size
        weights = weights.detach().float().where(labels != IGNORED, 0.0)
        largest = weights.abs().max().clamp(min=torch.finfo().tiny)
        weights = weights / largest
    total, losses = head_loss(hidden.float(), table, labels, kernel, weights=weights, **options)
    return HeadLoss(with_gradient_times(total, 1 / factor) * largest, losses)
