"""Muon for a stack of whole matrices of one shape: Nesterov momentum, then an orthogonalised update."""

from collections.abc import Callable

import torch
from torch import Tensor

from lehr.kernels.newton_schulz import orthogonalise
from lehr.optim.update import Members

# (outputs, inputs) → the factor on the rate.
SCALINGS: dict[str, Callable[[int, int], float]] = {
    "aspect": lambda outputs, inputs: max(1.0, outputs / inputs) ** 0.5,
    "match_adamw": lambda outputs, inputs: 0.2 * max(outputs, inputs) ** 0.5,
    "none": lambda outputs, inputs: 1.0,
}


class Muon:
    def __init__(self, members: Members) -> None:
        """A matrix is made of as many parameters as there are forms, or of this rank's shards of them."""
        self.parameters = members.parameters
        self.weight_decay = members.group.weight_decay
        self.momentum = members.settings.momentum
        self.warmup_steps = members.settings.momentum_warmup
        self.dtype = members.dtype

        names = tuple(self.parameters)
        parts = len(members.forms)
        self.matrices = [names[start : start + parts] for start in range(0, len(names), parts)]
        outputs = sum(form.shape[0] for form in members.forms)
        inputs = members.forms[0].shape[1]
        self.shape = (outputs, inputs)
        scaling = SCALINGS[members.settings.muon_scaling]
        self.scale = scaling(inputs, outputs) if members.group.transpose else scaling(outputs, inputs)

        self._sizes = [weight.numel() for weight in self.parameters.values()]
        held = (1, sum(self._sizes[:parts])) if members.forms[0].sharding else self.shape
        first = self.parameters[names[0]]
        self._velocity = first.new_zeros(len(self.matrices), *held)
        self._steps = first.new_zeros(len(self.matrices), parts, 1)
        states = zip(names, self._split(self._velocity), self._steps.flatten(), strict=True)
        self.state = {name: {"momentum": velocity, "steps": steps} for name, velocity, steps in states}

    def _split(self, stack: Tensor) -> list[Tensor]:
        pieces = zip(stack.flatten().split(self._sizes), self.parameters.values(), strict=True)
        return [piece.view_as(weight) for piece, weight in pieces]

    def step(self, gradients: list[Tensor], rate: float, accepted: Tensor) -> None:
        directions = self.directions(gradients, accepted)
        self.apply(directions.copy_(orthogonalise(directions, self.dtype)), rate, accepted)

    def directions(self, gradients: list[Tensor], accepted: Tensor) -> Tensor:
        """The stack that is to be orthogonalised."""
        # A rejected step has zero gradients and a zero weight, so the host need not know which it is.
        weight = accepted.float()
        stacked = torch.cat([gradient.flatten() for gradient in gradients]).view_as(self._velocity)
        stacked.nan_to_num_(0.0, 0.0, 0.0).mul_(weight)
        # Early gradients change fast, so a long memory of them would mislead.
        self._steps += weight
        momentum = self.momentum * (2 + (self._steps[:, :1] / max(1, self.warmup_steps)).clamp(max=1)) / 3
        self._velocity.lerp_(stacked, (1 - momentum) * weight)
        return stacked.lerp_(self._velocity, momentum)

    def apply(self, updates: Tensor, rate: float, accepted: Tensor) -> None:
        weight = accepted.float()
        matrices = list(self.parameters.values())
        if self.weight_decay:
            torch._foreach_mul_(matrices, 1 - rate * self.weight_decay * weight)
        torch._foreach_add_(matrices, self._split(updates.mul_(weight)), alpha=-rate * self.scale)
