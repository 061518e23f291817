"""Dropout whose mask is a hash of each row's key and each element's place.

So the mask is the same on every device, compiled or not, and however rows are split into micro-batches.
"""

import torch
from torch import Tensor

_LOW_BITS = 2**32 - 1


def _scrambled(x: Tensor) -> Tensor:
    """32 bits in an int64, where no product overflows."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD & _LOW_BITS
    return (x ^ (x >> 15)) * 0x735A2D97 & _LOW_BITS


def subkeys(keys: Tensor, place: Tensor | int) -> Tensor:
    """Unrelated keys for each place. Positions count from 0 up, and layers and sites in them from -1 down."""
    return _scrambled(_scrambled(keys) + place & _LOW_BITS)


def dropout(x: Tensor, rate: float, keys: Tensor | None, origin: tuple[int, ...] = ()) -> Tensor:
    """`keys` has one for each row of x. Without keys, as outside training, nothing is dropped.

    If x is a shard of a larger tensor, `origin` is where it starts in each dimension after the rows.
    """
    if keys is None or not rate:
        return x
    starts = origin or (0,) * (x.ndim - 1)
    places = [torch.arange(n, n + size, device=x.device) for n, size in zip(starts, x.shape[1:], strict=True)]
    for place in places[:-1]:
        keys = subkeys(keys[..., None], place)
    return x * (_scrambled(keys[..., None] ^ _scrambled(places[-1])) >= int(rate * 2**32)) / (1 - rate)
