"""An optimizer: Lion (Chen et al., 2023), as any `torch.optim.Optimizer` is written.

python examples/optimizer.py TEXTS [key=value ...]
lehr train --data TEXTS --plugin examples/optimizer.py optimizer=lion lr=3e-4
"""

import sys

import torch

import lehr


class Lion(torch.optim.Optimizer):
    """lehr sets each group's `lr` and `weight_decay`, clips the gradients, and saves `state_dict()`."""

    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            fast, slow = group["betas"]
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(momentum.lerp(weight.grad, 1 - fast).sign(), alpha=group["lr"])
                momentum.lerp_(weight.grad, 1 - slow)


if __name__ == "__main__":
    settings = {
        "output": "runs/optimizer",
        "model": "1m",
        "optimizer": {"name": "lion", "betas": [0.95, 0.98], "weight_decay": 0.5},
        "lr": 3e-4,
        "phases": [{"steps": 100}],
    }
    run = lehr.load_run(settings, *sys.argv[2:], data=sys.argv[1])
    lehr.train(run, plugins={"lion": Lion})
