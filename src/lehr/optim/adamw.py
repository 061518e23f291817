"""AdamW for parameters that share a rate and a decay, in torch's fused kernel.

It calls the function and not `torch.optim.AdamW`, whose first step imports the whole compiler stack.
"""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from lehr.optim.update import Members


class AdamW:
    def __init__(self, members: Members) -> None:
        self.parameters = members.parameters
        self.weight_decay = members.group.weight_decay
        self.betas = members.settings.betas
        self.eps = members.settings.eps
        self.state = {
            name: {
                "mean": torch.zeros_like(weight),
                "mean_square": torch.zeros_like(weight),
                "steps": weight.new_zeros(()),
            }
            for name, weight in self.parameters.items()
        }

    def step(self, gradients: list[Tensor], rate: float, accepted: Tensor) -> None:
        found_inf: Tensor | None = (~accepted).float()
        if accepted.device.type == "mps":  # its kernel cannot skip a step by itself
            if not accepted:
                return
            found_inf = None
        adamw(
            list(self.parameters.values()),
            gradients,
            [state["mean"] for state in self.state.values()],
            [state["mean_square"] for state in self.state.values()],
            [],
            [state["steps"] for state in self.state.values()],
            fused=True,
            found_inf=found_inf,
            amsgrad=False,
            beta1=self.betas[0],
            beta2=self.betas[1],
            lr=rate,
            weight_decay=self.weight_decay,
            eps=self.eps,
            maximize=False,
        )
