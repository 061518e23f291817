"""Attention as a mixer: `forward(x, sequence, cache)`, with a cache of its own making."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask

from lehr.kernels.attention import attention, plain_attention
from lehr.kernels.masks import TreeMask
from lehr.kernels.pointwise import rotate
from lehr.model.layers import Dropout, Linear, Projecting, add_parts
from lehr.model.sequence import SequenceInfo
from lehr.spec.attention import AttentionSpec
from lehr.spec.layer import Surroundings


class KeyValueCache:
    """Keys and values so far, in buffers that double when they are full."""

    def __init__(self) -> None:
        self.length = 0
        self._buffers: list[Tensor] = []

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        start = self.length
        end = start + keys.shape[2]
        if not self._buffers or end > self._buffers[0].shape[2]:
            grown = [keys.new_empty(*keys.shape[:2], 2 * end, keys.shape[3]) for _ in range(2)]
            for new, old in zip(grown, self._buffers, strict=False):
                new[:, :, :start] = old[:, :, :start]
            self._buffers = grown
        all_keys, all_values = (buffer[:, :, :end] for buffer in self._buffers)
        all_keys[:, :, start:] = keys
        all_values[:, :, start:] = values
        self.length = end
        return all_keys, all_values

    def keep(self, rows: Tensor) -> None:
        self._buffers = [buffer[rows] for buffer in self._buffers]


class Attention(Projecting):
    q: Linear
    k: Linear
    v: Linear
    out: Linear
    q_norm: nn.Module
    k_norm: nn.Module

    def __init__(self, spec: AttentionSpec, around: Surroundings) -> None:
        super().__init__()
        self.head_dim = spec.head_dim
        self.norm_across_heads = spec.norm_across_heads
        self.query_scale = spec.scale and spec.scale * spec.head_dim**0.5  # every kernel has the usual scale
        self.cap = spec.cap
        self.dropout = Dropout(spec.dropout)
        self.gate: Linear | None = None
        add_parts(self, spec.parts(around))

    @property
    def projections(self) -> list[Linear]:
        return [self.q, self.k, self.v]

    def new_cache(self) -> KeyValueCache:
        return KeyValueCache()

    def forward(self, x: Tensor, sequence: SequenceInfo, cache: KeyValueCache | None) -> Tensor:
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in self.project(x))
        v = v.contiguous()  # as a view of a joined product, it would keep all of that for the backward pass
        q, k = self.normalise(q, k)
        if self.query_scale:
            q = q * self.query_scale
        mixed = self.attend(q, k, v, sequence, cache).flatten(2)
        if self.gate is not None:
            mixed = mixed * self.gate(x).sigmoid()
        return self.out(mixed)

    def normalise(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Tensors are [rows, length, heads, head_dim]."""
        if self.norm_across_heads:
            return self.q_norm(q.flatten(2)).view_as(q), self.k_norm(k.flatten(2)).view_as(k)
        return self.q_norm(q), self.k_norm(k)

    def positioned(self, q: Tensor, k: Tensor, sequence: SequenceInfo) -> tuple[Tensor, Tensor]:
        if sequence.cos is not None and sequence.sin is not None:
            q = _rotated(q, sequence.cos, sequence.sin)
            k = _rotated(k, sequence.cos, sequence.sin)
        if sequence.query_factors is not None:
            q = (q * sequence.query_factors).to(q.dtype)
        return q, k

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, sequence: SequenceInfo, cache: KeyValueCache | None
    ) -> Tensor:
        """All that looks across positions. Tensors are [rows, length, heads, head_dim]."""
        q, k = self.positioned(q, k, sequence)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if cache is not None:
            k, v = cache.extend(k, v)
        mask = sequence.mask
        if self.dropout.rate and sequence.keys is not None and not isinstance(mask, BlockMask | TreeMask):
            mixed = plain_attention(q, k, v, mask, partial(self.dropout, keys=sequence.keys), self.cap)
        else:
            mixed = attention(q, k, v, mask, sequence.kernels.attention or "portable", self.cap)
        return mixed.transpose(1, 2)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """As many of a head's first channels as there are angles."""
    width = cos.shape[-1]
    if width == x.shape[-1]:
        return rotate(x, cos, sin)
    turned, rest = x.split([width, x.shape[-1] - width], -1)
    return torch.cat([rotate(turned, cos, sin), rest], -1)
