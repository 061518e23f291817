"""The stack: an embedding, blocks of a mixer and a feed-forward layer, and a final norm.

The one forward pass runs over a range of layers: all of them, or a pipeline's stage.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lehr.kernels.dropout import subkeys
from lehr.model.attention import Attention
from lehr.model.bigrams import bigram_rows
from lehr.model.custom import CustomFeedForward, CustomMixer, build_layer
from lehr.model.deltanet import DeltaNet
from lehr.model.experts import Mixture
from lehr.model.layers import Dropout, Embedding, Linear, RMSNorm, empty, make_norm
from lehr.model.mamba import Mamba
from lehr.model.mlp import FeedForward
from lehr.model.network import Cache, Network
from lehr.model.prefixes import PrefixTree
from lehr.model.routing import Tally
from lehr.model.sequence import SequenceInfo
from lehr.plugins import NO_PLUGINS, Plugins
from lehr.spec.attention import AttentionSpec
from lehr.spec.block import BlockSpec
from lehr.spec.custom import CustomLayerSpec, CustomMixerSpec
from lehr.spec.deltanet import DeltaNetSpec
from lehr.spec.experts import ExpertsSpec
from lehr.spec.layer import LayerSpec, Surroundings
from lehr.spec.mamba import MambaSpec
from lehr.spec.mlp import FeedForwardSpec
from lehr.spec.model import ModelSpec
from lehr.spec.norm import NO_NORM

MODULES: dict[type[LayerSpec], Callable[[Any, Surroundings], nn.Module]] = {
    AttentionSpec: Attention,
    MambaSpec: Mamba,
    DeltaNetSpec: DeltaNet,
    FeedForwardSpec: FeedForward,
    ExpertsSpec: Mixture,
}


class Block(nn.Module):
    # The engine may set it for the time of a step. The stream is only stored so: layers get it in fp32.
    stream_type: torch.dtype | None = None

    def __init__(self, spec: BlockSpec, width: int, plugins: Plugins, seed: str) -> None:
        """`seed` is for layers that draw their own initial weights."""
        super().__init__()
        around = spec.surroundings(width)
        self.post_norm = spec.post_norm
        self.residual = spec.residual
        self.residual_scale = spec.residual_scale
        self.dropout = Dropout(spec.dropout)
        self.mixer_norm = make_norm(spec.stream_norm, width)
        self.mixer: Any = _layer(spec.mixer, around, plugins, f"{seed}.mixer")
        self.mixer_out_norm = make_norm(spec.output_norm, width)
        self.ffn_norm = make_norm(spec.stream_norm, width) if spec.ffn else None
        self.ffn = _layer(spec.ffn, around, plugins, f"{seed}.ffn") if spec.ffn else None
        self.ffn_out_norm = make_norm(spec.output_norm if spec.ffn else NO_NORM, width)
        # A router takes its input in fp32.
        for norm in (self.mixer_norm, None if isinstance(self.ffn, Mixture) else self.ffn_norm):
            if isinstance(norm, RMSNorm):
                norm.feeds_products = not spec.post_norm

    def forward(self, x: Tensor, sequence: SequenceInfo, cache: Any = None) -> Tensor:
        mix = partial(self.mixer, sequence=sequence, cache=cache)
        x = self._apply_layer(x, self.mixer_norm, mix, self.mixer_out_norm, sequence.keys_at(0))
        if self.ffn is None or self.ffn_norm is None:
            return x
        if isinstance(self.ffn, Mixture):
            feed_forward = partial(self.ffn, sequence=sequence)
        else:
            feed_forward = partial(self.ffn, keys=sequence.keys_at(1))
        return self._apply_layer(x, self.ffn_norm, feed_forward, self.ffn_out_norm, sequence.keys_at(2))

    def _apply_layer(
        self,
        x: Tensor,
        norm: nn.Module,
        layer: Callable[[Tensor], Tensor],
        out_norm: nn.Module,
        keys: Tensor | None,
    ) -> Tensor:
        wide = x.float() if self.stream_type else x
        change = self.dropout(out_norm(layer(wide if self.post_norm else norm(wide))), keys)
        if self.residual_scale != 1:
            change = change * self.residual_scale
        if self.post_norm:
            return norm(wide + change if self.residual else change.to(wide.dtype)).to(x.dtype)
        return (x + change if self.residual else change).to(x.dtype)


def _layer(spec: LayerSpec, around: Surroundings, plugins: Plugins, seed: str) -> nn.Module:
    if not isinstance(spec, CustomLayerSpec):
        return MODULES[type(spec)](spec, around)
    module = build_layer(spec, around.width, plugins, seed)
    return CustomMixer(module) if isinstance(spec, CustomMixerSpec) else CustomFeedForward(module)


class Transformer(Network):
    embedding: Embedding
    norm: nn.Module
    stream_type: torch.dtype | None = None  # as its blocks'

    def __init__(
        self, spec: ModelSpec, layers: range | None = None, plugins: Plugins = NO_PLUGINS, seed: int = 0
    ) -> None:
        """With `layers`, it has only what that stage needs, under the names of the whole model."""
        super().__init__(spec)
        width = spec.hidden_size
        self.layers = layers or range(spec.layers)
        self.is_first = self.layers.start == 0
        self.is_last = self.layers.stop == spec.layers
        self.position_table: Embedding | None = None
        self.bigram_table: Embedding | None = None
        self.head: Linear | None = None  # a tied model has none, so no second copy can come apart
        self.head_bias = None

        if self.is_first or (self.is_last and spec.tie_embeddings):
            self.embedding = Embedding(spec.vocab_size, width)
        if self.is_first and spec.position_table:
            self.position_table = Embedding(spec.position_table, width)
        if self.is_first and spec.bigram_table:
            self.bigram_table = Embedding(spec.bigram_table, width)
        self.dropout = Dropout(spec.embedding_dropout)
        self.blocks = nn.ModuleList(nn.Identity() for _ in range(spec.layers))  # keep the others' places
        for layer in self.layers:
            self.blocks[layer] = Block(spec.block(layer), width, plugins, f"{seed}/blocks.{layer}")
        if self.is_last:
            self.norm = make_norm(spec.output_norm, width)
        if self.is_last and not spec.tie_embeddings:
            self.head = Linear(width, spec.vocab_size, bias=False)
        if self.is_last and spec.head_bias:
            self.head_bias = empty(spec.vocab_size)

        self._rope_switches = spec.rope_switches
        self._has_dropout = spec != spec.without_dropout()
        mixers = [block.mixer for block in spec.blocks]
        self._first_alike = {layer: mixers.index(mixers[layer]) for layer in self.layers}

    @property
    def head_weight(self) -> Tensor:
        return (self.head or self.embedding).weight

    def own_blocks(self) -> list[Block]:
        return [block for block in self.blocks if isinstance(block, Block)]

    def new_cache(self) -> Cache:
        return Cache([block.mixer.new_cache() for block in self.own_blocks()])

    def forward(
        self,
        ids: Tensor,
        starts: Tensor | None = None,
        cache: Cache | None = None,
        keys: Tensor | None = None,
        hidden: Tensor | None = None,
        counted: Tensor | None = None,
        tallies: Mapping[int, Tally] | None = None,
    ) -> Tensor:
        """`counted` marks the tokens that are no padding. Routers count them into `tallies`, by layer."""
        last = cache.last if cache else None
        if cache:
            cache.last = ids[:, -1:]
        if cache and self._rope_switches:
            cache.ids = ids if cache.ids is None else torch.cat([cache.ids, ids], 1)
            if any(0 < cache.length <= switch < cache.ids.shape[1] for switch in self._rope_switches):
                return self._read_again(cache.ids, cache)[:, -ids.shape[1] :]
        sequences = self.layouts(ids, starts, keys, cache.length if cache else 0)
        if counted is not None and tallies:
            counted = self.own_positions(counted)
            sequences = [
                replace(sequence, counted=counted, tally=tallies[layer]) if layer in tallies else sequence
                for layer, sequence in zip(self.layers, sequences, strict=True)
            ]
        x = self.embed(ids, sequences[0].positions, keys, last) if hidden is None else hidden
        x = x.to(self.stream_type or x.dtype)
        for layer, sequence in zip(self.layers, sequences, strict=True):
            x = self.blocks[layer](x, sequence, cache.mixers[layer] if cache else None)
        x = x.float() if self.stream_type else x
        if cache:
            cache.length += ids.shape[1]
        return self.normalise(x) if self.is_last else x

    def forward_tree(self, tree: PrefixTree) -> Tensor:
        """The same hidden states at the targets' positions, for a whole model that `can_share_prefixes`."""
        sequences = {mixer: SequenceInfo.of_tree(mixer, tree) for mixer in set(self.spec.attentions)}
        x = self.embed(tree.ids, tree.positions, None)
        x = x.to(self.stream_type or x.dtype)
        for block, mixer in zip(self.blocks, self.spec.attentions, strict=True):
            x = block(x, sequences[mixer])
        return tree.in_rows(self.normalise(x.float() if self.stream_type else x))

    def _read_again(self, ids: Tensor, cache: Cache) -> Tensor:
        """Past LongRoPE's switch, nothing that the cache holds is right any more."""
        fresh = self.new_cache()
        hidden = self.forward(ids, cache=fresh)
        cache.mixers = fresh.mixers
        cache.length = fresh.length
        return hidden

    def layouts(
        self, ids: Tensor, starts: Tensor | None, keys: Tensor | None, offset: int = 0
    ) -> list[SequenceInfo]:
        """One for each of its layers."""
        made = {
            layer: SequenceInfo.of(self.spec, ids, starts, offset, layer, self.kernels)
            for layer in set(self._first_alike.values())
        }
        if keys is None or not self._has_dropout:
            return [made[first] for first in self._first_alike.values()]
        return [
            replace(made[first], keys=subkeys(keys, ~layer)) for layer, first in self._first_alike.items()
        ]

    def own_positions(self, x: Tensor) -> Tensor:
        """Those that this rank has between layers."""
        return x

    def own_ids(self, ids: Tensor) -> Tensor:
        """Those that this rank looks up in its part of the embedding."""
        return ids

    def embed(
        self, ids: Tensor, positions: Tensor, keys: Tensor | None, last: Tensor | None = None
    ) -> Tensor:
        """`last` has each row's token before these."""
        x = self.embedding(self.own_ids(ids))
        if self.kernels.residual == "bf16":  # then FSDP gathers the tables in that type
            x = x.float()
        if self.spec.embedding_scale != 1:
            x = x * self.spec.embedding_scale
        if self.position_table:
            x = x + self.position_table(self.own_positions(positions))
        if self.bigram_table:
            rows = bigram_rows(ids, positions, last, self.spec.bigram_table)
            x = x + self.bigram_table(self.own_positions(rows))
        return self.dropout(x, keys)

    def normalise(self, x: Tensor) -> Tensor:
        """What the head takes."""
        return self.norm(x)
