"""Initial weights. Each depends on the seed and its own name alone, never on the device or on order."""

import hashlib

import torch
from torch import Tensor

from lehr.config.model import Parameter
from lehr.model.transformer import Transformer

TABLE_STD = 0.02


def initial_value(name: str, parameter: Parameter, seed: int) -> Tensor:
    if parameter.role == "norm":
        return torch.ones(parameter.shape)
    if name.endswith((".out.weight", ".down.weight")):
        return torch.zeros(parameter.shape)  # every block starts as the identity
    digest = hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=7).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest))
    std = parameter.shape[1] ** -0.5 if parameter.role == "hidden" else TABLE_STD
    return torch.randn(parameter.shape, generator=generator).mul_(std)


@torch.no_grad()
def initialise(model: Transformer, seed: int) -> None:
    declared = model.spec.parameters()
    for name, weight in model.named_parameters():
        weight.copy_(initial_value(name, declared[name], seed))
