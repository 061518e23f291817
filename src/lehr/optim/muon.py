"""Muon for a stack of whole matrices of one shape: Nesterov momentum, then an orthogonalised update."""

from collections.abc import Callable

import torch
from torch import Tensor

from lehr.kernels.newton_schulz import orthogonalise

# (outputs, inputs) → the factor on the rate.
SCALINGS: dict[str, Callable[[int, int], float]] = {
    "aspect": lambda outputs, inputs: max(1.0, outputs / inputs) ** 0.5,
    "match_adamw": lambda outputs, inputs: 0.2 * max(outputs, inputs) ** 0.5,
    "none": lambda outputs, inputs: 1.0,
}


class Muon:
    def __init__(
        self,
        parameters: dict[str, Tensor],
        weight_decay: float,
        momentum: float,
        warmup_steps: int,
        scaling: str,
        dtype: torch.dtype,
        parts: int = 1,
        transpose: bool = False,
    ) -> None:
        """Every `parts` parameters in a row make up one matrix."""
        self.parameters = parameters
        self.weight_decay, self.dtype = weight_decay, dtype
        self.momentum, self.warmup_steps = momentum, warmup_steps
        first, self._rows = next(iter(parameters.values())), [len(weight) for weight in parameters.values()]
        shape = sum(self._rows[:parts]), first.shape[1]
        self.scale = SCALINGS[scaling](*shape[:: -1 if transpose else 1])
        self._velocity = first.new_zeros(len(parameters) // parts, *shape)
        self._steps = first.new_zeros(len(parameters) // parts, parts, 1)
        self.state = {
            name: {"momentum": velocity, "steps": steps}
            for name, velocity, steps in zip(
                parameters, self._split(self._velocity), self._steps.flatten(), strict=True
            )
        }

    def _split(self, stack: Tensor) -> tuple[Tensor, ...]:
        return stack.flatten(0, 1).split(self._rows)

    def step(self, gradients: list[Tensor], rate: float, accepted: Tensor) -> None:
        # A rejected step has zero gradients and a zero weight, so the host need not know which it is.
        weight = accepted.float()
        stacked = torch.cat(gradients).view_as(self._velocity).nan_to_num_(0.0, 0.0, 0.0).mul_(weight)
        # Early gradients change fast, so a long memory of them would mislead.
        self._steps += weight
        momentum = self.momentum * (2 + (self._steps[:, :1] / max(1, self.warmup_steps)).clamp(max=1)) / 3
        self._velocity.lerp_(stacked, (1 - momentum) * weight)
        updates = orthogonalise(stacked.lerp_(self._velocity, momentum), self.dtype)
        updates = torch.mul(updates, weight, out=stacked)
        matrices = list(self.parameters.values())
        if self.weight_decay:
            torch._foreach_mul_(matrices, 1 - rate * self.weight_decay * weight)
        torch._foreach_add_(matrices, self._split(updates), alpha=-rate * self.scale)
