"""Grouped-query attention, causal unless there is a mask. Tensors are [rows, heads, positions, size]."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

from lehr.kernels.block_attention import block_attention
from lehr.kernels.masks import Mask, MaskInParts, TreeMask, causal_mask
from lehr.kernels.native import functions as native
from lehr.kernels.native.library import takes
from lehr.kernels.pointwise import soft_cap
from lehr.spec.attention import LONGEST_DENSE_MASK, UNFUSED_QUERIES

# Causal and in bf16 only. They take grouped heads as they are.
_FUSED = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
# Left to itself torch may take cuDNN, whose gradients under a mask are NaN at some lengths.
PORTABLE_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
MASKED_QUERIES = 1024  # at a time, where a row is too long for a dense mask


def plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | MaskInParts | None = None,
    drop: Callable[[Tensor], Tensor] | None = None,
    cap: float = 0.0,
) -> Tensor:
    """`drop` acts on the weights and `cap` on the scores, which no fused kernel shows."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    queries = q.shape[2]
    keys = k.shape[2]
    if isinstance(mask, MaskInParts):
        mask = mask.part(slice(keys - queries, keys), slice(0, keys), q.device)
    visible = causal_mask(queries, keys, q.device) if mask is None else mask
    weights = soft_cap(q @ k.mT / q.shape[-1] ** 0.5, cap).masked_fill(~visible, -torch.inf).softmax(-1)
    return (weights if drop is None else drop(weights)) @ v


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | None = None, kernel: str = "portable", cap: float = 0.0
) -> Tensor:
    if isinstance(mask, BlockMask):
        capped = (lambda score, row, head, query, key: soft_cap(score, cap)) if cap else None
        return flex_attention(q, k, v, capped, mask, enable_gqa=True)
    if isinstance(mask, MaskInParts):
        return _in_parts(q, k, v, mask, cap)
    queries = q.shape[2]
    keys = k.shape[2]
    is_native = not cap and queries == keys and takes(q, k, v) and q.shape[3] % native.HEAD_MULTIPLE == 0
    if is_native and (mask is None or isinstance(mask, TreeMask)):
        ends = None if mask is None else mask.ends
        return native.Attention.apply(*(x.transpose(1, 2) for x in (q, k, v)), ends).transpose(1, 2)
    if isinstance(mask, TreeMask):
        mask = mask.dense()
    if cap:
        return plain_attention(q, k, v, mask, cap=cap)
    on_cpu = _is_cpu(q.device)
    if on_cpu and q.dtype == torch.bfloat16 and queries > 1 and kernel not in _FUSED:
        return block_attention(q, k, v, mask)
    if mask is None and 1 < queries < keys:
        mask = causal_mask(queries, keys, q.device)
    is_causal = mask is None and queries > 1
    is_fused = kernel in _FUSED and is_causal and q.dtype == torch.bfloat16
    if not (on_cpu or is_fused) and k.shape[1] != q.shape[1]:
        # The GPU kernels for masks and fp32 take no grouped heads; torch would fall back to full scores.
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    backends = _FUSED[kernel] if is_fused else PORTABLE_BACKENDS
    with sdpa_kernel(backends) if is_fused or not on_cpu else nullcontext():
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=is_causal, enable_gqa=on_cpu or is_fused
        )


def _is_cpu(device: torch.device) -> bool:
    return device.type == "cpu"


def _in_parts(q: Tensor, k: Tensor, v: Tensor, mask: MaskInParts, cap: float) -> Tensor:
    """Memory is linear in the length: a part's mask and scores are made again for the backward pass."""

    def attend(queries: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
        own = slice(start, start + queries.shape[2])
        seen = mask.seen_by(own, k.shape[2])
        return attention(queries, k[:, :, seen], v[:, :, seen], mask.part(own, seen, k.device), cap=cap)

    parts = []
    for index, queries in enumerate(q.split(mask.queries_at_once, 2)):
        start = k.shape[2] - q.shape[2] + index * mask.queries_at_once
        if torch.is_grad_enabled():
            part = checkpoint(attend, queries, k, v, start, use_reentrant=False, preserve_rng_state=False)
        else:
            part = attend(queries, k, v, start)
        parts.append(part.transpose(1, 2))  # laid out as the next projection needs it
    return torch.cat(parts, 1).transpose(1, 2)


def queries_at_once(
    device: torch.device, head_dim: int, queries: int, is_masked: bool, is_capped: bool = False
) -> int | None:
    """None where attention can take them all."""
    if queries > 1 and (is_capped or not has_fused_kernel(device, head_dim, is_masked)):
        return UNFUSED_QUERIES
    keeps_mask = _is_cpu(device) and torch.is_grad_enabled()  # which is faster, and in the estimate
    return MASKED_QUERIES if is_masked and queries > LONGEST_DENSE_MASK and not keeps_mask else None


def has_fused_kernel(device: torch.device, head_dim: int, is_masked: bool) -> bool:
    """Without one torch keeps every head's scores: on Apple's GPUs, many Radeons, and for odd head sizes."""
    if device.type != "cuda":
        return device.type != "mps"
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else torch.float32
    return _cuda_has_kernel(device, dtype, head_dim, is_masked)


@cache
def _cuda_has_kernel(device: torch.device, dtype: torch.dtype, head_dim: int, is_masked: bool) -> bool:
    cuda = torch.backends.cuda
    x = torch.empty(1, 1, 8, head_dim, dtype=dtype, device=device, requires_grad=True)
    trial = cuda.SDPAParams(x, x, x, None, 0.0, True, False)
    return cuda.can_use_efficient_attention(trial) or (not is_masked and cuda.can_use_flash_attention(trial))
