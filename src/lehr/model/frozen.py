"""Frozen weights in bf16, fp16 or NF4: what is stored of them, and the layers that compute with it.

A weight in 16 bits is the same parameter in another type. One in NF4 is two, `NAME_codes` and `NAME_scales`,
and reading `NAME` from its layer gives a copy in fp32.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lehr.config.frozen import CODES, NF4_BLOCK, SCALES, stored_as
from lehr.config.optimizer import FrozenType
from lehr.errors import Refusal
from lehr.kernels import nf4
from lehr.kernels.frozen_products import Frozen, frozen_product
from lehr.model.experts import StackedLinear
from lehr.model.layers import Embedding, Linear, extend, in_product_type
from lehr.model.network import DTYPES, type_of
from lehr.spec.parameters import Parameter, Parameters


def encoded(name: str, weight: Tensor, frozen_type: FrozenType | None) -> dict[str, Tensor]:
    """The tensors that hold a whole weight, or whole experts of a stack, as `stored_as` lists them."""
    if frozen_type == "nf4":
        codes, scales = nf4.quantize(weight)
        return {name + CODES: codes, name + SCALES: scales}
    held = weight.to(DTYPES[frozen_type]) if frozen_type else weight
    if frozen_type == "fp16" and held.numel() and any(extreme.isinf() for extreme in held.aminmax()):
        problem = f"`{name}` holds a value" if name else "A weight is"
        raise Refusal(f"{problem} too large for fp16. Set `lora.base` and `lora.tables` to bf16.")
    return {name: held}


def decoded(
    name: str, shape: tuple[int, ...], frozen_type: FrozenType | None, stored: Callable[[str], Tensor]
) -> Tensor:
    """The inverse. NF4 comes in fp32, and any other weight in the type that it is held in."""
    if frozen_type == "nf4":
        return nf4.dequantize(stored(name + CODES), stored(name + SCALES), shape, torch.float32)
    return stored(name)


def as_trained(weight: Tensor, frozen_type: FrozenType | None) -> Tensor:
    """In fp32, the values that training computes with for a base's weight."""
    return decoded("", tuple(weight.shape), frozen_type, encoded("", weight, frozen_type).__getitem__).float()


class HoldsFrozen(nn.Module):
    """Extends a layer of which some weights are held in a narrow type."""

    frozen_shapes: dict[str, tuple[int, ...]]  # of those weights, when they are whole

    def frozen(self, key: str = "weight") -> Frozen:
        """As much of it as this rank has."""
        if key in self._parameters:
            return Frozen.of(getattr(self, key))
        codes = getattr(self, key + CODES).view(torch.uint8)  # FSDP holds them under a floating type
        rows, columns = self.frozen_shapes[key][-2:]
        matrix = (rows, columns) if columns % NF4_BLOCK else (codes.shape[-2], 2 * codes.shape[-1])
        return Frozen(codes, getattr(self, key + SCALES), (*codes.shape[:-2], *matrix))

    def __getattr__(self, name: str) -> Any:
        if name + CODES in vars(self).get("_parameters", ()):
            return self.frozen(name).widened(torch.float32)
        return super().__getattr__(name)


class FrozenLinear(HoldsFrozen, Linear):
    def product(self, x: Tensor) -> Tensor:
        """Tensor parallelism has another where it cannot cut the weight."""
        return frozen_product(x, self.frozen(), transposed=True)

    def forward(self, x: Tensor) -> Tensor:
        y = self.product(in_product_type(x))
        return y + self.bias.to(y.dtype) if self.bias is not None and self.adds_bias else y


class FrozenStack(HoldsFrozen, StackedLinear):
    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        return frozen_product(x, self.frozen(), transposed=True, counts=counts)


class FrozenEmbedding(HoldsFrozen, Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids).float()


def own_mixin(layer: nn.Module) -> type:
    if isinstance(layer, StackedLinear):
        return FrozenStack
    return FrozenEmbedding if isinstance(layer, Embedding) else FrozenLinear


def hold_frozen(
    model: nn.Module,
    parameters: Parameters,
    frozen: Mapping[str, FrozenType],
    mixin_for: Callable[[nn.Module], type] = own_mixin,
) -> None:
    """Before the model's layers are extended otherwise. Tied weights stay tied."""
    replacements = {
        weight: _replacements(weight, parameters[name], frozen[name])
        for name, weight in model.named_parameters()
        if name in frozen
    }
    for layer in model.modules():
        own = {key: x for key, x in layer.named_parameters(recurse=False) if x in replacements}
        if not own:
            continue
        extend(layer, mixin_for(layer), frozen_shapes={key: tuple(x.shape) for key, x in own.items()})
        for key, weight in own.items():
            if CODES in replacements[weight]:
                delattr(layer, key)
            for suffix, stored in replacements[weight].items():
                layer.register_parameter(key + suffix, stored)


def _replacements(weight: Tensor, part: Parameter, frozen_type: FrozenType) -> dict[str, nn.Parameter]:
    """By what each adds to the weight's name."""
    if weight.is_meta:
        parts = stored_as("", part, frozen_type).items()
        stored = {suffix: torch.empty(x.shape, dtype=type_of(x), device="meta") for suffix, x in parts}
    else:
        stored = encoded("", weight.detach(), frozen_type)
    return {suffix: nn.Parameter(x, requires_grad=False) for suffix, x in stored.items()}
