"""Where each token stands: what a mixer needs to know about a batch besides its values."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lehr.config import ModelSpec
from lehr.config.run import Kernels
from lehr.kernels.attention import queries_at_once
from lehr.kernels.dropout import subkeys
from lehr.kernels.masks import Mask, MaskInParts, block_mask, dense_mask
from lehr.model.routing import Tally
from lehr.spec.attention import AttentionSpec, RopeScaling


@dataclass(frozen=True)
class SequenceInfo:
    """Made once for a batch and shared by the layers with the same mixer."""

    positions: Tensor  # [rows or 1, length], counted from the start of the row or isolated document
    documents: Tensor | None  # [rows, length]: each position's document, if documents are isolated
    mask: Mask | None = None  # attention's, unless it is plain causal and taken whole
    cos: Tensor | None = None  # [rows or 1, length, 1, rope_dim], of the rotary angles
    sin: Tensor | None = None  # likewise, with the first half negated
    keys: Tensor | None = None  # [rows], which seed this layer's dropout
    kernels: Kernels = field(default_factory=Kernels)
    counted: Tensor | None = None  # [rows, this rank's positions]: the tokens in the experts' load
    tally: Tally | None = None  # where this layer's router counts them, in training

    @classmethod
    def of(
        cls,
        spec: ModelSpec,
        ids: Tensor,
        starts: Tensor | None = None,
        offset: int = 0,
        layer: int = 0,
        kernels: Kernels | None = None,
    ) -> "SequenceInfo":
        """`starts` marks each isolated document's first token. `offset` tokens are already in a cache."""
        rows, length = ids.shape
        mixer = spec.block(layer).mixer
        kernels = kernels or Kernels()
        positions = places = torch.arange(offset, offset + length, device=ids.device)[None]
        documents = None
        if starts is not None:
            documents = starts.cumsum(1)
            positions = places - (places * starts).cummax(1).values
        if not isinstance(mixer, AttentionSpec):
            return cls(positions, documents, kernels=kernels)

        mask: Mask | None = None
        window = mixer.window if mixer.window and mixer.window < offset + length else None
        is_masked = bool(starts is not None or window or not mixer.causal)
        can_flex = kernels.masked_attention == "flex" and mixer.causal and not (mixer.dropout or offset)
        if is_masked and can_flex:
            mask = block_mask((places - positions.clamp(max=(window or length) - 1)).expand(rows, -1))
        elif at_once := queries_at_once(ids.device, mixer.head_dim, length, is_masked or offset > 0):
            mask = MaskInParts(at_once, documents, window, mixer.causal)
        elif is_masked:
            mask = dense_mask(length, offset + length, ids.device, documents, window, mixer.causal)
        cos, sin = _rotation(mixer, positions)
        return cls(positions, documents, mask, cos, sin, kernels=kernels)

    @property
    def starts(self) -> Tensor | None:
        """Where documents begin, if they are isolated."""
        return None if self.documents is None else self.positions == 0

    def keys_at(self, site: int) -> Tensor | None:
        return None if self.keys is None else subkeys(self.keys, ~site)


def _rotation(mixer: AttentionSpec, positions: Tensor) -> tuple[Tensor | None, Tensor | None]:
    if mixer.rope_base is None:
        return None, None
    exponents = torch.arange(0, mixer.rope_dim, 2, device=positions.device).float() / mixer.rope_dim
    frequencies = _scaled(1.0 / mixer.rope_base**exponents, mixer.rope_scaling)
    angles = positions[:, :, None, None].float() * frequencies
    cos = angles.cos()
    sin = angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _scaled(frequencies: Tensor, scaling: RopeScaling) -> Tensor:
    low = scaling.low_freq_factor
    high = scaling.high_freq_factor
    context = scaling.original_context
    if not (low and high and context):
        return frequencies / scaling.factor
    turns = context * frequencies / (2 * torch.pi)  # within the original context
    return torch.lerp(frequencies / scaling.factor, frequencies, ((turns - low) / (high - low)).clamp(0, 1))
