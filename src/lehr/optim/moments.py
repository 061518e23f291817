"""How an optimizer's running means are stored: in fp32 or 8 bits, on the device or in main memory.

An update reads some rows of a moment as fp32 on the device, changes them, and writes them back. So offloaded
state passes through the same arithmetic as any other, and the host waits for none of it.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lehr.config.optimizer import Optimizer
from lehr.config.sharding import Shard
from lehr.optim import eight_bit
from lehr.optim.sizes import blocks_in, slice_elements, takes_8bit

log = logging.getLogger(__name__)

SCALES = "_scales"  # ends the key of an 8-bit moment's scales
VECTOR = 64  # elements. A CPU's kernels round otherwise in what is left after their whole vectors.


class Place(NamedTuple):
    """Where a rank's tensor lies in the whole parameter."""

    shape: tuple[int, ...]  # of the whole
    shard: Shard
    share_maxima: Callable[[Tensor], object] | None = None  # in place, with the ranks that have other columns

    @classmethod
    def whole(cls, weight: Tensor) -> "Place":
        return cls(tuple(weight.shape), tuple(slice(0, length) for length in weight.shape))


class Moment(Protocol):
    def tensors(self, key: str) -> dict[str, Tensor]:
        """Those that store it, under keys that begin with this one."""

    def slices(self) -> list[slice]:
        """Rows that make it up, and of which each is small enough to be read at once."""

    def read(self, rows: slice) -> Tensor:
        """Whoever changes the result must write it."""

    def write(self, rows: slice, values: Tensor, steps: Tensor, accepted: Tensor) -> None:
        """`values` are as they were read unless `accepted`."""


class ResidentMoment:
    """In fp32 on the device, where it is changed in place."""

    def __init__(self, values: Tensor) -> None:
        self.values = values

    def tensors(self, key: str) -> dict[str, Tensor]:
        return {key: self.values}

    def slices(self) -> list[slice]:
        return [slice(None)]

    def read(self, rows: slice) -> Tensor:
        return rows_of(self.values, rows)

    def write(self, rows: slice, values: Tensor, steps: Tensor, accepted: Tensor) -> None:
        self.read(rows).copy_(values)  # torch skips a copy onto itself


class OffloadedMoment:
    """In fp32 in main memory."""

    def __init__(self, weight: Tensor) -> None:
        self._device = weight.device
        self._values = _zeros(weight.shape, weight.dtype, weight.device, is_offloaded=True)

    def tensors(self, key: str) -> dict[str, Tensor]:
        return {key: self._values}

    def slices(self) -> list[slice]:
        shape = torch.atleast_1d(self._values).shape
        row = math.prod(shape[1:])
        return _slices(shape[0], row, self._device, multiple=VECTOR // math.gcd(VECTOR, row))

    def read(self, rows: slice) -> Tensor:
        return _fetched(rows_of(self._values, rows), self._device)

    def write(self, rows: slice, values: Tensor, steps: Tensor, accepted: Tensor) -> None:
        _store(rows_of(self._values, rows), values)


class EightBitMoment:
    """A rank has the codes of its shard, and the scales of its rows' whole width."""

    def __init__(self, weight: Tensor, place: Place, is_square: bool, is_offloaded: bool) -> None:
        self._device = weight.device
        self._place = place
        self._is_square = is_square
        self._codes = _zeros(
            weight.shape, torch.uint8 if is_square else torch.int8, weight.device, is_offloaded
        )
        blocks = (*weight.shape[:-1], blocks_in(place.shape[-1]))
        self._scales = _zeros(blocks, torch.float32, weight.device, is_offloaded)

    def tensors(self, key: str) -> dict[str, Tensor]:
        return {f"{key}_codes": self._codes, key + SCALES: self._scales}

    def slices(self) -> list[slice]:
        """By the whole width, so that ranks which share maxima cut alike."""
        return _slices(len(self._codes), math.prod(self._place.shape[1:]), self._device)

    def read(self, rows: slice) -> Tensor:
        codes = _fetched(self._codes[rows], self._device)
        scales = eight_bit.by_column(_fetched(self._scales[rows], self._device), self._place.shard[-1])
        return eight_bit.decode(codes, scales, self._is_square)

    def write(self, rows: slice, values: Tensor, steps: Tensor, accepted: Tensor) -> None:
        shape, shard, share_maxima = self._place
        scales = eight_bit.block_maxima(values, shard[-1], shape[-1])
        if share_maxima:
            share_maxima(scales)
        first = shard[0].start + rows.start
        noise = eight_bit.dither((slice(first, first + len(values)), *shard[1:]), steps)
        codes = eight_bit.encode(values, eight_bit.by_column(scales, shard[-1]), noise, self._is_square)
        for stored, new in ((self._codes[rows], codes), (self._scales[rows], scales)):
            _store(stored, torch.where(accepted, new, _fetched(stored, self._device)))


@dataclass(frozen=True)
class Storage:
    is_8bit: bool = False
    is_offloaded: bool = False

    @classmethod
    def of(cls, settings: Optimizer) -> "Storage":
        return cls(settings.state == "8bit", bool(settings.offload))

    @property
    def is_resident(self) -> bool:
        """Whether all state is in fp32 on the device."""
        return not (self.is_8bit or self.is_offloaded)

    def moment(self, weight: Tensor, place: Place, is_square: bool = False) -> Moment:
        """At zero."""
        if self.is_8bit and takes_8bit(place.shape):
            return EightBitMoment(weight, place, is_square, self.is_offloaded)
        return OffloadedMoment(weight) if self.is_offloaded else ResidentMoment(torch.zeros_like(weight))


RESIDENT = Storage()


def rows_of(tensor: Tensor, rows: slice) -> Tensor:
    """A single value counts as one row."""
    return torch.atleast_1d(tensor)[rows]


def assign(moment: Moment, values: Tensor, steps: Tensor, accepted: Tensor) -> None:
    """All of it, from any device."""
    for rows in moment.slices():
        moment.write(rows, rows_of(values, rows).to(steps), steps, accepted)


def _slices(rows: int, row_elements: int, device: torch.device, multiple: int = 1) -> list[slice]:
    size = multiple * max(1, slice_elements(device.type) // max(1, multiple * row_elements))
    return [slice(first, first + size) for first in range(0, rows, size)]


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, is_offloaded: bool) -> Tensor:
    if not is_offloaded:
        return torch.zeros(shape, dtype=dtype, device=device)
    if device.type == "cuda":
        try:
            return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=True)
        except RuntimeError:  # Windows and WSL pin only a part of main memory
            _warn_of_unpinned()
    return torch.zeros(shape, dtype=dtype, device="cpu")


@cache
def _warn_of_unpinned() -> None:
    log.warning("Not all of the offloaded state fits into pinned memory, so each step waits for its copies.")


def _fetched(stored: Tensor, device: torch.device) -> Tensor:
    """On CUDA, copies both ways queue with the kernels, which keeps their order. A CPU makes them too."""
    return stored.to(device, non_blocking=device.type == "cuda", copy=stored.is_cpu)


def _store(stored: Tensor, values: Tensor) -> None:
    stored.copy_(values, non_blocking=values.is_cuda)
