"""lehr's products and attention for a CPU, inside the blocks of a model of transformers.

They stand in for two of torch's functions and compute the same, so no architecture needs to be known.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lehr.kernels.attention import attention
from lehr.kernels.native import library
from lehr.kernels.products import linear


class WithCpuKernels(nn.Module):
    """Extends a block, so that recomputing it takes the same kernels. Only training has them."""

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or not self._takes_kernels():
            return super().forward(*inputs, **keywords)
        with _Replacing():
            return super().forward(*inputs, **keywords)

    def _takes_kernels(self) -> bool:
        """An objective without dropout trains in the mode for evaluation."""
        return (self.training or library.is_in_use()) and next(self.parameters()).is_cpu


class _Replacing(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_product = input.ndim > 1 and weight.ndim == 2
    return linear(input, weight, bias) if is_product else F.linear(input, weight, bias)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    is_usual = query.ndim == 4 and key.shape == value.shape and query.shape[2] == key.shape[2]
    is_plain = is_causal if attn_mask is None else not is_causal and _shows_each_itself(attn_mask, query)
    if dropout_p or not (is_usual and is_plain):
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    size = query.shape[3]
    if scale is not None and scale != size**-0.5:
        query = query * (scale * size**0.5)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    return attention(query.to(dtype), key.to(dtype), value.to(dtype), attn_mask)


def _shows_each_itself(mask: Tensor, query: Tensor) -> bool:
    """Whether it is a mask like lehr's own, under which no query is left without a key."""
    length = query.shape[2]
    is_shared = mask.dtype == torch.bool and mask.shape[1:] == (1, length, length)
    return is_shared and bool(mask.diagonal(dim1=2, dim2=3).all())


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.linear: _linear,
    F.scaled_dot_product_attention: _attention,
}
