"""A model of transformers with made-up weights, on which it can be tried.

Trained weights would need loading, and could hide a fault: a gate that is zero now may open in training.
With these, what is found depends on the config alone, so every launch finds the same.
"""

import re

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.errors import Refusal
from lehr.model.general import library
from lehr.model.general.library import Model
from lehr.model.layers import extend
from lehr.spec.general import Config

# Spans of positions. They are made so short that a few tokens reach beyond them.
_SPANS = ("sliding_window", "attention_chunk_size", "attention_window_size", "window_size", "floor_scale")
SPAN = 4
RANK = 32
_GAIN = 0.7  # of a product
_DRAWN = 1_000_003  # numbers, which a larger tensor repeats; a prime, so that its rows differ


class Narrowed(nn.Linear):
    """Extends a large linear layer to one of low rank, so that trying a large model takes seconds."""

    def forward(self, x: Tensor) -> Tensor:
        narrow = F.linear(x, self.weight[:RANK]) * (self.in_features / RANK) ** 0.5 / _GAIN
        return F.linear(narrow, self.weight[:, :RANK], self.bias)


def stand_in(config: Config) -> Model:
    """All layers share their weights, so it takes the memory of one."""
    model = library.outline(config, dict.fromkeys(_SPANS, SPAN))
    _check_room(model)
    values: dict[tuple[str, torch.Size], Tensor] = {}
    made: dict[Tensor, nn.Parameter] = {}
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        key = (in_any_layer(name), weight.shape)
        if weight not in made:
            if key not in values:
                values[key] = _drawn(name, weight)
            made[weight] = nn.Parameter(values[key], weight.requires_grad)
        path, _, own_name = name.rpartition(".")
        model.get_submodule(path).register_parameter(own_name, made[weight])
    for layer in model.modules():
        is_large = type(layer) is nn.Linear and min(layer.weight.shape) > 4 * RANK
        if is_large and layer is not model.get_output_embeddings():
            extend(layer, Narrowed)
    return model


def _check_room(model: Model) -> None:
    distinct = {(in_any_layer(name), x.shape): x.nbytes for name, x in model.named_parameters()}
    needed = sum(distinct.values())
    if needed > psutil.virtual_memory().total:
        problem = f"trying this `{model.config.model_type}` model takes {needed / 1e9:,.0f} GB of main memory"
        raise Refusal(f"{problem}, for one layer and the tables. Check its sizes, or use a larger machine.")


def in_any_layer(name: str) -> str:
    """Also in any expert."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)|(?<=expert_)\d+", "*", name)


def _drawn(name: str, weight: Tensor) -> Tensor:
    """Large enough that every part shows, and small enough that rounding does not grow with depth."""
    if not weight.is_floating_point():
        return torch.zeros(weight.shape, dtype=weight.dtype)
    noise = torch.randn(min(_DRAWN, weight.numel()), dtype=weight.dtype)
    if weight.ndim > 1:
        noise *= _GAIN * weight.shape[-1] ** -0.5
    else:
        noise = 0.1 * noise + (0 if name.endswith("bias") else 0.5)
    repeats = -(-weight.numel() // _DRAWN)
    return noise.repeat(repeats)[: weight.numel()].view(weight.shape)
