"""A micro-batch's documents as a tree, in which those that begin alike share their first tokens.

A causal model gives such tokens the same hidden states in each document, so it need compute them only once,
forward and backward. A template's system prompt is often half of a short sample. Padding, and all else that
follows a document's last target, is left out.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lehr.kernels.native.functions import HEAD_MULTIPLE
from lehr.spec.attention import AttentionSpec
from lehr.spec.model import ModelSpec
from lehr.values import IGNORED


def can_share_prefixes(spec: ModelSpec, longest_row: int) -> bool:
    """Whether a token's states follow from the tokens up to it alone, and the tree's kernel fits each layer.

    Dropout differs from sample to sample, experts count every token, and LongRoPE looks at the length.
    """

    def fits(mixer: object) -> bool:
        if not isinstance(mixer, AttentionSpec):
            return False
        sees_all = mixer.causal and (mixer.window or longest_row) >= longest_row
        return sees_all and not mixer.cap and mixer.head_dim % HEAD_MULTIPLE == 0

    if type(spec) is not ModelSpec or spec.mixtures or spec.custom_layers or spec.rope_switches:
        return False
    if spec.bigram_table:  # it takes a token's neighbour in the row for the one before it
        return False
    return spec == spec.without_dropout() and all(fits(block.mixer) for block in spec.cycle)


class _Document(NamedTuple):
    ids: list[int]
    start: int  # among the positions of all rows


@dataclass(frozen=True)
class PrefixTree:
    """Its tokens are one row, depth first."""

    ids: Tensor  # [1, tokens]
    positions: Tensor  # [1, tokens], in their documents
    ends: Tensor  # [tokens]: the place after each one's last descendant
    places: Tensor  # [rows, length]: each position's token, or the first for one that is left out

    @classmethod
    def of(cls, ids: Tensor, starts: Tensor | None, labels: Tensor, multiple: int = 1) -> "PrefixTree":
        """Of rows in main memory. Lone tokens fill it up to a `multiple`."""
        room = ids.numel() + multiple
        tokens = np.zeros(room, np.int64)
        positions = np.zeros(room, np.int64)
        ends = np.arange(1, room + 1)
        places = np.zeros(ids.numel(), np.int64)
        count = 0
        path = places[:0]
        for document in sorted(_documents(ids, starts, labels)):  # each shares most with the one before
            length = len(document.ids)
            shared = _common_length(tokens[path], document.ids)
            path = np.r_[path[:shared], count : count + length - shared]
            count += length - shared
            tokens[path] = document.ids
            positions[path] = np.arange(length)
            ends[path] = count
            places[document.start : document.start + length] = path
        size = max(1, -(-count // multiple)) * multiple
        return cls(
            ids=torch.from_numpy(tokens[None, :size]),
            positions=torch.from_numpy(positions[None, :size]),
            ends=torch.from_numpy(ends[:size]),
            places=torch.from_numpy(places).view(ids.shape),
        )

    def in_rows(self, x: Tensor) -> Tensor:
        """[1, tokens, channels] → [rows, length, channels]. Indexing's gradient would not repeat."""
        return x[0].index_select(0, self.places.flatten()).unflatten(0, self.places.shape)


def _documents(ids: Tensor, starts: Tensor | None, labels: Tensor) -> Iterator[_Document]:
    """Those that have a target, up to the last."""
    opens = np.zeros(ids.shape, bool) if starts is None else starts.numpy().copy()
    opens[:, 0] = True
    tokens = ids.flatten().tolist()
    is_target = labels.flatten().numpy() != IGNORED
    for start, stop in pairwise([*np.flatnonzero(opens), len(tokens)]):
        if len(targets := np.flatnonzero(is_target[start:stop])):
            yield _Document(tokens[start : start + targets[-1] + 1], start)


def _common_length(first: np.ndarray, second: list[int]) -> int:
    length = min(len(first), len(second))
    return int(np.argmin(np.append(first[:length] == second[:length], False)))
