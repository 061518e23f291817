"""Muon for stacks of [experts, outputs, inputs], in which each expert is a matrix of its own.

A rank holds whole experts, be they all, some or none. So it needs nothing from the other ranks.
"""

import math

import torch
from torch import Tensor

from lehr.kernels.newton_schulz import orthogonalise
from lehr.optim.muon import momentum_after, nesterov, rate_factor
from lehr.optim.update import Members


class ExpertMuon:
    def __init__(self, members: Members) -> None:
        self.parameters = members.parameters
        self.weight_decay = members.group.weight_decay
        self.settings = members.settings
        self.dtype = members.dtype
        self.scale = rate_factor(members)
        self.state = {
            name: {"momentum": torch.zeros_like(weight), "steps": weight.new_zeros(())}
            for name, weight in self.parameters.items()
        }
        names = tuple(self.parameters)
        parts = len(members.forms)
        self._joined = [names[start : start + parts] for start in range(0, len(names), parts)]
        elements = sum(math.prod(form.shape[1:]) for form in members.forms)
        self._at_once = max(1, members.most_elements // elements)

    def step(self, gradients: list[Tensor], rate: float, accepted: Tensor) -> None:
        """It uses the gradients as working memory."""
        weight = accepted.float()
        by_name = dict(zip(self.parameters, gradients, strict=True))
        for state in self.state.values():
            state["steps"] += weight
        for names in self._joined:
            for first in range(0, len(self.parameters[names[0]]), self._at_once):
                experts = slice(first, first + self._at_once)
                self._move({name: by_name[name][experts] for name in names}, experts, rate, weight)

    def _move(self, gradients: dict[str, Tensor], experts: slice, rate: float, weight: Tensor) -> None:
        """`gradients` are those of these experts, in the stacks that are joined to one matrix each."""
        directions = []
        for name, gradient in gradients.items():
            state = self.state[name]
            momentum = momentum_after(state["steps"], self.settings)
            directions.append(nesterov(gradient, state["momentum"][experts], momentum, weight))
        joined = directions[0] if len(directions) == 1 else torch.cat(directions, 1)
        updates = joined.copy_(orthogonalise(joined, self.dtype)).mul_(weight)
        for name, update in zip(gradients, updates.split([x.shape[1] for x in directions], 1), strict=True):
            matrices = self.parameters[name][experts]
            if self.weight_decay:
                matrices.mul_(1 - rate * self.weight_decay * weight)
            matrices.add_(update, alpha=-rate * self.scale)
