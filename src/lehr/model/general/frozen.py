"""Layers of transformers that hold frozen weights in a narrow type. Their own code sees wide ones."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from lehr.kernels.frozen_products import frozen_product
from lehr.model.frozen import FrozenLinear, HoldsFrozen
from lehr.model.layers import in_product_type


def mixin_for(layer: nn.Module) -> type:
    if isinstance(layer, nn.Linear):
        return FrozenLinear
    if isinstance(layer, nn.Embedding):
        return FrozenTable
    return FrozenTransposed if type(layer).__name__ == "Conv1D" else Widened


class FrozenTransposed(HoldsFrozen):
    """Extends a layer whose weight is [inputs, outputs]."""

    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        y = frozen_product(in_product_type(x), self.frozen(), transposed=False)
        return y + self.bias.to(y.dtype)


class FrozenTable(HoldsFrozen):
    """Extends any embedding. Some scale the rows that they look up, by a number in the table's type."""

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        with _AsIfInFp32(self.frozen().held):
            return super().forward(*inputs, **keywords)


class _AsIfInFp32(TorchFunctionMode):
    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self._table = table

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not any(argument is self._table for argument in args):
            return result
        if isinstance(result, torch.dtype):
            return torch.float32
        return result.float() if isinstance(result, Tensor) else result


class Widened(HoldsFrozen):
    """Extends a layer that multiplies in a way of its own, as stacked experts do.

    Where its weights must be widened it runs again in the backward pass, so that they are not saved.
    """

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        dtype = in_product_type(next(self.parameters()).new_empty(0, dtype=torch.float32)).dtype
        if all(self.frozen(key).held.dtype == dtype for key in self.frozen_shapes):
            return super().forward(*inputs, **keywords)
        run = torch.compiler.disable(checkpoint) if torch.compiler.is_compiling() else checkpoint
        return run(self._widened, dtype, *inputs, use_reentrant=False, **keywords)

    def _widened(self, dtype: torch.dtype, *inputs: Any, **keywords: Any) -> Any:
        twin = copy.copy(self)
        vars(twin).update({key: self.frozen(key).widened(dtype) for key in self.frozen_shapes})
        return super(Widened, twin).forward(*inputs, **keywords)
