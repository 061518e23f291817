"""Where each token stands: what a mixer needs to know about a batch besides its values."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lehr.config import ModelSpec
from lehr.config.run import Kernels
from lehr.kernels.attention import queries_at_once
from lehr.kernels.dropout import subkeys
from lehr.kernels.masks import Mask, MaskInParts, TreeMask, block_mask, dense_mask
from lehr.model.prefixes import PrefixTree
from lehr.model.rope import query_factors, rotation
from lehr.model.routing import Tally
from lehr.spec.attention import AttentionSpec
from lehr.spec.layer import MixerSpec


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
    query_factors: Tensor | None = None  # [rows or 1, length, 1, 1], where queries grow with their position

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
            positions = positions_in_documents(places, starts)
        if not isinstance(mixer, AttentionSpec):
            return cls(positions, documents, kernels=kernels)

        mask: Mask | None = None
        window = mixer.window if mixer.window and mixer.window < offset + length else None
        is_masked = bool(starts is not None or window or not mixer.causal)
        can_flex = kernels.masked_attention == "flex" and mixer.causal and not (mixer.dropout or offset)
        is_capped = bool(mixer.cap)  # of the fused kernels, only FlexAttention can cap
        if (is_masked or is_capped) and can_flex:
            mask = block_mask((places - positions.clamp(max=(window or length) - 1)).expand(rows, -1))
        elif at_once := queries_at_once(
            ids.device, mixer.head_dim, length, is_masked or offset > 0, is_capped
        ):
            mask = MaskInParts(at_once, documents, window, mixer.causal)
        elif is_masked:
            mask = dense_mask(length, offset + length, ids.device, documents, window, mixer.causal)
        return cls(positions, documents, mask, kernels=kernels)._with_angles(mixer, offset + length)

    @classmethod
    def of_tree(cls, mixer: AttentionSpec, tree: PrefixTree) -> "SequenceInfo":
        return cls(tree.positions, None, TreeMask(tree.ends))._with_angles(mixer, len(tree.ends))

    @classmethod
    def of_last_tokens(cls, mixer: MixerSpec, lengths: Tensor) -> "SequenceInfo":
        """One for each row, whose `lengths` are [rows, 1]. Its cache says what it sees."""
        sequence = cls(lengths - 1, None)
        return sequence._with_angles(mixer, lengths) if isinstance(mixer, AttentionSpec) else sequence

    def _with_angles(self, mixer: AttentionSpec, row_length: Tensor | int) -> "SequenceInfo":
        if mixer.rope_base is None:
            return self
        scaling = mixer.rope_scaling
        documents = self.documents
        lengths = _document_lengths(documents) if scaling.switch and documents is not None else row_length
        cos, sin = rotation(mixer.rope_base, mixer.rope_dim, scaling, self.positions, lengths)
        return replace(self, cos=cos, sin=sin, query_factors=query_factors(scaling, self.positions))

    @property
    def starts(self) -> Tensor | None:
        """Where documents begin, if they are isolated."""
        return None if self.documents is None else self.positions == 0

    def keys_at(self, site: int) -> Tensor | None:
        return None if self.keys is None else subkeys(self.keys, ~site)


def positions_in_documents(places: Tensor, starts: Tensor) -> Tensor:
    """`places` count along the last dimension. These count anew from each start."""
    return places - (places * starts).cummax(-1).values


def _document_lengths(documents: Tensor) -> Tensor:
    """That of each position's document."""
    counts = documents.new_zeros(len(documents), documents.shape[1] + 1)
    return counts.scatter_add_(1, documents, torch.ones_like(documents)).gather(1, documents)
