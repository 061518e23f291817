"""A moment in 8 bits: each block of a row has a scale, and each value a code for its share of that scale.

Codes go by the square root of a mean and the fourth root of a mean square, so both resolve gradients down to
1/4,000 of the block's largest. They are rounded up or down in proportion to their nearness, as with a beta
of 0.999 a step moves a moment by less than half a code. bitsandbytes has only rounding to the nearest, and
blocks that run across rows, which sharding would move.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lehr.config.sharding import Shard
from lehr.optim.sizes import BLOCK, blocks_in

MEAN_CODES = 127  # and a sign
SQUARE_CODES = 255
LEAST_SQUARE_CODE = 4  # with 2, a mean that is rounded up makes updates of five times the usual largest
# Shares of 2**16 that are far from any simple fraction: the golden ratio, and roots of 2, 3, 7 and 11.
STEP_STRIDE = 40503
PLACE_STRIDES = (27145, 47975, 42321, 20751)
TINY = torch.finfo(torch.float32).tiny


def dither(shard: Shard, steps: Tensor) -> Tensor:
    """An int16 for each value, by the step and its place in the whole tensor, and so the same on any layout.

    Over the steps, a place's numbers fill their range evenly, so less error builds up than with random ones.
    """
    total = _wrapped(steps.long() * STEP_STRIDE)
    for dim, side in enumerate(shard):
        stride = PLACE_STRIDES[dim % len(PLACE_STRIDES)]
        places = torch.arange(side.start * stride, side.stop * stride, stride, device=steps.device)
        total = total[..., None] + _wrapped(places)  # the sum wraps around too
    return total


def block_maxima(values: Tensor, columns: slice, width: int) -> Tensor:
    """The largest magnitude in each block of rows so wide, as far as these columns of them reach."""
    block = min(BLOCK, width)
    padding = (columns.start % block, -columns.stop % block)
    padded = F.pad(values, padding) if any(padding) else values
    maxima = padded.abs().unflatten(-1, (-1, block)).amax(-1)
    beyond = (columns.start // block, blocks_in(width) - blocks_in(columns.stop))
    return F.pad(maxima, beyond) if any(beyond) else maxima


def by_column(scales: Tensor, columns: slice) -> Tensor:
    """Each value's scale, or what broadcasts to that."""
    own = scales[..., columns.start // BLOCK : blocks_in(columns.stop)]
    if own.shape[-1] == 1:
        return own
    repeated = own[..., None].expand(*own.shape, BLOCK).flatten(-2)
    return repeated.narrow(-1, columns.start % BLOCK, columns.stop - columns.start)


def encode(values: Tensor, scales: Tensor, noise: Tensor, is_square: bool) -> Tensor:
    roots = values.abs().div_(scales.clamp(min=TINY)).sqrt_()
    if not is_square:
        return _rounded(roots.mul_(MEAN_CODES), noise).copysign_(values).to(torch.int8)
    codes = _rounded(roots.sqrt_().mul_(SQUARE_CODES), noise)
    return codes.clamp_(min=values.sign().mul_(LEAST_SQUARE_CODE)).to(torch.uint8)


def decode(codes: Tensor, scales: Tensor, is_square: bool) -> Tensor:
    if is_square:
        return codes.float().div_(SQUARE_CODES).square_().square_().mul_(scales)
    roots = codes.float().div_(MEAN_CODES)
    return roots.mul_(roots.abs()).mul_(scales)


def _wrapped(numbers: Tensor) -> Tensor:
    return (numbers % 2**16 - 2**15).short()


def _rounded(levels: Tensor, noise: Tensor) -> Tensor:
    return levels.add_(noise, alpha=2**-16).round_()
