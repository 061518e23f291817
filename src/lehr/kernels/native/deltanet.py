"""Gated DeltaNet's kernels as functions with gradients. Any sizes will do."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from lehr.kernels.native.library import call
from lehr.spec.deltanet import NATIVE_SPAN

UNIT = "deltanet"


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    starts: Tensor | None = None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As in `lehr.kernels.delta_rule`, for q, k and v of one type."""
    inputs = [x.contiguous() for x in (q, k, v, g.float(), beta.float())]
    starts = None if starts is None else starts.expand(v.shape[:2]).contiguous()
    state = None if state is None else state.float().contiguous()
    return _DeltaRule.apply(*inputs, starts, state, torch.is_grad_enabled())


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        starts: Tensor | None,
        first: Tensor | None,
        remembers: bool,
    ) -> tuple[Tensor, Tensor]:
        rows, length, heads, value_size = v.shape
        key_heads, key_size = k.shape[2:]
        errors = g.new_empty(rows, heads, length, value_size) if remembers else None
        states = (
            g.new_empty(rows, heads, -(-length // NATIVE_SPAN), value_size, key_size) if remembers else None
        )
        y = torch.empty_like(v)
        last = g.new_empty(rows, heads, key_size, value_size)
        ctx.sizes = (rows, length, key_heads, heads, key_size, value_size)
        saved = (q, k, v, g, beta, starts, errors, states)
        call("delta_rule", v.dtype, *ctx.sizes, *saved, first, y, last, unit=UNIT)
        ctx.save_for_backward(*saved)
        return y, last

    @staticmethod
    def backward(ctx: Any, dy: Tensor, d_last: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        rows, length, key_heads, heads, key_size, _ = ctx.sizes
        d_last = d_last.contiguous()
        dq, dk = (dy.new_empty(rows, length, key_heads, heads // key_heads, key_size) for _ in range(2))
        dv, dg, d_beta, d_first = (torch.empty_like(x) for x in (*saved[2:5], d_last))
        gradients = (dy.contiguous(), d_last, dq, dk, dv, dg, d_beta, d_first)
        call("delta_rule_backward", dy.dtype, *ctx.sizes, *saved, *gradients, unit=UNIT)
        dq, dk = (reduce(torch.add, x.unbind(3)) for x in (dq, dk))  # `sum` orders its terms by the threads
        return dq, dk, dv, dg, d_beta, None, d_first if ctx.needs_input_grad[6] else None, None


def activated_convolution(
    x: Tensor, weight: Tensor, positions: Tensor, head: int = 0, length: float = 1.0, eps: float = 0.0
) -> Tensor:
    """`convolve` and SiLU. Then each `head` channels are scaled to `length`, unless `head` is 0."""
    taps = weight[:, 0].T.flip(0).float().contiguous()
    # Whatever the positions say, nothing before a row is read.
    places = torch.minimum(positions, torch.arange(x.shape[1])).expand(x.shape[:2]).contiguous()
    return _ActivatedConvolution.apply(x.contiguous(), taps, places, head, float(length), float(eps))


class _ActivatedConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, places: Tensor, *scaling: float) -> Tensor:
        y = torch.empty_like(x)
        ctx.settings = (places.numel(), x.shape[2], len(taps), *scaling)
        call("activated_convolution", x.dtype, *ctx.settings, x, taps, places, y, unit=UNIT)
        ctx.save_for_backward(x, taps, places)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, taps, places = ctx.saved_tensors
        dx = torch.empty_like(x)
        d_taps = torch.empty_like(taps)
        tensors = (x, taps, places, dy.contiguous(), dx, d_taps)
        call("activated_convolution_backward", x.dtype, *ctx.settings, *tensors, unit=UNIT)
        return dx, d_taps, None, None, None, None


def gated_norm(x: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
    """RMSNorm of each head of x, times SiLU of `gate`, and in its shape."""
    return _GatedNorm.apply(x.contiguous(), gate.contiguous(), gain.float().contiguous(), float(eps))


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
        y = torch.empty_like(gate)
        ctx.settings = (x.numel() // len(gain), len(gain), eps)
        call("gated_norm", x.dtype, *ctx.settings, x, gate, gain, y, unit=UNIT)
        ctx.save_for_backward(x, gate, gain)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients = [torch.empty_like(x) for x in saved]
        call("gated_norm_backward", dy.dtype, *ctx.settings, *saved, dy.contiguous(), *gradients, unit=UNIT)
        return *gradients, None
