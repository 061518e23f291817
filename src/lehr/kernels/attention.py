"""Grouped-query attention, causal unless there is a mask. Tensors are [rows, heads, positions, size]."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from lehr.kernels.block_attention import block_attention
from lehr.kernels.masks import causal_mask
from lehr.kernels.native import functions as native
from lehr.kernels.native.library import takes

# Causal and in bf16 only. They take grouped heads as they are.
_FUSED = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    drop: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """`drop` acts on the weights, which no fused kernel shows."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    visible = causal_mask(q.shape[2], k.shape[2], q.device) if mask is None else mask
    weights = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~visible, -torch.inf).softmax(-1)
    return (weights if drop is None else drop(weights)) @ v


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | BlockMask | None = None, kernel: str = "portable"
) -> Tensor:
    if isinstance(mask, BlockMask):
        return flex_attention(q, k, v, block_mask=mask, enable_gqa=True)
    queries = q.shape[2]
    keys = k.shape[2]
    on_cpu = q.device.type == "cpu"
    if mask is None and queries == keys and takes(q, k, v) and q.shape[3] % native.HEAD_MULTIPLE == 0:
        return native.Attention.apply(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
    if on_cpu and q.dtype == torch.bfloat16 and queries > 1 and kernel not in _FUSED:
        return block_attention(q, k, v, mask)
    if mask is None and 1 < queries < keys:
        mask = causal_mask(queries, keys, q.device)
    is_causal = mask is None and queries > 1
    is_fused = kernel in _FUSED and is_causal and q.dtype == torch.bfloat16
    if not (on_cpu or is_fused) and k.shape[1] != q.shape[1]:
        # The GPU kernels for masks and fp32 take no grouped heads; torch would fall back to full scores.
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    with sdpa_kernel(_FUSED[kernel]) if is_fused else nullcontext():
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=is_causal, enable_gqa=on_cpu or is_fused
        )
