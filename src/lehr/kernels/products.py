"""Matrix products, and the joined weight of several.

On a CPU in fp32 torch leaves them to MKL, which does not use AVX-512 on AMD's processors. oneDNN, which torch
also ships, does, and is twice as fast there.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

USES_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
FEWEST_MULTIPLICATIONS = 2**23  # below this, its set-up takes more than it saves


def product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """`a @ b` for two matrices or two stacks of them, without a gradient. It may use `out`."""
    if not _pays(a, a.shape[-2] * a.shape[-1] * b.shape[-1]):
        return torch.matmul(a, b, out=out)
    if a.dim() == 3:
        return torch.stack([product(*pair) for pair in zip(a, b, strict=True)], out=out)
    if not a.is_contiguous() and a.numel() > b.numel() + len(a) * b.shape[1]:
        return _linear(b.T, a).T.contiguous()  # a transposed left side is copied, so the smaller goes there
    return _linear(a, b.T)


def add_product(c: Tensor, a: Tensor, b: Tensor, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
    """`torch.baddbmm`."""
    if not _pays(a, a.shape[-2] * a.shape[-1] * b.shape[-1]):
        return torch.baddbmm(c, a, b, beta=beta, alpha=alpha)
    return product(a, b).mul_(alpha).add_(c, alpha=beta)


def accumulate(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """`total += a @ b`, where `total` may be of a wider type."""
    if total is None:
        return product(a, b)
    if total.dtype == a.dtype and not _pays(a, a.numel() * b.shape[1]):
        return total.addmm_(a, b)
    return total.add_(product(a, b))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Outside training it is torch's own, so that logits round as they do in transformers."""
    pays = _pays(x, x.numel() * len(weight))
    if not pays or not torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    y = _Linear.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
    return y if bias is None else y + bias


def joined_weight(weights: list[Tensor], dtype: torch.dtype, made: Tensor | None = None) -> Tensor:
    """One below the other in that type, with their gradients. `made` may have those values already."""
    if made is not None and made.dtype == dtype:
        return _Made.apply(made, *weights)
    narrow = [weight.to(dtype) for weight in weights]
    return torch.cat(narrow) if len(narrow) > 1 else narrow[0]


def row_multiple(dtype: torch.dtype) -> int:
    """To which rows of any number are best filled up: oneDNN builds and keeps a kernel for each shape."""
    return 32 if USES_ONEDNN or dtype != torch.float32 else 1


def prefers_onednn(x: Tensor) -> bool:
    return USES_ONEDNN and x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling()


def _pays(x: Tensor, multiplications: int) -> bool:
    return prefers_onednn(x) and multiplications >= FEWEST_MULTIPLICATIONS


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    is_dense = weight.is_contiguous() or weight.T.is_contiguous()  # other strides get a reference kernel
    return torch.ops.mkldnn._linear_pointwise(
        x, weight if is_dense else weight.contiguous(), None, "none", [], ""
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return product(x, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        by_input = product(gradient, weight) if ctx.needs_input_grad[0] else None
        return by_input, None if x is None else product(gradient.T, x)


class _Made(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, made: Tensor, *weights: Tensor) -> Tensor:
        ctx.lengths = [len(weight) for weight in weights]
        ctx.dtype = weights[0].dtype
        return made.view_as(made)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(part.to(ctx.dtype) for part in gradient.split(ctx.lengths))
