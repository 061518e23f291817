"""The kernels as functions with gradients. Their callers in `lehr.kernels` say what each computes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lehr.kernels.native.library import call

GAIN_PARTS = 16
# As in attention.h.
ROW_TILE = 64
HEAD_MULTIPLE = 32


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        x = x.contiguous()
        gain = gain.contiguous()
        rows = x.numel() // len(gain)
        y = torch.empty_like(x, dtype=dtype)
        scales = x.new_empty(rows)
        call("rms_norm", dtype, rows, len(gain), float(eps), x, gain, y, scales)
        ctx.save_for_backward(x, gain, scales)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, gain, scales = ctx.saved_tensors
        dx = torch.empty_like(x)
        d_gains = x.new_zeros(GAIN_PARTS, len(gain))
        dy = dy.contiguous()
        rows = len(scales)
        call("rms_norm_backward", dy.dtype, rows, len(gain), GAIN_PARTS, dy, x, gain, scales, dx, d_gains)
        return dx, d_gains.sum(0), None, None


def turn(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    rows, length, heads, size = x.shape
    y = x.new_empty(x.shape)
    x, cos, sin = (tensor.contiguous() for tensor in (x, cos, sin))
    call("rotate", x.dtype, rows * length, cos.numel() // size, heads, size, float(direction), x, cos, sin, y)
    return y


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        gate = gate.contiguous()
        up = up.contiguous()
        y = up.new_empty(up.shape)
        call("swiglu", y.dtype, y.numel(), gate, up, y)
        ctx.save_for_backward(gate, up)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        d_gate = torch.empty_like(gate)
        d_up = torch.empty_like(up)
        call("swiglu_backward", dy.dtype, dy.numel(), dy.contiguous(), gate, up, d_gate, d_up)
        return d_gate, d_up


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Each row's loss. The logits become its gradient."""
    if len(targets) and not 0 <= int(targets.min()) <= int(targets.max()) < logits.shape[1]:
        raise IndexError("a target lies outside the vocabulary")
    losses = torch.empty(len(logits), 1)
    call("cross_entropy", logits.dtype, *logits.shape, logits, targets.long().contiguous(), losses)
    return losses


def divergence(
    student: Tensor, teacher: Tensor, reverse: bool, temperature: float, gradient: Tensor
) -> Tensor:
    """Each row's loss. It fills `gradient`, which may be `student`."""
    losses = torch.empty(len(student), 1)
    sizes = (*student.shape, teacher.shape[1], int(reverse))
    call(
        "divergence", student.dtype, *sizes, 1 / temperature, student, teacher.contiguous(), gradient, losses
    )
    return losses


def nf4_values(codes: Tensor, scales: Tensor, levels: Tensor, values: Tensor) -> None:
    """Fills `values`. They and the codes have a row for each block."""
    call("nf4_values", values.dtype, *values.shape, codes, scales, levels, values)


def orthogonalise(
    matrices: Tensor, dtype: torch.dtype, steps: int, most_joined: int, *constants: float
) -> None:
    """In place."""
    call("orthogonalise", dtype, *matrices.shape, steps, most_joined, *constants, matrices)


class Attention(torch.autograd.Function):
    """Of [rows, length, heads, size]. `ends` are those of a `TreeMask`."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ends: Tensor | None) -> Tensor:
        rows, length, heads, size = q.shape
        q, k, v = (x.contiguous() for x in (q, k, v))
        y = torch.empty_like(q)
        rest = -length % ROW_TILE
        totals = torch.empty(rows, heads, length + rest)
        if ends is not None:
            ends = F.pad(ends.int(), (0, rest), value=length + rest)
        call("attention", q.dtype, rows, length, heads, k.shape[2], size, q, k, v, ends, y, totals)
        ctx.save_for_backward(q, k, v, ends, y, totals)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        saved = ctx.saved_tensors
        q, k, *_ = saved
        rows, length, heads, size = q.shape
        kv_heads = k.shape[2]
        groups = kv_heads if rows * kv_heads % torch.get_num_threads() == 0 else heads  # work for all threads
        dq = torch.empty_like(q)
        dk, dv = q.new_empty(2, rows, length, groups, size)
        dy = dy.contiguous()
        call(
            "attention_backward", q.dtype, rows, length, heads, kv_heads, groups, size, dy, *saved, dq, dk, dv
        )
        if groups > kv_heads:
            dk, dv = (x.unflatten(2, (kv_heads, -1)).sum(3) for x in (dk, dv))
        return dq, dk, dv, None
