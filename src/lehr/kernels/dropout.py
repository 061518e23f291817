"""Dropout whose mask is a hash of each row's key and each element's place.

So the mask is the same on every device, compiled or not, and however rows are split into passes.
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


def dropout(x: Tensor, rate: float, keys: Tensor | None) -> Tensor:
    """`keys` has one for each row of x. Without keys, as outside training, nothing is dropped."""
    if keys is None or not rate:
        return x
    for size in x.shape[1:-1]:
        keys = subkeys(keys[..., None], torch.arange(size, device=x.device))
    channels = _scrambled(torch.arange(x.shape[-1], device=x.device))
    return x * (_scrambled(keys[..., None] ^ channels) >= int(rate * 2**32)) / (1 - rate)
