"""Causal grouped-query attention. Tensors are [rows, heads, positions, head_dim].

Where there are fewer queries than keys, as when decoding with a cache, the queries are the last positions.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def causal_mask(queries: int, keys: int, device: torch.device) -> Tensor:
    """[queries, keys], true where a query may look."""
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)


def document_mask(documents: Tensor) -> Tensor:
    """[rows, 1, queries, keys] from each position's document number."""
    length = documents.shape[1]
    same_document = documents[:, None, :, None] == documents[:, None, None, :]
    return same_document & causal_mask(length, length, documents.device)


def plain_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    visible = causal_mask(q.shape[2], k.shape[2], q.device) if mask is None else mask
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    on_cpu = q.device.type == "cpu"
    if mask is None and 1 < queries < keys:
        mask = causal_mask(queries, keys, q.device)
    if on_cpu and q.dtype == torch.bfloat16 and keys <= 256:
        return _short_attention(q, k, v, mask)
    if not on_cpu and k.shape[1] != q.shape[1]:
        # The GPU kernels for masks and fp32 take no grouped heads; torch would fall back to full scores.
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    is_causal = mask is None and queries > 1
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=on_cpu)


def _short_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Two products and a softmax: on CPUs with bf16, torch's fused kernel is slower for short rows."""
    rows, heads, queries, head_dim = q.shape
    kv_heads, keys = k.shape[1:3]
    visible = causal_mask(queries, keys, q.device) if mask is None else mask
    grouped = (q * head_dim**-0.5).reshape(rows, kv_heads, -1, head_dim)
    scores = (grouped @ k.mT).view(rows, heads, queries, keys)
    weights = (scores + torch.where(visible, 0.0, -torch.inf).to(scores.dtype)).softmax(-1)
    return (weights.view(rows, kv_heads, -1, keys) @ v).view(q.shape)
