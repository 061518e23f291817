"""Packed rows for a model that cannot keep documents apart: each gets a row, among others of its size."""

from collections.abc import Callable

import torch
from torch import Tensor

from lehr.model.custom import by_document, flat_starts

SHORT = 32  # tokens; a further call would cost such documents more than their padding does


def by_length(function: Callable[[Tensor], Tensor], ids: Tensor, starts: Tensor) -> Tensor:
    """As `by_document`, with a call for each power of two. So padding at most doubles a document."""
    opens = flat_starts(starts)
    documents = opens.cumsum(0) - 1
    groups = documents.bincount().clamp(min=SHORT).log2().ceil()[documents]
    order = groups.argsort(stable=True)
    parts = [
        by_document(function, ids.flatten()[None, places], opens[None, places])[0]
        for places in order.split(groups.unique(return_counts=True)[1].tolist())
    ]
    return torch.cat(parts)[order.argsort()].unflatten(0, ids.shape)
