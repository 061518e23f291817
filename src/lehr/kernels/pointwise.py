"""RMSNorm, SwiGLU and rotary positions with their own backward passes, for CPUs that run uncompiled.

Autograd's version of each makes about twice the trips to memory. A compiler fuses the plain form itself.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lehr.kernels.native import functions as native
from lehr.kernels.native.library import takes
from lehr.kernels.recipe import made_by


def plain_rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, gain.shape, gain, eps)


def plain_rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns each pair of channel i and channel i + head_dim / 2. The first half of `sin` is negated."""
    first, second = x.chunk(2, -1)
    return (x * cos + torch.cat([second, first], -1) * sin).to(x.dtype)


def plain_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """Near x while that is small, and never past `cap`. A cap of 0 is none."""
    return (x / cap).tanh() * cap if cap else x


def rms_norm(x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype | None = None) -> Tensor:
    """With a result of type `dtype`."""
    if takes(x) and x.dtype == gain.dtype == torch.float32:
        return native.RMSNorm.apply(x, gain, eps, dtype or x.dtype)
    normed = _RMSNorm.apply(x, gain, eps) if _is_eager_cpu(x) else plain_rms_norm(x, gain, eps)
    return normed.to(dtype or x.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return made_by(native.SwiGLU.apply, gate, up) if takes(gate, up) else plain_swiglu(gate, up)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _Rotate.apply(x, cos, sin) if _is_eager_cpu(x) else plain_rotate(x, cos, sin)


def _is_eager_cpu(x: Tensor) -> bool:
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(gain)).add_(eps).rsqrt_()
        normed = x * scale
        ctx.save_for_backward(normed, scale, gain)
        return normed * gain

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        normed, scale, gain = ctx.saved_tensors
        product = gradient * normed
        gain_gradient = product.flatten(0, -2).sum(0)
        along = (product @ gain)[..., None]  # the part of the gradient that only changes the length
        x_gradient = torch.mul(gradient, gain, out=product).addcmul_(normed, along, value=-1 / len(gain))
        return x_gradient.mul_(scale), gain_gradient, None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(gradient, cos, sin, -1), None, None


def _turn(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    if takes(x) and cos.dtype == torch.float32 and cos.shape[1:] == (x.shape[1], 1, x.shape[3]):
        return native.turn(x, cos, sin, direction)
    half = x.shape[-1] // 2
    wide = x.float()
    turned = wide * cos
    turned[..., :half].addcmul_(wide[..., half:], sin[..., :half], value=direction)
    turned[..., half:].addcmul_(wide[..., :half], sin[..., half:], value=direction)
    return turned.to(x.dtype)
