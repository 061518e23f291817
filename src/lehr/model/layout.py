"""Where each token stands: what a mixer needs to know about a batch besides its values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lehr.config import ModelSpec
from lehr.kernels.attention import document_mask


@dataclass(frozen=True)
class Layout:
    """Made once for a batch and shared by all layers."""

    positions: Tensor  # [rows or 1, length], counted from the start of the row or isolated document
    documents: Tensor | None  # [rows, length]: each position's document, if documents are isolated
    mask: Tensor | None  # attention's form of `documents`
    cos: Tensor  # [rows or 1, length, 1, head_dim], of the rotary angles
    sin: Tensor  # likewise, with the first half negated

    @classmethod
    def of(cls, spec: ModelSpec, ids: Tensor, starts: Tensor | None = None, offset: int = 0) -> "Layout":
        """`starts` marks each isolated document's first token. `offset` tokens are already in a cache."""
        positions = torch.arange(offset, offset + ids.shape[1], device=ids.device)[None]
        documents = mask = None
        if starts is not None:
            documents = starts.cumsum(1)
            positions = positions - (positions * starts).cummax(1).values
            mask = document_mask(documents)
        exponents = torch.arange(0, spec.head_dim, 2, device=ids.device).float() / spec.head_dim
        angles = positions[:, :, None, None].float() * (1.0 / spec.rope_base**exponents)
        cos, sin = angles.cos(), angles.sin()
        return cls(positions, documents, mask, torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))
