"""Initial weights. Each depends on the seed and its own name alone, never on the device or on order."""

import hashlib

import torch
from torch import Tensor

from lehr.config.model import Parameter
from lehr.model.transformer import Transformer

LOGIT_STD = 0.64  # of the first logits; it makes a table's entries 0.04 at width 256 and 0.01 at 4096


def initial_value(name: str, parameter: Parameter, seed: int) -> Tensor:
    if parameter.role == "norm":
        return torch.ones(parameter.shape)
    if name.endswith((".out.weight", ".down.weight")):
        return torch.zeros(parameter.shape)  # every block starts as the identity
    digest = hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=7).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest))
    std = parameter.shape[1] ** -0.5 * (1.0 if parameter.role == "hidden" else LOGIT_STD)
    return torch.randn(parameter.shape, generator=generator).mul_(std)


@torch.no_grad()
def initialise(model: Transformer, seed: int) -> None:
    declared = model.spec.parameters()
    for name, weight in model.named_parameters():
        weight.copy_(initial_value(name, declared[name], seed))
