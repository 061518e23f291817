"""Tensor, context and expert parallelism: a model's layers are extended to do a part of the work.

Between layers, a row's positions are dealt out over the context axis, and each part again over the tensor
axis (sequence parallelism). What looks across positions gets all of them, for some heads or channels.
Every rank's work is its own, so a weight that several hold has a part of its gradient on each.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.config.optimizer import ZLoss
from lehr.config.sharding import Sharding, cut, extent
from lehr.distributed.axes import Axis, Groups
from lehr.distributed.experts import CompiledInParts, SplitMixture
from lehr.kernels.dropout import dropout
from lehr.kernels.head_loss import z_terms
from lehr.model.attention import Attention
from lehr.model.deltanet import DeltaNet
from lehr.model.experts import Mixture
from lehr.model.frozen import FrozenLinear
from lehr.model.layers import Dropout, Embedding, Linear, RMSNorm, extend
from lehr.model.mamba import Mamba
from lehr.model.mlp import FeedForward
from lehr.model.sequence import SequenceInfo
from lehr.model.transformer import Transformer
from lehr.spec.attention import AttentionSpec
from lehr.spec.custom import CustomFeedForwardSpec
from lehr.spec.deltanet import DeltaNetSpec
from lehr.spec.experts import ExpertsSpec
from lehr.spec.layer import LayerSpec
from lehr.spec.mamba import MambaSpec
from lehr.spec.mlp import FeedForwardSpec
from lehr.spec.model import EMBEDDING
from lehr.spec.parameters import BY_INPUTS


@dataclass(frozen=True)
class ModelAxes:
    tensor: Axis
    context: Axis
    both: Axis
    experts: Axis
    dtype: torch.dtype  # of products

    @classmethod
    def of(cls, groups: Groups, sharding: Sharding, dtype: torch.dtype) -> "ModelAxes":
        tensor = groups.axis("tensor")
        context = groups.axis("context")
        return cls(
            tensor, context, groups.axis("context", "tensor"), groups.axis(*sharding.expert_axes), dtype
        )

    def padded(self, x: Tensor, value: int = 0) -> Tensor:
        """To a number of positions that divides. What looks across positions never sees the padding."""
        spare = -x.shape[1] % self.both.size
        return F.pad(x, (0, 0) * (x.ndim - 2) + (0, spare), value=value) if spare else x

    def gather(self, x: Tensor) -> Tensor:
        """For the matrices that the tensor axis cuts by outputs."""
        return self.tensor.gather(x.to(self.dtype)) if self.tensor.size > 1 else x


class SplitTransformer(Transformer):
    axes: ModelAxes

    def own_positions(self, x: Tensor) -> Tensor:
        return self.axes.both.own(self.axes.padded(x))

    def own_ids(self, ids: Tensor) -> Tensor:
        return self.axes.context.own(self.axes.padded(ids))

    def normalise(self, x: Tensor) -> Tensor:
        return self.axes.gather(super().normalise(x))


class RowParallel(Linear):
    """Has some of the inputs, and so a term of the sum."""

    axes: ModelAxes
    adds_bias = False

    def forward(self, x: Tensor) -> Tensor:
        y = self.axes.tensor.scatter(super().forward(x))
        return y if self.bias is None else y + self.bias.to(y.dtype)


class UncutLinear(FrozenLinear):
    """Holds a whole matrix in NF4, as a cut would fall within blocks, and acts as its part of it."""

    tensor: Axis
    by_inputs: bool

    def product(self, x: Tensor) -> Tensor:
        length = self.in_features if self.by_inputs else self.out_features
        own = cut(length, self.tensor.index, self.tensor.size)
        if self.by_inputs:
            return super().product(F.pad(x, (own.start, length - own.stop)))
        return super().product(x)[..., own].contiguous()


class SplitFeedForward(FeedForward):
    axes: ModelAxes

    def forward(self, x: Tensor, keys: Tensor | None = None) -> Tensor:
        return super().forward(self.axes.gather(x), keys)


class SplitAttention(Attention):
    axes: ModelAxes
    repeats: int  # of each KV head, where there are too few to go round
    has_all_keys: bool

    def forward(self, x: Tensor, sequence: SequenceInfo, cache: Any) -> Tensor:
        return super().forward(self.axes.gather(x), sequence, cache)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sequence: SequenceInfo, cache: Any) -> Tensor:
        axes = self.axes
        length = sequence.positions.shape[1]
        if self.repeats > 1:
            k = k.repeat_interleave(self.repeats, 2)
            v = v.repeat_interleave(self.repeats, 2)
        if self.has_all_keys:
            k = axes.tensor.own(k, 2)
            v = axes.tensor.own(v, 2)
        q, k, v = [axes.context.exchange(x, split=2, join=1)[:, :length] for x in (q, k, v)]
        mixed = super().attend(q, k, v, sequence, cache)
        return axes.context.exchange(axes.padded(mixed), split=1, join=2)


class SplitNorm(RMSNorm):
    """Across all heads, of which this rank has some."""

    tensor: Axis

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        mean_square = self.tensor.sum(wide.square().sum(-1, keepdim=True)) / len(self.weight)
        return (wide * (mean_square + self.eps).rsqrt() * self.tensor.own(self.gain, 0)).to(x.dtype)


class SplitMamba(Mamba):
    """Its weights are whole on the tensor axis, which it takes for more of the context axis."""

    axes: ModelAxes

    def mix(self, inputs: Tensor, sequence: SequenceInfo, cache: Any) -> Tensor:
        own_channels = self.axes.both.exchange(inputs, split=2, join=1)[:, : sequence.positions.shape[1]]
        mixed = super().mix(own_channels, sequence, cache)
        return self.axes.both.exchange(self.axes.padded(mixed), split=1, join=2)

    def select(self, u: Tensor) -> Tensor:
        return self.axes.both.sum(super().select(u))

    def channels_of(self, weight: Tensor, dim: int = 0) -> Tensor:
        return self.axes.both.own(weight, dim)


class SplitDeltaNet(DeltaNet):
    """Split as Mamba is, by heads."""

    axes: ModelAxes
    repeats: int  # of each key head, where there are too few to go round

    def mix(
        self,
        qkv: list[Tensor],
        filters: list[Tensor],
        log_decay: Tensor,
        beta: Tensor,
        sequence: SequenceInfo,
        cache: Any,
    ) -> Tensor:
        both = self.axes.both

        def own_heads(x: Tensor) -> Tensor:
            return both.exchange(x, split=2, join=1)[:, : sequence.positions.shape[1]]

        qkv = [own_heads(x) for x in self._repeated(qkv, 2)]
        filters = [both.own(x, 0) for x in self._repeated(filters, 0)]
        mixed = super().mix(qkv, filters, own_heads(log_decay), own_heads(beta), sequence, cache)
        return both.exchange(self.axes.padded(mixed), split=1, join=2)

    def _repeated(self, qkv: list[Tensor], dim: int) -> list[Tensor]:
        if self.repeats == 1:
            return qkv
        heads = [x.unflatten(dim, (-1, self.key_dim)).repeat_interleave(self.repeats, dim) for x in qkv[:2]]
        return [*(x.flatten(dim, dim + 1) for x in heads), qkv[2]]


class SplitEmbedding(Embedding):
    """Has the rows of the vocabulary from `first` on."""

    axes: ModelAxes
    first: int

    def forward(self, ids: Tensor) -> Tensor:
        own = (ids - self.first).clamp(0, len(self.weight) - 1)
        return self.axes.tensor.scatter(super().forward(own) * (own == ids - self.first)[..., None])


class SplitDropout(Dropout):
    """Drops what the unsplit layer drops there."""

    piece: int  # along the dimension after the rows
    first_channel: int = 0

    def forward(self, x: Tensor, keys: Tensor | None) -> Tensor:
        origin = (self.piece * x.shape[1], *(0,) * (x.ndim - 3), self.first_channel)
        return dropout(x, self.rate, keys, origin)


@dataclass(frozen=True)
class VocabularyLoss:
    """A chunk's loss where each rank has the logits of the vocabulary from its `first` on."""

    tensor: Axis
    first: int
    z_loss: ZLoss | None = None

    def __call__(self, logits: Tensor, targets: Tensor, supervised: Tensor) -> tuple[Tensor, Tensor]:
        wide = logits.float()
        is_target = torch.arange(self.first, self.first + wide.shape[1], device=wide.device) == targets
        own = [wide.logsumexp(1), torch.where(is_target, wide, 0.0).sum(1)]
        if self.z_loss:
            own.append(wide.amax(1))
        sums, target_logits, *largest = self.tensor.gather(torch.stack(own, 1)[:, None]).unbind(2)
        total = sums.logsumexp(1, keepdim=True)
        losses = total - target_logits.sum(1, keepdim=True)
        probabilities = (wide - total).exp()
        if self.z_loss:
            extra, factor = z_terms(self.z_loss, total, largest[0].amax(1, keepdim=True))
            losses = losses + extra
            probabilities = probabilities * factor
        return losses * supervised, (probabilities - is_target.float()).to(logits.dtype)


def _split_attention(attention: Attention, spec: AttentionSpec, axes: ModelAxes) -> None:
    repeats = _repeats(spec.heads, spec.kv_heads, axes.both.size)
    has_all_keys = spec.kv_heads % axes.tensor.size > 0
    extend(attention, SplitAttention, axes=axes, repeats=repeats, has_all_keys=has_all_keys)
    extend(attention.dropout, SplitDropout, piece=axes.tensor.index * axes.context.size + axes.context.index)
    if axes.tensor.size > 1:
        extend(attention.out, RowParallel, axes=axes)
    if axes.tensor.size > 1 and spec.norm_across_heads:
        extend(attention.q_norm, SplitNorm, tensor=axes.tensor)
        if not has_all_keys:
            extend(attention.k_norm, SplitNorm, tensor=axes.tensor)


def _split_mamba(mamba: Mamba, spec: MambaSpec, axes: ModelAxes) -> None:
    extend(mamba, SplitMamba, axes=axes)


def _split_deltanet(deltanet: DeltaNet, spec: DeltaNetSpec, axes: ModelAxes) -> None:
    extend(
        deltanet, SplitDeltaNet, axes=axes, repeats=_repeats(spec.value_heads, spec.key_heads, axes.both.size)
    )


def _split_mlp(mlp: FeedForward, spec: FeedForwardSpec, axes: ModelAxes) -> None:
    first_channel = cut(spec.size, axes.tensor.index, axes.tensor.size).start
    extend(mlp, SplitFeedForward, axes=axes)
    extend(mlp.dropout, SplitDropout, piece=axes.context.index, first_channel=first_channel)
    if axes.tensor.size > 1:
        extend(mlp.down, RowParallel, axes=axes)


def _split_mixture(mixture: Mixture, spec: ExpertsSpec, axes: ModelAxes) -> None:
    """Each rank routes its own positions."""
    extend(mixture, SplitMixture, axis=axes.experts)
    if mixture.shared and spec.shared:
        _split_mlp(mixture.shared, spec.shared, axes)


def _keep_whole(layer: nn.Module, spec: LayerSpec, axes: ModelAxes) -> None:
    """It treats each position alone, so each rank runs all of it on its own positions."""


SPLITTERS: dict[type[LayerSpec], Callable[[Any, Any, ModelAxes], None]] = {
    AttentionSpec: _split_attention,
    MambaSpec: _split_mamba,
    DeltaNetSpec: _split_deltanet,
    FeedForwardSpec: _split_mlp,
    ExpertsSpec: _split_mixture,
    CustomFeedForwardSpec: _keep_whole,
}


def split_model(model: Transformer, sharding: Sharding, rank: int, axes: ModelAxes) -> None:
    """Of a model whose own weights are on the meta device."""
    for name, weight in list(model.named_parameters()):
        shape = extent(sharding.gathered(name, rank))
        if shape != weight.shape:
            path, _, key = name.rpartition(".")
            setattr(
                model.get_submodule(path), key, nn.Parameter(weight.new_empty(shape), weight.requires_grad)
            )
    for name, matrix in sharding.uncut.items():
        if model.spec.layer_of(name) in model.layers:
            linear = model.get_submodule(name.removesuffix(".weight"))
            extend(linear, UncutLinear, tensor=axes.tensor, by_inputs=matrix.split == BY_INPUTS)
    extend(model, SplitTransformer, axes=axes)
    extend(model.dropout, SplitDropout, piece=axes.both.index)
    if model.is_first and axes.tensor.size > 1:
        rows = sharding.gathered(EMBEDDING, rank)[0]
        padding = model.embedding.padding_idx
        padding = padding - rows.start if padding is not None and rows.start <= padding < rows.stop else None
        extend(model.embedding, SplitEmbedding, axes=axes, first=rows.start, padding_idx=padding)
    for layer, block in zip(model.layers, model.own_blocks(), strict=True):
        extend(block.dropout, SplitDropout, piece=axes.both.index)
        for name, spec in model.spec.block(layer).layers.items():
            SPLITTERS[type(spec)](block.get_submodule(name), spec, axes)
        if isinstance(block.ffn, Mixture) and sharding.has_experts_apart:
            extend(block, CompiledInParts)


def _repeats(heads: int, key_heads: int, ranks: int) -> int:
    """How often each key head is needed for every rank to have whole ones."""
    served = heads // key_heads
    return served // math.gcd(served, heads // ranks)
