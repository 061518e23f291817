"""LoRA (Hu et al., 2021): a frozen matrix learns through two thin ones, whose product an export adds in."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.config.optimizer import Lora
from lehr.config.trainable import adapted
from lehr.kernels.adapted import adapted_linear
from lehr.kernels.frozen_products import Frozen
from lehr.kernels.grouped import grouped_linear
from lehr.kernels.native.library import takes
from lehr.model.experts import StackedLinear
from lehr.model.frozen import FrozenLinear
from lehr.model.layers import empty, extend, in_product_type
from lehr.model.lazy_weights import LazyWeights
from lehr.model.network import Network
from lehr.spec.model import ModelSpec


class Adapted(nn.Linear):
    """Extends any linear layer."""

    lora_a: Tensor
    lora_b: Tensor
    lora_scale: float

    @property
    def effective_weight(self) -> Tensor:
        return _merged(self.weight, self.lora_a, self.lora_b, self.lora_scale)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + F.linear(F.linear(x, self.lora_a) * self.lora_scale, self.lora_b)


class AdaptedFrozen(Adapted):
    """Extends lehr's own layer with a narrow weight."""

    frozen: Callable[[], Frozen]
    adds_bias: bool

    def forward(self, x: Tensor) -> Tensor:
        # Under tensor parallelism, a layer may hold more of the matrix than it acts as.
        if not takes(x) or self.frozen().shape != (len(self.lora_b), self.lora_a.shape[1]):
            return super().forward(x)
        y = adapted_linear(in_product_type(x), self.frozen(), self.lora_a, self.lora_b, self.lora_scale)
        return y + self.bias.to(y.dtype) if self.bias is not None and self.adds_bias else y


class AdaptedStack(StackedLinear):
    """Each expert has a pair of its own."""

    lora_a: Tensor
    lora_b: Tensor
    lora_scale: float

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        narrow = grouped_linear(x, self.lora_a, counts) * self.lora_scale
        return super().forward(x, counts) + grouped_linear(narrow, self.lora_b, counts)


class AdaptedTransposed(nn.Module):
    """Extends a layer whose weight is [inputs, outputs], as transformers' Conv1D. The pair lies likewise."""

    lora_a: Tensor
    lora_b: Tensor
    lora_scale: float

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + (x @ self.lora_b * self.lora_scale) @ self.lora_a


def add_adapters(model: Network, lora: Lora) -> None:
    names = set(adapted(lora, model.spec))
    parameters = model.spec.parameters()
    for name, layer in model.module.named_modules():
        if name in names:
            *experts, rows, columns = parameters[f"{name}.weight"].shape
            with next(layer.parameters()).device:
                lora_a = empty(*experts, lora.rank, columns)
                lora_b = empty(*experts, rows, lora.rank)
            extend(layer, _mixin_for(layer), lora_a=lora_a, lora_b=lora_b, lora_scale=lora.scale)


def _mixin_for(layer: nn.Module) -> type:
    if isinstance(layer, StackedLinear):
        return AdaptedStack
    if isinstance(layer, FrozenLinear):
        return AdaptedFrozen
    return Adapted if isinstance(layer, nn.Linear) else AdaptedTransposed


class MergedWeights(LazyWeights):
    """Those of the plain model that computes the same, each made when it is asked for."""

    def __init__(self, spec: ModelSpec, lora: Lora | None, fetch: Callable[[str], Tensor]) -> None:
        self._names = spec.parameters()
        self._fetch = fetch
        self._adapted = {f"{layer}.weight": layer for layer in adapted(lora, spec)}
        self._scale = lora.scale if lora else 0.0

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._adapted:
            return self._fetch(name)
        lora_a = self._fetch(f"{self._adapted[name]}.lora_a")
        lora_b = self._fetch(f"{self._adapted[name]}.lora_b")
        return _merged(self._fetch(name), lora_a, lora_b, self._scale)


def _merged(weight: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float) -> Tensor:
    add_product = torch.baddbmm if weight.dim() == 3 else torch.addmm
    return add_product(weight.to(lora_a.dtype), lora_b, lora_a, alpha=scale)
