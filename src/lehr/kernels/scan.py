"""Mamba's selective scan: h[t] = exp(delta[t] A) h[t - 1] + delta[t] u[t] B[t], and y[t] = h[t] · C[t].

u and delta are [rows, length, channels], B and C [rows, length, state], and A [channels, state]. The state
is cleared where `starts` is true. The fast paths work in chunks of time and keep only the state before each
chunk, from which the backward pass recomputes the rest. They are one operator, which a compiler leaves alone.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lehr.kernels import portable_scan
from lehr.kernels.native import scan as native_scan
from lehr.kernels.native.library import takes


def plain_scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, starts: Tensor | None = None
) -> Tensor:
    h = A.new_zeros(len(u), *A.shape)
    ys = []
    for t in range(u.shape[1]):
        if starts is not None:
            h = h * ~starts[:, t, None, None]
        h = (delta[:, t, :, None] * A).exp() * h + (delta * u)[:, t, :, None] * B[:, t, None, :]
        ys.append((h * C[:, t, None, :]).sum(-1))
    return torch.stack(ys, 1)


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    starts: Tensor | None = None,
    path: str = "portable",
) -> Tensor:
    """In fp32, with a result of u's type."""
    if path == "portable" and takes(u) and u.shape[2] % native_scan.CHANNELS == 0:
        path = "native"
    return torch.ops.lehr.scan(u, delta, A, B, C, starts, path)[0]


def _path(name: str) -> ModuleType:
    if name == "triton":
        from lehr.kernels import triton_scan

        return triton_scan
    return native_scan if name == "native" else portable_scan


def _forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    """y, and the state before each chunk as [rows, chunks, state, channels]."""
    return _path(inputs[-1]).forward(*inputs[:-1])


def _backward(dy: Tensor, states: Tensor, *inputs: Any) -> list[Tensor]:
    gradients = _path(inputs[-1]).backward(dy, states, *inputs[:-1])
    return [g.to(x.dtype).contiguous() for g, x in zip(gradients, inputs[:5], strict=True)]


def _forward_shapes(u: Tensor, delta: Tensor, A: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    rows, length, channels = u.shape
    chunks = -(-length // _path(rest[-1]).chunk_length(rows, A.numel()))
    return u.new_empty(u.shape), A.new_empty(rows, chunks, A.shape[1], channels)


def _backward_shapes(dy: Tensor, states: Tensor, *inputs: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs[:5]]


def _remember(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:-1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.path = inputs[-1]


def _gradients(ctx: Any, dy: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return *torch.ops.lehr.scan_backward(dy, *ctx.saved_tensors, ctx.path), None, None


# `torch.library.custom_op` is shorter, but its first call imports the whole compiler stack.
_INPUTS = "Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor? starts, str path"
torch.library.define("lehr::scan", f"({_INPUTS}) -> (Tensor, Tensor)")
torch.library.impl("lehr::scan", "default", _forward)
torch.library.register_fake("lehr::scan", _forward_shapes)
torch.library.register_autograd("lehr::scan", _gradients, setup_context=_remember)
torch.library.define("lehr::scan_backward", f"(Tensor dy, Tensor states, {_INPUTS}) -> Tensor[]")
torch.library.impl("lehr::scan_backward", "default", _backward)
torch.library.register_fake("lehr::scan_backward", _backward_shapes)
