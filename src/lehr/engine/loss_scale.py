"""Dynamic loss scaling, which keeps fp16's gradients within its narrow range.

The backward pass runs on a multiple of the loss. The scale is a power of two, so dividing it out rounds
nothing. It lives on the device, and moves by figures that all ranks share.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from lehr.engine.totals import ScaleVerdict
from lehr.kernels.scaled_head_loss import with_gradient_times
from lehr.objectives.head import Head

LOWEST = 1.0
HIGHEST = 2.0**40
FIRST = 2**10  # for a step with one target; a mean's gradient falls with the root of their number
GROWTH_STEPS = 500  # without an overflow, after which the scale doubles
# On the logits' gradient. This much keeps the least of 256k probabilities, and more would only overflow.
HIGHEST_IN_HEAD = 16.0


class LossScale:
    def __init__(self, device: torch.device) -> None:
        self.scale = torch.zeros((), device=device)  # until the first step
        self._calm_steps = torch.zeros((), device=device)

    def state(self) -> dict[str, Tensor]:
        return {"loss_scale/scale": self.scale, "loss_scale/calm_steps": self._calm_steps}

    def begin_step(self, count: int) -> None:
        first = FIRST * 2.0 ** (count.bit_length() // 2)
        self.scale.masked_fill_(self.scale == 0, first)

    def reaching(self, head: Head, count: int) -> Head:
        """The fused head forms its gradients before the backward pass can bring it the scale."""
        factor = (self.scale / 2 ** round(math.log2(count))).clamp(max=HIGHEST_IN_HEAD)
        return replace(head, kernels=replace(head.kernels, gradient_factor=factor))

    def scaled(self, loss: Tensor) -> Tensor:
        """Only its gradient is, so all that is logged stays as it was."""
        return with_gradient_times(loss, self.scale)

    def unscale(self, weights: Iterable[Tensor]) -> None:
        if gradients := [weight.grad for weight in weights if weight.grad is not None]:
            torch._foreach_mul_(gradients, 1 / self.scale)

    def update(self, loss: Tensor, gradient_norm: Tensor) -> ScaleVerdict:
        """No scale mends a loss that is not finite, as the forward pass does not depend on it."""
        used = self.scale.clone()
        is_calm = gradient_norm.isfinite()
        overflowed = loss.isfinite() & ~is_calm & (self.scale > LOWEST)
        fall = torch.where(self._calm_steps > 0, 0.5, 0.25)  # each try costs a step
        self._calm_steps.add_(1).mul_(is_calm)
        grows = is_calm & (self._calm_steps % GROWTH_STEPS == 0)
        self.scale.mul_(torch.where(overflowed, fall, 1.0 + grows)).clamp_(LOWEST, HIGHEST)
        return ScaleVerdict(used, overflowed)
