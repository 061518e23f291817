"""The stack: an embedding, blocks of a mixer and a feed-forward part, and a final norm.

`forward` stops before the head, so that the loss can be fused with it.
"""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from lehr.config import ModelSpec
from lehr.model.attention import Attention
from lehr.model.layers import Embedding, Linear, RMSNorm, SwiGLU
from lehr.model.layout import Layout

MIXERS = {"attention": Attention}


@dataclass
class Cache:
    """What generation keeps of the tokens so far. Each mixer decides what its entry holds."""

    mixers: list[Any]
    length: int = 0


class Block(nn.Module):
    def __init__(self, spec: ModelSpec, kind: str) -> None:
        super().__init__()
        self.mixer_norm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.mixer = MIXERS[kind](spec)
        self.ffn_norm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.ffn = SwiGLU(spec)

    def forward(self, x: Tensor, layout: Layout, cache: Any = None) -> Tensor:
        x = x + self.mixer(self.mixer_norm(x), layout, cache)
        return x + self.ffn(self.ffn_norm(x))


class Transformer(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.embedding = Embedding(spec.vocab_size, spec.hidden_size)
        self.blocks = nn.ModuleList(Block(spec, kind) for kind in spec.layer_kinds)
        self.norm = RMSNorm(spec.hidden_size, spec.norm_eps)
        # A tied model has no head at all, so there is no second copy that could come apart.
        self.head = None if spec.tie_embeddings else Linear(spec.hidden_size, spec.vocab_size)

    @property
    def head_weight(self) -> Tensor:
        return (self.head or self.embedding).weight

    def new_cache(self) -> Cache:
        return Cache([block.mixer.new_cache() for block in self.blocks if isinstance(block, Block)])

    def forward(self, ids: Tensor, starts: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        """Hidden states for [rows, length] ids. `starts` marks where isolated documents begin."""
        layout = Layout.of(self.spec, ids, starts, cache.length if cache else 0)
        x = self.embedding(ids)
        for index, block in enumerate(self.blocks):
            x = block(x, layout, cache.mixers[index] if cache else None)
        if cache:
            cache.length += ids.shape[1]
        return self.norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.head_weight)
