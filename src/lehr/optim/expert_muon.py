"""Muon for stacks of [experts, outputs, inputs], in which each expert is a matrix of its own.

A step needs nothing from other ranks where this one holds whole experts, be they all, some or none.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lehr.kernels.newton_schulz import orthogonalise_in_place
from lehr.optim.muon import momentum_after, nesterov, rate_factor
from lehr.optim.update import Members


class Directions(NamedTuple):
    names: tuple[str, ...]  # of the stacks that are joined to one matrix for each expert
    experts: slice
    values: Tensor


class ExpertMuon:
    def __init__(self, members: Members) -> None:
        self.parameters = members.parameters
        self.weight_decay = members.group.weight_decay
        self.settings = members.settings
        self.dtype = members.dtype
        self.scale = rate_factor(members)
        self.moments = {name: {"momentum": members.moment(name)} for name in self.parameters}
        self.steps = {name: weight.new_zeros(()) for name, weight in self.parameters.items()}
        names = tuple(self.parameters)
        parts = len(members.forms)
        self._joined = [names[start : start + parts] for start in range(0, len(names), parts)]
        elements = sum(math.prod(form.shape[1:]) for form in members.forms)
        self._at_once = max(1, members.most_elements // elements)

    def step(self, gradients: list[Tensor], rate: float, accepted: Tensor) -> None:
        for directions in self.directions(gradients, accepted):
            orthogonalise_in_place(directions.values, self.dtype)
            self.apply(directions, rate, accepted)

    def directions(self, gradients: list[Tensor], accepted: Tensor) -> Iterator[Directions]:
        """A few experts at a time. It uses the gradients as working memory."""
        by_name = dict(zip(self.parameters, gradients, strict=True))
        for steps in self.steps.values():
            steps += accepted
        for names in self._joined:
            for first in range(0, len(self.parameters[names[0]]), self._at_once):
                experts = slice(first, first + self._at_once)
                parts = [self._direction(name, experts, by_name[name][experts], accepted) for name in names]
                yield Directions(names, experts, parts[0] if len(parts) == 1 else torch.cat(parts, 1))

    def _direction(self, name: str, experts: slice, gradient: Tensor, accepted: Tensor) -> Tensor:
        moment = self.moments[name]["momentum"]
        steps = self.steps[name]
        velocity = moment.read(experts)
        direction = nesterov(gradient, velocity, momentum_after(steps, self.settings), accepted.float())
        moment.write(experts, velocity, steps, accepted)
        return direction

    def apply(self, updates: Directions, rate: float, accepted: Tensor) -> None:
        weight = accepted.float()
        stacks = [self.parameters[name][updates.experts] for name in updates.names]
        parts = updates.values.split([stack.shape[1] for stack in stacks], 1)
        for stack, update in zip(stacks, parts, strict=True):
            if self.weight_decay:
                stack.mul_(1 - rate * self.weight_decay * weight)
            stack.addcmul_(update, weight, value=-rate * self.scale)
