"""Attention as a mixer: `forward(x, layout, cache)`, with a cache of its own making."""

from torch import Tensor, nn

from lehr.config import ModelSpec
from lehr.kernels.attention import attention
from lehr.kernels.pointwise import rotate
from lehr.model.layers import Linear, RMSNorm
from lehr.model.layout import Layout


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
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.head_dim = spec.head_dim
        self.q = Linear(spec.hidden_size, spec.heads * spec.head_dim)
        self.k = Linear(spec.hidden_size, spec.kv_heads * spec.head_dim)
        self.v = Linear(spec.hidden_size, spec.kv_heads * spec.head_dim)
        self.out = Linear(spec.heads * spec.head_dim, spec.hidden_size)
        self.q_norm = RMSNorm(spec.head_dim, spec.norm_eps) if spec.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(spec.head_dim, spec.norm_eps) if spec.qk_norm else nn.Identity()

    def new_cache(self) -> KeyValueCache:
        return KeyValueCache()

    def forward(self, x: Tensor, layout: Layout, cache: KeyValueCache | None) -> Tensor:
        q, k, v = (project(x).unflatten(-1, (-1, self.head_dim)) for project in (self.q, self.k, self.v))
        q = rotate(self.q_norm(q), layout.cos, layout.sin)
        k = rotate(self.k_norm(k), layout.cos, layout.sin)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            k, v = cache.extend(k, v)
        return self.out(attention(q, k, v, layout.mask).transpose(1, 2).flatten(2))
