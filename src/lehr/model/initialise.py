"""Initial weights. Each depends on the seed and its own name alone, never on the device or on order."""

import hashlib
import math
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from lehr.config.start import Init
from lehr.model.transformer import Transformer
from lehr.spec.model import ModelSpec
from lehr.spec.parameters import OUTPUTS, Parameter, Parameters

TABLE_STD = 0.02
# Through blocks that start as the identity, a tied table gives each token a logit of width x deviation for
# itself. Held to this, the first loss is near that of guessing.
MAX_OWN_LOGIT = 8.0
FFN_SCALE = 0.5  # of the deviation that would keep an input's size
DT_RANGE = (1e-3, 1e-1)  # of the recurrent mixers' time steps, as published
DECAY_RANGE = (1.0, 16.0)  # of DeltaNet's rates of decay

USUAL = Init()

_OFFSET_NORM = re.compile(r"(^|\.(mixer|ffn|q|k)_)norm\.weight$")
_UNIFORM = (".conv_weight", "_conv", *(f".{name}.weight" for name in ("x", "z", "dt_in", "b", "c", "dt_out")))


def initial_value(
    name: str, parameter: Parameter, seed: int, residual: bool = True, init: Init = USUAL
) -> Tensor:
    shape, role = parameter.shape, parameter.role
    digest = hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=7).digest()
    generator, inputs = torch.Generator().manual_seed(int.from_bytes(digest)), shape[-1]
    if init.std and role in ("hidden", "embedding", "head"):
        deviation = init.std if init.output_std is None or not name.endswith(OUTPUTS) else init.output_std
        return torch.randn(shape, generator=generator).mul_(deviation)
    if role == "norm" or name.endswith(".skip"):
        return torch.ones(shape)
    # Every block starts as the identity. Without a residual, zeros would let no gradient through.
    if role == "bias" or name.endswith((".conv_bias", ".lora_b")) or (residual and name.endswith(OUTPUTS)):
        return torch.zeros(shape)
    if name.endswith(".a_log") and len(shape) == 1:
        return torch.empty(shape).uniform_(*DECAY_RANGE, generator=generator).log()
    if name.endswith(".a_log"):
        return torch.arange(1.0, shape[1] + 1).log().expand(shape)
    if name.endswith(".dt_bias"):
        dt = torch.empty(shape).uniform_(*map(math.log, DT_RANGE), generator=generator).exp()
        return dt.expm1().log()  # the inverse of softplus
    if role == "adapter" or name.endswith(_UNIFORM):
        return torch.empty(shape).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
    std = {"hidden": inputs**-0.5, "embedding": TABLE_STD, "head": min(TABLE_STD, MAX_OWN_LOGIT / inputs)}
    scale = FFN_SCALE if residual and ".ffn." in name else 1
    return torch.randn(shape, generator=generator).mul_(std[role] * scale)


def initial_weights(
    spec: ModelSpec, parameters: Parameters, seed: int, init: Init = USUAL
) -> Iterator[tuple[str, Tensor]]:
    """One at a time, so that a device can take its part of each and let the rest go."""
    for name, parameter in parameters.items():
        block = spec.block(int(name.split(".")[1])) if name.startswith("blocks.") else None
        norm = block.norm if block else spec.output_norm
        value = initial_value(name, parameter, seed, not block or block.residual, init)
        if norm.kind == "rms_offset" and _OFFSET_NORM.search(name):
            value.zero_()
        elif name == "norm.weight" and spec.tie_embeddings and not init.std:
            # With equal signs, one table could only make a token predict those that are like it.
            value[::2] = -1
        yield name, value


def initialise(model: Transformer, seed: int) -> None:
    _fill(model, model.spec.parameters(), seed)


def initialise_adapters(model: Transformer, seed: int) -> None:
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters() if ".lora_" in name}
    _fill(model, {name: Parameter(shape, "adapter") for name, shape in shapes.items()}, seed)


def _fill(model: Transformer, parameters: Parameters, seed: int) -> None:
    weights = model.state_dict()
    for name, value in initial_weights(model.spec, parameters, seed):
        weights[name].copy_(value)
