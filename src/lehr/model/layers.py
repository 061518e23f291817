"""The parts of a block that treat each position alone. Weights are left empty for `initialise` or a load."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.config import ModelSpec
from lehr.kernels.dropout import dropout
from lehr.kernels.pointwise import rms_norm, swiglu
from lehr.kernels.products import linear
from lehr.spec.mlp import Activation, FeedForwardSpec
from lehr.spec.norm import NormSpec

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


def empty(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def product_type(x: Tensor) -> torch.dtype:
    """What autocast would make of x, in a copy for each product."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype


def merged(weight: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float) -> Tensor:
    return torch.addmm(weight, lora_b, lora_a, alpha=scale)


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = empty(outputs, inputs)
        self.bias = empty(outputs) if bias else None
        self.lora_a: Tensor | None = None
        self.lora_b: Tensor | None = None
        self.lora_scale = 0.0

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.bias)

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = linear(x, self.weight, bias)
        if self.lora_a is None or self.lora_b is None:
            return y
        return y + F.linear(F.linear(x, self.lora_a) * self.lora_scale, self.lora_b)

    def merged(self) -> Tensor:
        """The weight with its adapter added in."""
        if self.lora_a is None or self.lora_b is None:
            return self.weight
        return merged(self.weight, self.lora_a, self.lora_b, self.lora_scale)


class Embedding(nn.Module):
    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        self.weight = empty(vocab_size, width)
        self.padding_id: int | None = None  # its row learns nothing from being looked up

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight, self.padding_id)


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor, keys: Tensor | None) -> Tensor:
        return dropout(x, self.rate, keys)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = empty(width), eps
        self.feeds_products = False  # then it gives their type at once

    @property
    def gain(self) -> Tensor:
        return self.weight

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x.float(), self.gain, self.eps, product_type(x) if self.feeds_products else x.dtype)


class OffsetRMSNorm(RMSNorm):
    @property
    def gain(self) -> Tensor:
        return 1 + self.weight


class LayerNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = empty(width), empty(width), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.float(), self.weight.shape, self.weight, self.bias, self.eps).to(x.dtype)


def make_norm(spec: NormSpec, width: int) -> nn.Module:
    kinds = {"rms": RMSNorm, "rms_offset": OffsetRMSNorm, "layer": LayerNorm, "none": nn.Identity}
    return kinds[spec.kind](width, spec.eps)


class FeedForward(nn.Module):
    def __init__(self, spec: FeedForwardSpec, width: int) -> None:
        super().__init__()
        self.activation, self.dropout = spec.activation, Dropout(spec.dropout)
        self.gate = Linear(width, spec.size, spec.bias) if spec.gated else None
        self.up = Linear(width, spec.size, spec.bias)
        self.down = Linear(spec.size, width, spec.bias)

    def forward(self, x: Tensor, keys: Tensor | None = None) -> Tensor:
        activate = ACTIVATIONS[self.activation]
        if self.gate is None:
            hidden = activate(self.up(x))
        elif self.activation == "silu":
            hidden = swiglu(self.gate(x), self.up(x))
        else:
            hidden = activate(self.gate(x)) * self.up(x)
        return self.down(self.dropout(hidden, keys))


class SwiGLU(FeedForward):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(FeedForwardSpec(spec.ffn_size), spec.hidden_size)
