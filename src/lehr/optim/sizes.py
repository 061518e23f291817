"""The shapes and bytes of optimizer state, by arithmetic. They follow from the whole parameter alone."""

import math
from typing import NamedTuple

from lehr.config.optimizer import Optimizer

BLOCK = 128  # values of a row that share one fp32 scale
SHORTEST_ROW = 8  # in a shorter one, the scale would take much of what 8 bits save
SLICE_ELEMENTS = 2**22  # of state that is decoded or fetched at once
CPU_SLICE_ELEMENTS = 2**18  # so that it stays in the cache
SLICE_BYTES = 32  # of working memory, for each of those elements


class StateBytes(NamedTuple):
    stored: int  # in a checkpoint
    on_device: int  # between steps
    offloaded: int  # in main memory


def takes_8bit(shape: tuple[int, ...]) -> bool:
    """Vectors are small, and stay in fp32."""
    return len(shape) > 1 and shape[-1] >= SHORTEST_ROW


def blocks_in(columns: int) -> int:
    return -(-columns // BLOCK)


def slice_elements(device_type: str) -> int:
    return CPU_SLICE_ELEMENTS if device_type == "cpu" else SLICE_ELEMENTS


def bytes_of_moments(count: int, shape: tuple[int, ...], settings: Optimizer, device_type: str) -> StateBytes:
    size = math.prod(shape)
    if settings.state == "8bit" and takes_8bit(shape):
        tensors = [size, 4 * math.prod(shape[:-1]) * blocks_in(shape[-1])]
    else:
        tensors = [4 * size]
    stored = count * sum(tensors)
    if not settings.offload:
        return StateBytes(stored, stored, 0)
    if device_type == "cuda":  # torch rounds each piece of pinned memory up to a power of two
        return StateBytes(stored, 0, count * sum(1 << (each - 1).bit_length() for each in tensors))
    return StateBytes(stored, 0, stored)
