"""Tensor and context parallelism: a model's layers become subclasses that work on a part of each pass.

Between layers, a row's positions are dealt out over the context axis, and each part again over the tensor
axis (sequence parallelism). What looks across positions gets all of them, for some heads or channels.
Every device's work is its own, so a weight that several hold has a part of its gradient on each.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.config.optimizer import ZLoss
from lehr.config.sharding import TABLE, Sharding, cut, extent
from lehr.distributed.axes import Axis
from lehr.kernels.dropout import dropout
from lehr.kernels.head_loss import z_terms
from lehr.model import Layout, Transformer
from lehr.model.attention import Attention
from lehr.model.deltanet import DeltaNet
from lehr.model.layers import Dropout, Embedding, FeedForward, Linear
from lehr.model.mamba import Mamba
from lehr.spec.deltanet import DeltaNetSpec


@dataclass(frozen=True)
class Split:
    tensor: Axis
    context: Axis
    both: Axis
    dtype: torch.dtype  # of products

    def padded(self, x: Tensor, value: int = 0) -> Tensor:
        """To a number of positions that divides. What looks across positions never sees the padding."""
        spare = -x.shape[1] % self.both.size
        return F.pad(x, (0, 0) * (x.ndim - 2) + (0, spare), value=value) if spare else x

    def gather(self, x: Tensor) -> Tensor:
        """For the matrices that the tensor axis cuts by outputs."""
        return self.tensor.gather(x.to(self.dtype)) if self.tensor.size > 1 else x


class SummingLinear(Linear):
    """Has some of the inputs, and so a term of the sum."""

    split: Split

    def forward(self, x: Tensor) -> Tensor:
        y = self.split.tensor.scatter(self.product(x, None))
        return y if self.bias is None else y + self.bias.to(y.dtype)


class SplitFeedForward(FeedForward):
    split: Split

    def forward(self, x: Tensor, keys: Tensor | None = None) -> Tensor:
        return super().forward(self.split.gather(x), keys)


class SplitAttention(Attention):
    split: Split
    repeats: int  # of each KV head, where there are too few to go round
    has_all_keys: bool

    def forward(self, x: Tensor, layout: Layout, cache: Any) -> Tensor:
        return super().forward(self.split.gather(x), layout, cache)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, cache: Any) -> Tensor:
        split, length = self.split, layout.positions.shape[1]
        if self.repeats > 1:
            k, v = k.repeat_interleave(self.repeats, 2), v.repeat_interleave(self.repeats, 2)
        if self.has_all_keys:
            k, v = split.tensor.own(k, 2), split.tensor.own(v, 2)
        q, k, v = [split.context.exchange(x, split=2, join=1)[:, :length] for x in (q, k, v)]
        return split.context.exchange(split.padded(super().attend(q, k, v, layout, cache)), split=1, join=2)


class SplitMamba(Mamba):
    """Its weights are whole on the tensor axis, which it takes for more of the context axis."""

    split: Split

    def mix(self, inputs: Tensor, layout: Layout, cache: Any) -> Tensor:
        own_channels = self.split.both.exchange(inputs, split=2, join=1)[:, : layout.positions.shape[1]]
        mixed = super().mix(own_channels, layout, cache)
        return self.split.both.exchange(self.split.padded(mixed), split=1, join=2)

    def select(self, u: Tensor) -> Tensor:
        return self.split.both.sum(super().select(u))

    def channels_of(self, weight: Tensor, dim: int = 0) -> Tensor:
        return self.split.both.own(weight, dim)


class SplitDeltaNet(DeltaNet):
    """Split as Mamba is, by heads."""

    split: Split
    repeats: int  # of each key head, where there are too few to go round

    def mix(
        self, inputs: tuple[Tensor, ...], filters: tuple[Tensor, ...], layout: Layout, cache: Any
    ) -> Tensor:
        both, length = self.split.both, layout.positions.shape[1]
        inputs = tuple(both.exchange(x, split=2, join=1)[:, :length] for x in self._repeated(inputs, 2))
        mixed = super().mix(inputs, tuple(both.own(x, 0) for x in self._repeated(filters, 0)), layout, cache)
        return both.exchange(self.split.padded(mixed), split=1, join=2)

    def _repeated(self, parts: tuple[Tensor, ...], dim: int) -> tuple[Tensor, ...]:
        """The first two are of queries and keys."""
        if self.repeats == 1:
            return parts
        heads = (x.unflatten(dim, (-1, self.key_dim)).repeat_interleave(self.repeats, dim) for x in parts[:2])
        return *(x.flatten(dim, dim + 1) for x in heads), *parts[2:]


class SplitEmbedding(Embedding):
    """Has the rows of the vocabulary from `first` on."""

    split: Split
    first: int

    def forward(self, ids: Tensor) -> Tensor:
        own = (ids - self.first).clamp(0, len(self.weight) - 1)
        return self.split.tensor.scatter(super().forward(own) * (own == ids - self.first)[..., None])


class SplitDropout(Dropout):
    """Drops what the unsplit layer drops there."""

    piece: int  # along the dimension after the rows
    first_channel: int

    def forward(self, x: Tensor, keys: Tensor | None) -> Tensor:
        origin = (self.piece * x.shape[1], *(0,) * (x.ndim - 3), self.first_channel)
        return dropout(x, self.rate, keys, origin)


@dataclass(frozen=True)
class VocabularyLoss:
    """A chunk's loss where each device has the logits of the vocabulary from its `first` on."""

    tensor: Axis
    first: int
    z_loss: ZLoss | None = None

    def __call__(self, logits: Tensor, targets: Tensor, supervised: Tensor) -> tuple[Tensor, Tensor]:
        wide = logits.float()
        is_target = torch.arange(self.first, self.first + wide.shape[1], device=wide.device) == targets
        own = [wide.logsumexp(1), torch.where(is_target, wide, 0.0).sum(1)]
        own += [wide.amax(1)] if self.z_loss else []
        sums, target_logits, *largest = self.tensor.gather(torch.stack(own, 1)[:, None]).unbind(2)
        total = sums.logsumexp(1, keepdim=True)
        losses, probabilities = total - target_logits.sum(1, keepdim=True), (wide - total).exp()
        if self.z_loss:
            extra, factor = z_terms(self.z_loss, total, largest[0].amax(1, keepdim=True))
            losses, probabilities = losses + extra, probabilities * factor
        # Each device reports a share, as they are all added up.
        return losses * supervised / self.tensor.size, (probabilities - is_target.float()).to(logits.dtype)


def split_model(model: Transformer, sharding: Sharding, rank: int, split: Split) -> None:
    """Of a model on the meta device."""
    tensor, context, both = split.tensor, split.context, split.both
    for name, weight in list(model.named_parameters()):
        module, _, key = name.rpartition(".")
        own = weight.new_empty(extent(sharding.tensor_box(name, rank)))
        setattr(model.get_submodule(module), key, nn.Parameter(own, weight.requires_grad))
    if tensor.size > 1:
        rows, padding = sharding.tensor_box(TABLE, rank)[0], model.embedding.padding_id
        padding = padding - rows.start if padding is not None and rows.start <= padding < rows.stop else None
        become(SplitEmbedding, model.embedding, split=split, first=rows.start, padding_id=padding)
    become(SplitDropout, model.dropout, piece=both.index, first_channel=0)
    block: Any
    for block, spec in zip(model.blocks, model.spec.blocks, strict=True):
        become(SplitDropout, block.dropout, piece=both.index, first_channel=0)
        if isinstance(block.mixer, Mamba):
            become(SplitMamba, block.mixer, split=split)
        elif isinstance(spec.mixer, DeltaNetSpec):
            repeats = _repeats(spec.mixer.value_heads, spec.mixer.key_heads, both.size)
            become(SplitDeltaNet, block.mixer, split=split, repeats=repeats)
        else:
            _split_attention(block.mixer, spec.mixer, split)
        if spec.ffn:
            first = cut(spec.ffn.size, tensor.index, tensor.size).start
            become(SplitFeedForward, block.ffn, split=split)
            become(SplitDropout, block.ffn.dropout, piece=context.index, first_channel=first)
            if tensor.size > 1:
                become(SummingLinear, block.ffn.down, split=split)


def _split_attention(attention: Attention, spec: Any, split: Split) -> None:
    tensor, context = split.tensor, split.context
    repeats = _repeats(spec.heads, spec.kv_heads, split.both.size)
    has_all_keys = bool(spec.kv_heads % tensor.size)
    become(SplitAttention, attention, split=split, repeats=repeats, has_all_keys=has_all_keys)
    become(
        SplitDropout, attention.dropout, piece=tensor.index * context.size + context.index, first_channel=0
    )
    if tensor.size > 1:
        become(SummingLinear, attention.out, split=split)


def _repeats(heads: int, key_heads: int, devices: int) -> int:
    """How often each key head is needed for every device to have whole ones."""
    served = heads // key_heads
    return served // math.gcd(served, heads // devices)


def become(subclass: type[nn.Module], module: nn.Module, **attributes: Any) -> None:
    """In place, as FSDP does it, so that parameters keep their names."""
    module.__class__ = subclass
    for key, value in attributes.items():
        setattr(module, key, value)
