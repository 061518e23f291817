"""A frozen linear layer and its adapter as one function, beside a CPU's native kernels.

The adapter's products are added in place, where autograd would make two more trips through the result and
one through the gradient. Of an input that has a `Recipe`, no copy is kept.
"""

from typing import Any

import torch
from torch import Tensor

from lehr.kernels.frozen_products import Frozen, times
from lehr.kernels.recipe import recipe_of


def adapted_linear(x: Tensor, matrix: Frozen, lora_a: Tensor, lora_b: Tensor, scale: float) -> Tensor:
    """`x @ (matrix + scale * lora_b @ lora_a).T`, in the type of `x`."""
    return _AdaptedLinear.apply(x, lora_a, lora_b, matrix, scale)


def _forward(
    x: Tensor, lora_a: Tensor, lora_b: Tensor, held: Tensor, scales: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """The result, and the thin product."""
    rows = x.flatten(0, -2)
    matrix = Frozen(held, scales, (len(lora_b), lora_a.shape[1]))
    thin = rows @ lora_a.to(x.dtype).T
    y = x.new_empty(*x.shape[:-1], len(lora_b))
    flat = y.view(len(rows), len(lora_b))
    flat.copy_(times(rows, matrix, transposed=True, out=flat))  # no copy where `out` was used
    flat.addmm_(thin, lora_b.to(x.dtype).T, alpha=scale)
    return y, thin


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, lora_a: Tensor, lora_b: Tensor, matrix: Frozen, scale: float) -> Tensor:
        y, thin = torch.ops.lehr.adapted_linear(x, lora_a, lora_b, matrix.held, matrix.scales, scale)
        recipe = recipe_of(x)
        ctx.save_for_backward(thin, lora_a, lora_b, matrix.held, matrix.scales, *recipe.inputs)
        ctx.make_input = recipe.make
        ctx.shape = matrix.shape
        ctx.scale = scale
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        thin, lora_a, lora_b, held, scales, *inputs = ctx.saved_tensors
        x = ctx.make_input(*inputs)
        rows = gradient.flatten(0, -2)
        by_thin = (rows @ lora_b.to(x.dtype)).mul_(ctx.scale)
        by_a = by_thin.T @ x.flatten(0, -2)
        by_b = (thin.T @ rows).mul_(ctx.scale).T  # twice as fast as with the large side transposed
        by_input = None
        if ctx.needs_input_grad[0]:
            by_rows = times(rows, Frozen(held, scales, ctx.shape), transposed=False)
            by_input = by_rows.addmm_(by_thin, lora_a.to(x.dtype)).view_as(x)
        return by_input, by_a, by_b, None, None


# As one operator, or selective recomputation would keep a product that is then changed in place.
torch.library.define(
    "lehr::adapted_linear",
    "(Tensor x, Tensor lora_a, Tensor lora_b, Tensor held, Tensor? scales, float scale) -> (Tensor, Tensor)",
)
torch.library.impl("lehr::adapted_linear", "cpu", _forward)
