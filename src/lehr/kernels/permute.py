"""Rows put into another order. The backward pass gathers too, where autograd's would add with atomics."""

from typing import Any

import torch
from torch import Tensor


def permuted(x: Tensor, order: Tensor, inverse: Tensor, copies: int = 1) -> Tensor:
    """`x.repeat_interleave(copies, 0)[order]`, where `inverse` undoes the permutation `order`."""
    return _Permuted.apply(x, order, inverse, copies)


class _Permuted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return x.index_select(0, order // copies)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (inverse,) = ctx.saved_tensors
        by_copy = gradient.index_select(0, inverse)
        by_row = by_copy if ctx.copies == 1 else by_copy.unflatten(0, (-1, ctx.copies)).sum(1)
        return by_row, None, None, None
