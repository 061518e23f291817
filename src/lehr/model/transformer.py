"""The stack: an embedding, blocks of a mixer and a feed-forward part, and a final norm.

`forward` stops before the head, so that the loss can be fused with it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from lehr.config import ModelSpec
from lehr.config.run import Kernels
from lehr.kernels.dropout import subkeys
from lehr.model.attention import Attention
from lehr.model.deltanet import DeltaNet
from lehr.model.layers import Dropout, Embedding, FeedForward, Linear, RMSNorm, empty, make_norm
from lehr.model.layout import Layout
from lehr.model.mamba import Mamba

MIXERS: dict[str, type[Attention | Mamba | DeltaNet]] = {
    "attention": Attention,
    "mamba": Mamba,
    "deltanet": DeltaNet,
}


@dataclass
class Cache:
    """What generation keeps of the tokens so far. Each mixer decides what its entry holds."""

    mixers: list[Any]
    length: int = 0


class Block(nn.Module):
    def __init__(self, spec: ModelSpec, kind: str, layer: int = 0) -> None:
        super().__init__()
        own, width = spec.block(layer), spec.hidden_size
        self.post_norm, self.residual, self.dropout = own.post_norm, own.residual, Dropout(own.dropout)
        self.mixer_norm = make_norm(own.norm, width)
        self.mixer = MIXERS[kind](spec, layer)
        self.ffn_norm = make_norm(own.norm, width) if own.ffn else None
        self.ffn = FeedForward(own.ffn, width) if own.ffn else None
        for norm in (self.mixer_norm, self.ffn_norm):
            if isinstance(norm, RMSNorm):
                norm.feeds_products = not own.post_norm

    def forward(self, x: Tensor, layout: Layout, cache: Any = None) -> Tensor:
        x = self._part(x, self.mixer_norm, lambda x: self.mixer(x, layout, cache), layout.keys_at(0))
        if (ffn := self.ffn) is None or self.ffn_norm is None:
            return x
        return self._part(x, self.ffn_norm, lambda x: ffn(x, layout.keys_at(1)), layout.keys_at(2))

    def _part(
        self, x: Tensor, norm: nn.Module, part: Callable[[Tensor], Tensor], keys: Tensor | None
    ) -> Tensor:
        change = self.dropout(part(x if self.post_norm else norm(x)), keys)
        x = x + change if self.residual else change.to(x.dtype)
        return norm(x) if self.post_norm else x


class Transformer(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec, self.kernels = spec, Kernels()
        self.embedding = Embedding(spec.vocab_size, spec.hidden_size)
        self.position_table = (
            Embedding(spec.position_table, spec.hidden_size) if spec.position_table else None
        )
        self.dropout = Dropout(spec.embedding_dropout)
        self.blocks = nn.ModuleList(Block(spec, kind, layer) for layer, kind in enumerate(spec.layer_kinds))
        self.norm = make_norm(spec.output_norm, spec.hidden_size)
        # A tied model has no head at all, so there is no second copy that could come apart.
        self.head = None if spec.tie_embeddings else Linear(spec.hidden_size, spec.vocab_size)
        self.head_bias = empty(spec.vocab_size) if spec.head_bias else None
        self._has_dropout = spec != spec.without_dropout()
        mixers = [block.mixer for block in spec.blocks]
        self._first_alike = [mixers.index(mixer) for mixer in mixers]

    @property
    def head_weight(self) -> Tensor:
        return (self.head or self.embedding).weight

    def new_cache(self) -> Cache:
        return Cache([block.mixer.new_cache() for block in self.blocks if isinstance(block, Block)])

    def forward(
        self,
        ids: Tensor,
        starts: Tensor | None = None,
        cache: Cache | None = None,
        keys: Tensor | None = None,
    ) -> Tensor:
        """Hidden states for [rows, length] ids.

        `starts` marks where isolated documents begin. `keys`, one for each row, turn dropout on and seed it.
        """
        layouts = self.layouts(ids, starts, keys, cache.length if cache else 0)
        x = self.embed(ids, layouts[0].positions, keys)
        for layer, block in enumerate(self.blocks):
            x = block(x, layouts[layer], cache.mixers[layer] if cache else None)
        if cache:
            cache.length += ids.shape[1]
        return self.norm(x)

    def layouts(
        self, ids: Tensor, starts: Tensor | None, keys: Tensor | None, offset: int = 0
    ) -> list[Layout]:
        """One for each layer."""
        made = {n: Layout.of(self.spec, ids, starts, offset, n, self.kernels) for n in set(self._first_alike)}
        layouts = [made[first] for first in self._first_alike]
        if keys is None or not self._has_dropout:
            return layouts
        return [replace(layout, keys=subkeys(keys, ~layer)) for layer, layout in enumerate(layouts)]

    def embed(self, ids: Tensor, positions: Tensor, keys: Tensor | None) -> Tensor:
        x, scale = self.embedding(ids), self.spec.embedding_scale
        x = x if scale == 1 else x * scale
        return self.dropout(x + self.position_table(positions) if self.position_table else x, keys)

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.head_weight, self.head_bias)
