"""The gated delta rule by flash-linear-attention's chunked kernels, for a GPU.

Its function forbids compilation, and a block must be one graph, so here it is an operator. An operator can
keep no graph, so the backward pass calls the function again: only the inputs are held.
"""

from typing import Any

import torch
from torch import Tensor

from lehr.kernels.delta_rule import FORGOTTEN


def fla_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, starts: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`delta_rule`'s y from an empty state, with products in `dtype`."""
    served = v.shape[2] // k.shape[2]
    if served > 1:  # before 0.5, it would read past the key heads unchecked
        q, k = (x.repeat_interleave(served, 2) for x in (q, k))
    if starts is not None:  # its own `cu_seqlens` would make the host wait for the device in every layer
        g = g.masked_fill(starts[..., None], FORGOTTEN)
    return torch.ops.lehr.fla_delta_rule(q.to(dtype), k.to(dtype), v.to(dtype), g.float(), beta.to(dtype))


def _forward(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    with torch.autocast(v.device.type, enabled=False):
        y, _ = chunk_gated_delta_rule(q=q, k=k, v=v, g=g, beta=beta, scale=1.0)  # q is scaled already
    return y.contiguous()


def _backward(dy: Tensor, *inputs: Tensor) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        y = _forward(*leaves)
    return [gradient.contiguous() for gradient in torch.autograd.grad(y, leaves, dy)]


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
    return tuple(torch.ops.lehr.fla_delta_rule_backward(dy, *ctx.saved_tensors))


_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta"
torch.library.define("lehr::fla_delta_rule", f"({_INPUTS}) -> Tensor")
torch.library.impl("lehr::fla_delta_rule", "default", _forward)
torch.library.register_fake("lehr::fla_delta_rule", lambda q, k, v, *gates: v.new_empty(v.shape))
torch.library.register_autograd("lehr::fla_delta_rule", _gradients, setup_context=_remember)
torch.library.define("lehr::fla_delta_rule_backward", f"(Tensor dy, {_INPUTS}) -> Tensor[]")
torch.library.impl("lehr::fla_delta_rule_backward", "default", _backward)
torch.library.register_fake(
    "lehr::fla_delta_rule_backward", lambda dy, *xs: [x.new_empty(x.shape) for x in xs]
)
