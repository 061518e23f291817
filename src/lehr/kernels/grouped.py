"""Grouped products: each run of rows is multiplied by its own matrix.

They are operators of lehr's own, so that a compiler sees the same shapes whatever the counts are. Within
them `F.grouped_mm` does what it can take, and a loop the rest. On CUDA the former has a kernel for bf16 on
Hopper and Blackwell (SM 90 and 100). In all other cases the host waits for the counts.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lehr.kernels.products import prefers_onednn, product

ALIGNMENT = 16  # bytes, of every row
MOST_GROUPS = 1023  # in CUDA's kernel
_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def plain_grouped_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    parts = zip(x.split(counts.tolist()), weight.unbind(), strict=True)
    return torch.cat([F.linear(rows, matrix) for rows, matrix in parts])


def grouped_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """`x` is [rows, inputs] and `weight` [groups, outputs, inputs]. `counts` add up to the rows.

    Autocast does not reach it: it computes in the type of `x`.
    """
    return torch.ops.lehr.grouped_product(x, weight.to(x.dtype).mT, counts)


def _product(x: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    """[rows, k] times [groups, k, n]."""
    x = x.contiguous()
    if _torch_takes(x, matrices, matrices.shape[2], counts):
        return F.grouped_mm(x, matrices, offs=counts.cumsum(0, dtype=torch.int32))
    result = _product_shape(x, matrices, counts)
    sizes = counts.tolist()
    for rows, matrix, out in zip(x.split(sizes), matrices, result.split(sizes), strict=True):
        out.copy_(product(rows, matrix, out))
    return result


def _outer(a: Tensor, b: Tensor, counts: Tensor) -> Tensor:
    """`a.T @ b` over the rows of each group."""
    a = a.contiguous()
    b = b.contiguous()
    if _torch_takes(a, b, b.shape[1], counts):
        result = F.grouped_mm(a.T, b, offs=counts.cumsum(0, dtype=torch.int32))
        # A GPU's kernel does not promise to write the matrix of a group without rows.
        return result if a.is_cpu else result.masked_fill_((counts == 0)[:, None, None], 0)
    result = _outer_shape(a, b, counts)
    sizes = counts.tolist()
    for left, right, out in zip(a.split(sizes), b.split(sizes), result, strict=True):
        out.copy_(product(left.T, right, out))
    return result


def _torch_takes(a: Tensor, b: Tensor, outputs: int, counts: Tensor) -> bool:
    """Nor would it pad the rows of its result."""
    if a.device.type not in ("cpu", "cuda") or a.dtype not in _TYPES or prefers_onednn(a):
        return False
    has_whole_rows = outputs * a.element_size() % ALIGNMENT == 0
    return len(a) > 0 and len(counts) <= MOST_GROUPS and has_whole_rows and _is_aligned(a) and _is_aligned(b)


def _is_aligned(x: Tensor) -> bool:
    inner, outer = sorted(x.stride()[-2:])
    return inner == 1 and outer * x.element_size() % ALIGNMENT == 0 and x.data_ptr() % ALIGNMENT == 0


def _product_shape(x: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], matrices.shape[2])


def _outer_shape(a: Tensor, b: Tensor, counts: Tensor) -> Tensor:
    return a.new_empty(counts.shape[0], a.shape[1], b.shape[1])


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    x, matrices, counts = inputs
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, matrices, counts)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    x, matrices, counts = ctx.saved_tensors
    operators = torch.ops.lehr
    by_input = operators.grouped_product(gradient, matrices.mT, counts) if ctx.needs_input_grad[0] else None
    # Transposed, so that it is laid out as the weight is.
    by_matrices = None if x is None else operators.grouped_outer(gradient, x, counts).mT
    return by_input, by_matrices, None


_SCHEMA = "(Tensor a, Tensor b, Tensor counts) -> Tensor"
torch.library.define("lehr::grouped_product", _SCHEMA)
torch.library.impl("lehr::grouped_product", "default", _product)
torch.library.register_fake("lehr::grouped_product", _product_shape)
torch.library.register_autograd("lehr::grouped_product", _gradients, setup_context=_remember)
torch.library.define("lehr::grouped_outer", _SCHEMA)
torch.library.impl("lehr::grouped_outer", "default", _outer)
torch.library.register_fake("lehr::grouped_outer", _outer_shape)
