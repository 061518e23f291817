"""Plain gradient descent with weight decay. It keeps no state."""

import torch
from torch import Tensor

from lehr.optim.moments import Moment
from lehr.optim.update import Members


class SGD:
    def __init__(self, members: Members) -> None:
        self.parameters = members.parameters
        self.weight_decay = members.group.weight_decay
        self.moments: dict[str, dict[str, Moment]] = {}
        self.steps: dict[str, Tensor] = {}

    def step(self, gradients: list[Tensor], rate: float, accepted: Tensor) -> None:
        for weight, gradient in zip(self.parameters.values(), gradients, strict=True):
            change = gradient.add(weight, alpha=self.weight_decay)
            weight.add_(torch.where(accepted, change, 0.0), alpha=-rate)
