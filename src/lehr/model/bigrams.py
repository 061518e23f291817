"""The row of the bigram table for each token with the one before it. Stored models depend on this hash."""

import torch
from torch import Tensor

STRIDE = 1_000_003
MODULUS = 2**31 - 1  # a prime, and small enough for the product to fit 64 bits
MULTIPLIER = 1_597_334_677


def bigram_rows(ids: Tensor, positions: Tensor, last: Tensor | None, rows: int) -> Tensor:
    """`last` has each row's token before these, if there is one. Position 0 has none."""
    ids = ids.long()
    first = torch.zeros_like(ids[:, :1]) if last is None else last
    before = torch.cat([first, ids[:, :-1]], 1)
    pairs = torch.where(positions > 0, before + 1, 0) * STRIDE + ids
    return pairs % MODULUS * MULTIPLIER % MODULUS % rows
