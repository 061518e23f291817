"""Muon for a stack of whole matrices of one shape: Nesterov momentum, then an orthogonalised update."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lehr.kernels.newton_schulz import orthogonalise_in_place
from lehr.optim.moments import Moment, ResidentMoment, assign
from lehr.optim.update import Members, OptimizerSettings

# (outputs, inputs) → the factor on the rate.
SCALINGS: dict[str, Callable[[int, int], float]] = {
    "aspect": lambda outputs, inputs: max(1.0, outputs / inputs) ** 0.5,
    "match_adamw": lambda outputs, inputs: 0.2 * max(outputs, inputs) ** 0.5,
    "none": lambda outputs, inputs: 1.0,
}


def rate_factor(members: Members) -> float:
    """By the shape of the matrix that the forms make up."""
    outputs = sum(form.shape[-2] for form in members.forms)
    inputs = members.forms[0].shape[-1]
    scaling = SCALINGS[members.settings.muon_scaling]
    return scaling(inputs, outputs) if members.group.transpose else scaling(outputs, inputs)


def momentum_after(steps: Tensor, settings: OptimizerSettings) -> Tensor:
    """Early gradients change fast, so a long memory of them would mislead."""
    return settings.momentum * (2 + (steps / max(1, settings.momentum_warmup)).clamp(max=1)) / 3


def nesterov(gradient: Tensor, velocity: Tensor, momentum: Tensor, weight: Tensor) -> Tensor:
    """Moves `velocity`, and turns `gradient` into the direction of the step.

    A rejected step has a zero `weight` and so zero gradients. The host need not know which it is.
    """
    gradient.nan_to_num_(0.0, 0.0, 0.0).mul_(weight)
    velocity.lerp_(gradient, (1 - momentum) * weight)
    return gradient.lerp_(velocity, momentum)


class Muon:
    def __init__(self, members: Members) -> None:
        """A matrix is made of as many parameters as there are forms, or of this rank's shards of them."""
        self.parameters = members.parameters
        self.weight_decay = members.group.weight_decay
        self.settings = members.settings
        self.dtype = members.dtype

        names = tuple(self.parameters)
        parts = len(members.forms)
        self.matrices = [names[start : start + parts] for start in range(0, len(names), parts)]
        outputs = sum(form.shape[0] for form in members.forms)
        inputs = members.forms[0].shape[1]
        self.shape = (outputs, inputs)
        self.scale = rate_factor(members)

        self._sizes = [weight.numel() for weight in self.parameters.values()]
        held = (1, sum(self._sizes[:parts])) if members.forms[0].sharding else self.shape
        first = self.parameters[names[0]]
        self._stack_shape = (len(self.matrices), *held)
        self._steps = first.new_zeros(len(self.matrices), parts, 1)
        self.steps = dict(zip(names, self._steps.flatten(), strict=True))

        self._resident = first.new_zeros(self._stack_shape) if self.settings.storage.is_resident else None
        moments: list[Moment]
        if self._resident is None:
            moments = [members.moment(name) for name in names]
        else:
            moments = [ResidentMoment(piece) for piece in self._split(self._resident)]
        self.moments = {name: {"momentum": moment} for name, moment in zip(names, moments, strict=True)}

    def _split(self, stack: Tensor) -> list[Tensor]:
        pieces = zip(stack.flatten().split(self._sizes), self.parameters.values(), strict=True)
        return [piece.view_as(weight) for piece, weight in pieces]

    def step(self, gradients: list[Tensor], rate: float, accepted: Tensor) -> None:
        directions = self.directions(gradients, accepted)
        orthogonalise_in_place(directions, self.dtype, self.settings.native_muon)
        self.apply(directions, rate, accepted)

    def directions(self, gradients: list[Tensor], accepted: Tensor) -> Tensor:
        """The stack that is to be orthogonalised."""
        weight = accepted.float()
        stacked = torch.cat([gradient.flatten() for gradient in gradients]).view(self._stack_shape)
        self._steps += weight
        with self._velocity(accepted) as velocity:
            return nesterov(stacked, velocity, momentum_after(self._steps[:, :1], self.settings), weight)

    @contextmanager
    def _velocity(self, accepted: Tensor) -> Iterator[Tensor]:
        """The stack of momenta in fp32 on the device, to be changed in place."""
        if self._resident is not None:
            yield self._resident
            return
        stack = self._steps.new_empty(self._stack_shape)
        pieces = dict(zip(self.parameters, self._split(stack), strict=True))
        for name, piece in pieces.items():
            moment = self.moments[name]["momentum"]
            for rows in moment.slices():
                piece[rows] = moment.read(rows)
        yield stack
        for name, piece in pieces.items():
            assign(self.moments[name]["momentum"], piece, self.steps[name], accepted)

    def apply(self, updates: Tensor, rate: float, accepted: Tensor) -> None:
        weight = accepted.float()
        matrices = list(self.parameters.values())
        if self.weight_decay:
            torch._foreach_mul_(matrices, 1 - rate * self.weight_decay * weight)
        torch._foreach_add_(matrices, self._split(updates.mul_(weight)), alpha=-rate * self.scale)
