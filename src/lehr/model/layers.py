"""The parts that layers are made of. Weights are left empty, for `initialise` or a load to fill."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.kernels.dropout import dropout
from lehr.kernels.native.library import takes
from lehr.kernels.pointwise import rms_norm
from lehr.kernels.products import joined_weight, linear
from lehr.kernels.recipe import made_by
from lehr.spec.layer import LinearPart, NormPart, Parts
from lehr.spec.norm import NormSpec
from lehr.spec.parameters import Parameter


def empty(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def add_parts(layer: nn.Module, parts: Parts) -> None:
    """Gives a layer the weights that its spec lists, under the same names."""
    for name, part in parts.items():
        if isinstance(part, LinearPart):
            setattr(layer, name, Linear(part.inputs, part.outputs, part.bias))
        elif isinstance(part, NormPart):
            setattr(layer, name, make_norm(part.norm, part.width))
        elif isinstance(part, Parameter):  # a nested part is a module that the layer builds itself
            setattr(layer, name, empty(*part.shape))


def extend(module: nn.Module, mixin: type, **attributes: Any) -> None:
    """Puts `mixin` before a module's class. In place, as FSDP does it, so parameters keep their names."""
    module.__class__ = _extended(mixin, cast(type, type(module)))
    for name, value in attributes.items():
        setattr(module, name, value)


@cache  # equal blocks must have one class to share a compiled graph
def _extended(mixin: type, base: type) -> type:
    return mixin if issubclass(mixin, base) else type(mixin.__name__ + base.__name__, (mixin, base), {})


class Product(NamedTuple):
    """How a step multiplies by a layer's matrix, or by those of several layers that have one input."""

    multiply: Callable[[Tensor, Tensor, Tensor | None], Tensor] = linear
    made: Tensor | None = None  # the matrices, joined and cast for all of the step's micro-batches

    def of(self, x: Tensor, layers: Sequence["Linear"]) -> Tensor:
        weight = joined_weight([layer.weight for layer in layers], _product_type(x), self.made)
        biases: list[Tensor] = [layer.bias for layer in layers if layer.bias is not None and layer.adds_bias]
        return self.multiply(x, weight, torch.cat(biases) if biases else None)

    def of_each(self, x: Tensor, layers: Sequence["Linear"]) -> tuple[Tensor, ...]:
        return self.of(x, layers).split([len(layer.weight) for layer in layers], -1)


class Linear(nn.Linear):
    adds_bias = True  # else the caller does, after a sum over ranks
    in_step: Product | None = None  # the engine sets it for the time of a step

    def reset_parameters(self) -> None:
        """torch's would draw numbers that are never used."""

    @property
    def effective_weight(self) -> Tensor:
        """For a layer that multiplies by it itself. An adapter adds its product in."""
        return self.weight

    def forward(self, x: Tensor) -> Tensor:
        if self.in_step is not None:
            return self.in_step.of(x, [self])
        return linear(x, self.weight, self.bias if self.adds_bias else None)


class Projecting(nn.Module):
    """A layer that begins with several products of its input."""

    joined: Product | None = None  # the engine sets it for the time of a step

    @property
    def projections(self) -> list[Linear]:
        raise NotImplementedError

    def project(self, x: Tensor) -> Sequence[Tensor]:
        if self.joined is None:
            return [layer(x) for layer in self.projections]
        return self.joined.of_each(x, self.projections)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        """torch's would draw numbers that are never used."""


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor, keys: Tensor | None) -> Tensor:
        return dropout(x, self.rate, keys)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = empty(width)
        self.eps = eps
        self.feeds_products = False  # then it gives their type at once

    @property
    def gain(self) -> Tensor:
        return self.weight

    def forward(self, x: Tensor) -> Tensor:
        dtype = _product_type(x) if self.feeds_products else x.dtype
        normalise = partial(rms_norm, eps=self.eps, dtype=dtype)
        if self.feeds_products and takes(x):  # else the recipe would outlive the block
            return made_by(normalise, x.float(), self.gain)
        return normalise(x.float(), self.gain)


class OffsetRMSNorm(RMSNorm):
    @property
    def gain(self) -> Tensor:
        return 1 + self.weight


class LayerNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = empty(width)
        self.bias = empty(width)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.float(), self.weight.shape, self.weight, self.bias, self.eps).to(x.dtype)


NORMS = {"rms": RMSNorm, "rms_offset": OffsetRMSNorm, "layer": LayerNorm, "none": nn.Identity}


def make_norm(spec: NormSpec, width: int) -> nn.Module:
    return NORMS[spec.kind](width, spec.eps)


def in_product_type(x: Tensor) -> Tensor:
    """For a product that autocast does not know."""
    return x.to(_product_type(x))


def _product_type(x: Tensor) -> torch.dtype:
    """What autocast would make of x, in a copy for each product."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype
