"""Which keys each query sees, as a dense mask or in FlexAttention's blocks.

Where there are fewer queries than keys, as when decoding with a cache, the queries are the last positions.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

BLOCK = 128


def causal_mask(queries: int, keys: int, device: torch.device) -> Tensor:
    """[queries, keys], true where a query may look."""
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)


def dense_mask(
    queries: int,
    keys: int,
    device: torch.device,
    documents: Tensor | None = None,
    window: int | None = None,
    causal: bool = True,
) -> Tensor:
    """[rows or 1, 1, queries, keys]."""
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device)
    own = keys - queries
    if causal or window:
        visible = visible.tril(own if causal else own + (window or 0) - 1)
    if window:
        visible = visible.triu(own - window + 1)
    if documents is None:
        return visible[None, None]
    return visible & (documents[:, None, :, None] == documents[:, None, None, :])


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
