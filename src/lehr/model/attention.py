"""Attention as a mixer: `forward(x, layout, cache)`, with a cache of its own making."""

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask

from lehr.config import ModelSpec
from lehr.kernels.attention import attention, plain_attention
from lehr.kernels.pointwise import rotate
from lehr.model.layers import Dropout, Linear, make_norm
from lehr.model.layout import Layout
from lehr.spec.attention import AttentionSpec


class KeyValueCache:
    """Keys and values so far, in buffers that double when they are full."""

    def __init__(self) -> None:
        self.length = 0
        self._buffers: list[Tensor] = []

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        start, end = self.length, self.length + keys.shape[2]
        if not self._buffers or end > self._buffers[0].shape[2]:
            grown = [keys.new_empty(*keys.shape[:2], 2 * end, keys.shape[3]) for _ in range(2)]
            for new, old in zip(grown, self._buffers, strict=False):
                new[:, :, :start] = old[:, :, :start]
            self._buffers = grown
        all_keys, all_values = (buffer[:, :, :end] for buffer in self._buffers)
        all_keys[:, :, start:], all_values[:, :, start:] = keys, values
        self.length = end
        return all_keys, all_values


class Attention(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int = 0) -> None:
        super().__init__()
        block, width = spec.block(layer), spec.hidden_size
        own = block.mixer
        assert isinstance(own, AttentionSpec)
        self.head_dim, self.dropout = own.head_dim, Dropout(own.dropout)
        self.q = Linear(width, own.heads * own.head_dim, own.bias)
        self.k = Linear(width, own.kv_heads * own.head_dim, own.bias)
        self.v = Linear(width, own.kv_heads * own.head_dim, own.bias)
        self.out = Linear(own.heads * own.head_dim, width, own.out_bias)
        self.gate = Linear(width, own.heads * own.head_dim, own.bias) if own.gate else None
        self.q_norm, self.k_norm = (make_norm(block.qk_norm, own.head_dim) for _ in "qk")

    def new_cache(self) -> KeyValueCache:
        return KeyValueCache()

    def forward(self, x: Tensor, layout: Layout, cache: KeyValueCache | None) -> Tensor:
        q, k, v = (project(x).unflatten(-1, (-1, self.head_dim)) for project in (self.q, self.k, self.v))
        mixed = self.attend(self.q_norm(q), self.k_norm(k), v, layout, cache).flatten(2)
        return self.out(mixed if self.gate is None else mixed * self.gate(x).sigmoid())

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, cache: KeyValueCache | None) -> Tensor:
        """All that looks across positions. Tensors are [rows, length, heads, head_dim]."""
        if layout.cos is not None and layout.sin is not None:
            q, k = _rotated(q, layout.cos, layout.sin), _rotated(k, layout.cos, layout.sin)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            k, v = cache.extend(k, v)
        if self.dropout.rate and layout.keys is not None:
            assert not isinstance(layout.mask, BlockMask)
            mixed = plain_attention(q, k, v, layout.mask, lambda weights: self.dropout(weights, layout.keys))
        else:
            mixed = attention(q, k, v, layout.mask, layout.kernels.attention or "portable")
        return mixed.transpose(1, 2)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """As many of a head's first channels as there are angles."""
    if (width := cos.shape[-1]) == x.shape[-1]:
        return rotate(x, cos, sin)
    turned, rest = x.split([width, x.shape[-1] - width], -1)
    return torch.cat([rotate(turned, cos, sin), rest], -1)
