"""Which keys each query sees: a dense mask, a rule for making its parts, a tree, or FlexAttention's blocks.

Where there are fewer queries than keys, as when decoding with a cache, the queries are the last positions.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

BLOCK = 128


def causal_mask(queries: int, keys: int, device: torch.device) -> Tensor:
    """[queries, keys], true where a query may look."""
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)


@dataclass(frozen=True)
class MaskInParts:
    """For attention that takes so many queries at a time. Slices are of positions."""

    queries_at_once: int
    documents: Tensor | None = None  # [rows, length]
    window: int | None = None
    causal: bool = True

    def seen_by(self, queries: slice, keys: int) -> slice:
        """The keys that some of them may see."""
        reach = (self.window or keys) - 1
        return slice(max(0, queries.start - reach), min(keys, queries.stop + (0 if self.causal else reach)))

    def part(self, queries: slice, keys: slice, device: torch.device) -> Tensor:
        """[rows or 1, 1, queries, keys]."""
        shape = (queries.stop - queries.start, keys.stop - keys.start)
        visible = torch.ones(shape, dtype=torch.bool, device=device)
        own = queries.start - keys.start
        if self.causal or self.window:
            visible = visible.tril(own if self.causal else own + (self.window or 0) - 1)
        if self.window:
            visible = visible.triu(own - self.window + 1)
        if self.documents is None:
            return visible[None, None]
        return visible & (self.documents[:, None, queries, None] == self.documents[:, None, None, keys])


@dataclass(frozen=True)
class TreeMask:
    """For one row that lists a tree depth first. A token sees itself and its ancestors."""

    ends: Tensor  # [length]: the position after each token's last descendant

    def dense(self) -> Tensor:
        length = len(self.ends)
        queries = torch.arange(length, device=self.ends.device)[:, None]
        return (causal_mask(length, length, self.ends.device) & (queries < self.ends))[None, None]


Mask = Tensor | MaskInParts | TreeMask | BlockMask


def dense_mask(
    queries: int,
    keys: int,
    device: torch.device,
    documents: Tensor | None = None,
    window: int | None = None,
    causal: bool = True,
) -> Tensor:
    """[rows or 1, 1, queries, keys]."""
    return MaskInParts(queries, documents, window, causal).part(
        slice(keys - queries, keys), slice(0, keys), device
    )


def block_mask(earliest: Tensor) -> BlockMask:
    """A causal mask from each query's earliest key, [rows, length], which never falls along a row."""
    length = earliest.shape[1]
    blocks = -(-earliest.shape[1] // BLOCK)
    earliest = F.pad(earliest.int(), (0, blocks * BLOCK - length), value=length)
    index = torch.arange(blocks, device=earliest.device)
    first = earliest[:, None, ::BLOCK, None]
    last = earliest[:, None, BLOCK - 1 :: BLOCK, None]
    whole = (index * BLOCK >= last) & (index < index[:, None])
    partly = ((index + 1) * BLOCK > first) & (index <= index[:, None]) & ~whole

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        return chosen.sum(-1).int(), chosen.int().argsort(dim=-1, descending=True, stable=True).int()

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= earliest[row, query])

    return BlockMask.from_kv_blocks(*listed(partly), *listed(whole), BLOCK, sees, (length, length))
