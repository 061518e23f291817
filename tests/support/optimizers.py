"""An optimizer with plain settings, and gradients for it."""

import torch

from lehr.config import run
from lehr.config.parameter_groups import assign_groups
from lehr.optim import Optimizer

LOSS = torch.tensor(1.0)


def build(model, dtype=torch.float32, **changes):
    usual = {
        "weight_decay": 0.1,
        "clip": 0,
        "betas": (0.9, 0.95),
        "multiples": {"hidden": 1, "head": 1, "norm": 1, "state": 1, "router": 1},
    }
    if changes.get("name") != "adamw":
        usual |= {"momentum": 0.95, "momentum_warmup": 0, "muon_scaling": "aspect"}
    settings = run.Optimizer(**usual | changes)
    trained = {name: part for name, part in model.spec.parameters().items() if part.is_trainable}
    groups = assign_groups(settings, trained)
    return Optimizer(dict(model.named_parameters()), groups, settings, dtype=dtype)


def give_gradients(*models):
    for weights in zip(*(model.parameters() for model in models), strict=True):
        gradient = torch.randn_like(weights[0])
        for weight in weights:
            weight.grad = gradient.clone()
