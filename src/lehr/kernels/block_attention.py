"""Attention for CPUs in bf16, a block of queries at a time: two products and a softmax.

torch's fused kernel is three times slower there. A block takes only the keys that it may see. Short rows keep
their weights for the backward pass and long ones make them again, so memory is linear in the length.
It is one operator, which a compiler leaves alone.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

BLOCK = 128
MOST_KEYS_KEPT = 512


def block_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    return torch.ops.lehr.attention(q, k, v, mask)[0]


def _keeps_weights(k: Tensor, mask: Tensor | None) -> bool:
    return mask is None and k.shape[2] <= MOST_KEYS_KEPT


def _blocks(queries: int, keys: int, mask: Tensor | None) -> Iterator[tuple[slice, slice]]:
    """Queries, and the keys that some of them see."""
    for start in range(0, queries, BLOCK):
        own = slice(start, min(queries, start + BLOCK))
        if mask is None:
            yield own, slice(0, keys - queries + own.stop)
        else:  # in whole blocks, because each new shape costs oneDNN a kernel
            seen = mask[..., own, :].flatten(0, -2).view(torch.uint8).amax(0).nonzero() // BLOCK
            yield own, slice(int(seen[0]) * BLOCK, min(keys, (int(seen[-1]) + 1) * BLOCK))


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """The heads that share a key become rows of one matrix."""
    return x.reshape(len(x), kv_heads, -1, x.shape[-1])


def _weights(q: Tensor, k: Tensor, mask: Tensor | None, own: slice, seen: slice) -> Tensor:
    count = own.stop - own.start
    scores = q @ k[:, :, seen].mT
    by_head = scores.view(len(q), -1, count, scores.shape[-1])
    if mask is None:
        by_head[..., -count:].add_(q.new_full((count, count), -torch.inf).triu_(1))
    else:
        by_head.add_(torch.where(mask[..., own, seen], q.new_zeros(()), -torch.inf))
    return torch.softmax(scores, -1, out=scores)


def _by_position(x: Tensor) -> Tensor:
    """Empty, and laid out as the projections on either side are."""
    rows, heads, length, size = x.shape
    return x.new_empty(rows, length, heads, size).transpose(1, 2)


def _forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> list[Tensor]:
    """The result, and any weights that are kept."""
    mixed = _by_position(q)
    kept = []
    k = k.contiguous() * q.shape[-1] ** -0.5
    v = v.contiguous()
    for own, seen in _blocks(q.shape[2], k.shape[2], mask):
        weights = _weights(_grouped(q[:, :, own], k.shape[1]), k, mask, own, seen)
        mixed[:, :, own] = (weights @ v[:, :, seen]).view_as(q[:, :, own])
        if _keeps_weights(k, mask):
            kept.append(weights)
    return [mixed, *kept]


def _backward(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kept: list[Tensor]
) -> list[Tensor]:
    scale = q.shape[-1] ** -0.5
    dq = _by_position(q)
    dk = _by_position(k)
    dv = _by_position(v)
    k = k.contiguous() * scale
    v = v.contiguous()
    sums = k.new_zeros(2, *k.shape, dtype=k.dtype if kept else torch.float32)  # bf16 will do for a few terms
    for index, (own, seen) in enumerate(_blocks(q.shape[2], k.shape[2], mask)):
        queries = _grouped(q[:, :, own], k.shape[1])
        outer = _grouped(gradient[:, :, own], k.shape[1])
        weights = kept[index] if kept else _weights(queries, k, mask, own, seen)
        by_score = torch._softmax_backward_data(outer @ v[:, :, seen].mT, weights, -1, weights.dtype)
        dq[:, :, own] = (by_score @ k[:, :, seen]).view_as(q[:, :, own])
        sums[0, :, :, seen].add_(by_score.mT @ queries, alpha=scale)
        sums[1, :, :, seen].add_(weights.mT @ outer)
    return [dq, dk.copy_(sums[0]), dv.copy_(sums[1])]


def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> list[Tensor]:
    blocks = _blocks(q.shape[2], k.shape[2], None) if _keeps_weights(k, mask) else ()
    rows, kv_heads = k.shape[:2]
    group = q.shape[1] // kv_heads
    kept = [q.new_empty(rows, kv_heads, group * (own.stop - own.start), seen.stop) for own, seen in blocks]
    return [_by_position(q), *kept]


def _backward_shapes(gradient: Tensor, *inputs: Any) -> list[Tensor]:
    return [_by_position(x) for x in inputs[:3]]


def _remember(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    q, k, v, mask, *kept = ctx.saved_tensors
    return *torch.ops.lehr.attention_backward(gradients[0], q, k, v, mask, kept), None


_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? mask"
torch.library.define("lehr::attention", f"({_INPUTS}) -> Tensor[]")
torch.library.impl("lehr::attention", "cpu", _forward)
torch.library.register_fake("lehr::attention", _forward_shapes)
torch.library.register_autograd("lehr::attention", _gradients, setup_context=_remember)
torch.library.define("lehr::attention_backward", f"(Tensor gradient, {_INPUTS}, Tensor[] kept) -> Tensor[]")
torch.library.impl("lehr::attention_backward", "cpu", _backward)
torch.library.register_fake("lehr::attention_backward", _backward_shapes)
