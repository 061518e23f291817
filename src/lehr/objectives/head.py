"""A model's output head as an objective sees it. Only `logits` ever forms all of them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from lehr.config.optimizer import ZLoss
from lehr.errors import Failure
from lehr.kernels.divergence import ChunkDivergence, chunk_divergence
from lehr.kernels.frozen_products import Frozen, frozen_product
from lehr.kernels.head_loss import (
    HeadKernel,
    HeadLoss,
    chunk_loss,
    chunk_loss_in_place,
    chunk_loss_with_z,
    cross_entropy,
    head_loss,
    scaled_and_capped,
    z_terms,
)
from lehr.kernels.scaled_head_loss import chunk_loss_with_factor, scaled_head_loss
from lehr.model.network import Network
from lehr.values import IGNORED

SPARSE_SHARE = 0.75  # with fewer targets than this, the head sees only their positions


class RowParts(Protocol):
    """The ranks that each have some of a row's positions."""

    @property
    def size(self) -> int: ...

    def sum(self, x: Tensor) -> Tensor:
        """Over them, and so is its gradient."""


class WholeRows:
    size = 1

    def sum(self, x: Tensor) -> Tensor:
        return x


@dataclass(frozen=True)
class HeadKernels:
    """How a device computes the head's losses."""

    scoring: HeadKernel
    training: HeadKernel  # the same, but for the z-loss
    z_loss: ZLoss | None
    skips_ignored: bool  # never on a GPU, whose compiled loss needs one shape
    has_whole_table: bool = True  # else the ranks of the tensor axis each have a part of the vocabulary
    gradient_factor: Tensor | None = None  # in fp16: the head's part of the loss scale
    with_factor: Callable[..., tuple[Tensor, Tensor]] = chunk_loss_with_factor  # or that, compiled
    divergence_of: ChunkDivergence = chunk_divergence  # from a teacher's logits
    first_id: int = 0  # of this rank's part of the vocabulary
    row_parts: RowParts = field(default_factory=WholeRows)

    @classmethod
    def of(
        cls, device_type: str, dtype: torch.dtype, z_loss: ZLoss | None = None, is_aligned: bool = False
    ) -> "HeadKernels":
        on_cpu = device_type == "cpu"
        in_place = on_cpu and dtype != torch.float16  # which is too narrow for probabilities
        scoring = HeadKernel(dtype, chunk_loss_in_place if in_place else chunk_loss, is_aligned=is_aligned)
        training = replace(scoring, loss_of=partial(chunk_loss_with_z, z_loss)) if z_loss else scoring
        return cls(scoring, training, z_loss, skips_ignored=on_cpu)

    def compiled(self) -> "HeadKernels":
        compiled = torch.compile(dynamic=False, fullgraph=True)
        plain = self.training
        training = replace(plain, loss_of=compiled(plain.loss_of), with_cap=compiled(plain.with_cap))
        training = replace(training, with_padding=compiled(plain.with_padding))
        kernels = replace(self, training=training, with_factor=compiled(self.with_factor))
        return replace(kernels, divergence_of=compiled(self.divergence_of))


@dataclass(frozen=True)
class Head:
    table: Tensor | None  # None for a model whose hidden states are logits already
    bias: Tensor | None
    kernels: HeadKernels
    scale: float = 1.0  # on the table's logits, and then
    cap: float = 0.0  # their soft cap

    @classmethod
    def of(cls, model: Network, kernels: HeadKernels) -> "Head":
        return cls(model.head_weight, model.head_bias, kernels, model.spec.logit_scale, model.spec.logit_cap)

    def loss(self, hidden: Tensor, labels: Tensor, weights: Tensor | None = None) -> HeadLoss:
        """The sum of each target's cross-entropy, with the run's z-loss, times its constant weight."""
        if self.table is not None:
            return self._fused(hidden, self.table, labels, self.kernels.training, weights)
        losses = cross_entropy(hidden, labels)
        if self.kernels.z_loss:
            logits = hidden.float()
            extra, _ = z_terms(self.kernels.z_loss, logits.logsumexp(-1), logits.detach().amax(-1))
            losses = losses + extra * (labels != IGNORED)
        weighted = losses if weights is None else losses * weights.detach().where(labels != IGNORED, 0.0)
        return HeadLoss(weighted.sum(), losses.detach())

    def token_losses(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Each target's cross-entropy, with a gradient. A head that is trained is gone over twice."""
        if self.table is None:
            return cross_entropy(hidden, labels)
        is_trained = any(x is not None and x.requires_grad for x in (self.table, self.bias))
        if torch.is_grad_enabled() and hidden.requires_grad and not is_trained:
            return self._frozen_token_losses(hidden, self.table, labels)
        return _TokenLosses.apply(hidden, self.table, self.bias, labels, self)

    def logits(self, hidden: Tensor) -> Tensor:
        if not self.kernels.has_whole_table:
            raise Failure("This objective needs all logits on one device. Leave out `parallel.tensor`.")
        if self.table is None:
            return hidden.float()
        dtype = self.kernels.scoring.dtype
        if self.table.itemsize == 2 and not self.table.requires_grad:
            logits = frozen_product(hidden.to(dtype), Frozen.of(self.table), transposed=True).float()
        else:
            logits = F.linear(hidden.to(dtype), self.table.to(dtype)).float()
        return scaled_and_capped(logits if self.bias is None else logits + self.bias, self.scale, self.cap)

    def _frozen_token_losses(self, hidden: Tensor, table: Tensor, labels: Tensor) -> Tensor:
        """A token's loss depends on its own hidden state alone, so the sum's gradient has each one's."""

        def of(states: Tensor, targets: Tensor) -> Tensor:
            probe = states.detach().float().requires_grad_()
            total, losses = self._fused(probe, table, targets, self.kernels.scoring, None)
            return _WithSlopes.apply(states, losses, torch.autograd.grad(total, probe)[0])

        if not self.kernels.skips_ignored:
            return of(hidden, labels)
        is_target = labels != IGNORED
        losses = of(hidden[is_target], labels[is_target])
        return losses.new_zeros(labels.shape).masked_scatter(is_target, losses)

    def _fused(
        self, hidden: Tensor, table: Tensor, labels: Tensor, kernel: HeadKernel, weights: Tensor | None
    ) -> HeadLoss:
        loss = partial(head_loss, kernel=kernel, bias=self.bias, scale=self.scale, cap=self.cap)
        if (factor := self.kernels.gradient_factor) is not None:
            loss = partial(
                scaled_head_loss, **loss.keywords, factor=factor, with_factor=self.kernels.with_factor
            )
        is_target = labels != IGNORED
        if not self.kernels.skips_ignored or is_target.sum() >= SPARSE_SHARE * labels.numel():
            return loss(hidden, table, labels, weights=weights)
        if weights is not None:
            weights = weights.expand_as(labels)[is_target]
        total, losses = loss(hidden[is_target], table, labels[is_target], weights=weights)
        return HeadLoss(total, losses.new_zeros(labels.shape).masked_scatter(is_target, losses))


class _WithSlopes(torch.autograd.Function):
    """Gives each token's loss its gradient by that token's hidden state."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, losses: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(slopes)
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * weights[..., None], None, None


class _TokenLosses(torch.autograd.Function):
    """What arrives in the backward pass is a weight for each token, which the fused head takes."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, table: Tensor, bias: Tensor | None, labels: Tensor, head: Head
    ) -> Tensor:
        ctx.save_for_backward(hidden, table, bias, labels)
        ctx.head = replace(head, table=None, bias=None)
        return head._fused(hidden, table, labels, head.kernels.scoring, None).token_losses.clone()

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        hidden, table, bias, labels = ctx.saved_tensors
        hidden = hidden.detach().requires_grad_(ctx.needs_input_grad[0])
        table = table.detach().requires_grad_(ctx.needs_input_grad[1])
        if bias is not None:
            bias = bias.detach().requires_grad_(ctx.needs_input_grad[2])
        with torch.enable_grad():
            head = replace(ctx.head, table=table, bias=bias)
            head._fused(hidden, table, labels, head.kernels.scoring, weights).total.backward()
        return hidden.grad, table.grad, None if bias is None else bias.grad, None, None
