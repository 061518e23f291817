"""Initial weights. Each depends on the seed and its own name alone, never on the device or on order."""

import hashlib

import torch
from torch import Tensor

from lehr.config.model import Parameter
from lehr.model.transformer import Transformer

TABLE_STD = 0.02
# Through blocks that start as the identity, a tied table gives each token a logit of width x deviation for
# itself. Held to this, the first loss is near that of guessing.
MAX_OWN_LOGIT = 8.0


def initial_value(name: str, parameter: Parameter, seed: int) -> Tensor:
    if parameter.role == "norm":
        return torch.ones(parameter.shape)
    if name.endswith((".out.weight", ".down.weight")):
        return torch.zeros(parameter.shape)  # every block starts as the identity
    digest = hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=7).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest))
    inputs = parameter.shape[1]
    std = {"hidden": inputs**-0.5, "embedding": TABLE_STD, "head": min(TABLE_STD, MAX_OWN_LOGIT / inputs)}
    return torch.randn(parameter.shape, generator=generator).mul_(std[parameter.role])


@torch.no_grad()
def initialise(model: Transformer, seed: int) -> None:
    declared = model.spec.parameters()
    for name, weight in model.named_parameters():
        weight.copy_(initial_value(name, declared[name], seed))
