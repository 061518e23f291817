"""Products with a frozen matrix that is held in 16 bits or in NF4.

Where the product needs another type, the matrix is widened a slice at a time, in the forward pass and again
in the backward pass. Only what is held is saved between them.
"""

import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lehr.config.frozen import NF4_BLOCK
from lehr.kernels import nf4
from lehr.kernels.products import accumulate, product

# Weights that are wide at once. A CPU keeps room for them; a GPU wants few, large products.
CPU_SLICE = 2**22
GPU_SLICE = 2**26

_thread = threading.local()


class Frozen(NamedTuple):
    """A matrix, or a stack of them."""

    held: Tensor  # its values, or with `scales` its NF4 codes
    scales: Tensor | None
    shape: tuple[int, ...]

    @classmethod
    def of(cls, values: Tensor) -> "Frozen":
        return cls(values, None, tuple(values.shape))

    def widened(self, dtype: torch.dtype, room: Tensor | None = None) -> Tensor:
        """No copy, if that is its type. `room` is a flat tensor for the result."""
        if self.scales is not None:
            return nf4.dequantize(self.held, self.scales, self.shape, dtype, room)
        if room is None:
            return self.held.to(dtype)
        return room[: self.held.numel()].view(self.shape).copy_(self.held)

    def expert(self, index: int) -> "Frozen":
        """One matrix of a stack."""
        return Frozen(self.held[index], None if self.scales is None else self.scales[index], self.shape[1:])

    def slices(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """A matrix's rows, widened in turn. On a CPU each takes the place of the one before."""
        rows, columns = self.shape
        if self.held.dtype == dtype or not rows * columns:
            yield slice(0, rows), self.widened(dtype)
            return
        most = CPU_SLICE if self.held.is_cpu else GPU_SLICE
        size = max(1, most // columns // NF4_BLOCK) * NF4_BLOCK  # so it ends with a block
        room = _room(size * columns, dtype) if self.held.is_cpu else None
        for start in range(0, rows, size):
            own = slice(start, min(start + size, rows))
            yield own, self._rows(own).widened(dtype, room)

    def _rows(self, own: slice) -> "Frozen":
        columns = self.shape[1]
        shape = (own.stop - own.start, columns)
        if self.scales is None:
            return Frozen(self.held[own], None, shape)
        if columns % NF4_BLOCK:
            own = slice(own.start * columns // NF4_BLOCK, math.ceil(own.stop * columns / NF4_BLOCK))
        return Frozen(self.held[own], self.scales[own], shape)


def _room(count: int, dtype: torch.dtype) -> Tensor:
    """This thread's own. Activations would settle in what each slice had freed, and the heap would grow."""
    size = count * dtype.itemsize
    if not hasattr(_thread, "room") or len(_thread.room) < size:
        with torch.inference_mode(False):
            _thread.room = torch.empty(max(size, 4 * CPU_SLICE), dtype=torch.uint8, device="cpu")
    return _thread.room[:size].view(dtype)


def frozen_product(x: Tensor, matrix: Frozen, transposed: bool, counts: Tensor | None = None) -> Tensor:
    """`x @ matrix`, or `x @ matrix.T` as in a linear layer, in the type of `x` and with its gradient.

    For a stack, `x` has `counts[0]` rows for the first matrix, then those for the second, and so on.
    """
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y = _FrozenProduct.apply(rows, matrix.held, matrix.scales, matrix.shape, transposed, counts)
    return y.view(*x.shape[:-1], y.shape[1])


def times(x: Tensor, matrix: Frozen, transposed: bool, out: Tensor | None = None) -> Tensor:
    """The same for rows and one matrix, without a gradient. It may use `out`."""
    slices = matrix.slices(x.dtype)
    rows, wide = next(slices)
    if rows.stop == matrix.shape[0]:
        return product(x, wide.T if transposed else wide, out)
    if transposed:
        y = x.new_empty(len(x), matrix.shape[0]) if out is None else out
        y[:, rows] = product(x, wide.T)
        for rows, wide in slices:
            y[:, rows] = product(x, wide.T)
        return y
    total = product(x[:, rows], wide).float()
    for rows, wide in slices:
        total = accumulate(total, x[:, rows], wide)
    return total.to(x.dtype)


def _product(
    x: Tensor, held: Tensor, scales: Tensor | None, shape: list[int], transposed: bool, counts: Tensor | None
) -> Tensor:
    matrix = Frozen(held, scales, tuple(shape))
    if counts is None:
        return times(x, matrix, transposed)
    if not x.is_cpu or held.dtype == x.dtype:  # a GPU would wait for the counts
        stack = matrix.widened(x.dtype)
        return torch.ops.lehr.grouped_product(x, stack.mT if transposed else stack, counts)
    y = _product_shape(x, held, scales, shape, transposed, counts)
    sizes = counts.tolist()
    for index, (rows, out) in enumerate(zip(x.split(sizes), y.split(sizes), strict=True)):
        if len(rows):
            out.copy_(times(rows, matrix.expert(index), transposed))
    return y


def _product_shape(
    x: Tensor, held: Tensor, scales: Tensor | None, shape: list[int], transposed: bool, counts: Tensor | None
) -> Tensor:
    return x.new_empty(x.shape[0], shape[-2] if transposed else shape[-1])


def _multiply(x: Tensor, *operands: Any) -> Tensor:
    """As one operator, or a compiler would widen once and keep the result for the backward pass.

    On the meta device in its parts, so that their memory can be counted.
    """
    return _product(x, *operands) if x.is_meta else torch.ops.lehr.frozen_product(x, *operands)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        held: Tensor,
        scales: Tensor | None,
        shape: tuple[int, ...],
        transposed: bool,
        counts: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(held, scales, counts)
        ctx.shape = shape
        ctx.transposed = transposed
        return _multiply(x, held, scales, shape, transposed, counts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        held, scales, counts = ctx.saved_tensors
        by_input = _multiply(gradient, held, scales, ctx.shape, not ctx.transposed, counts)
        return by_input, None, None, None, None, None


torch.library.define(
    "lehr::frozen_product",
    "(Tensor x, Tensor held, Tensor? scales, int[] shape, bool transposed, Tensor? counts) -> Tensor",
)
torch.library.impl("lehr::frozen_product", "default", _product)
torch.library.register_fake("lehr::frozen_product", _product_shape)
