"""Notices when a program has changed the values of frozen weights, which a thin checkpoint would lose."""

from collections.abc import Collection

import torch
from torch import Tensor

from lehr.distributed.team import Team
from lehr.engine.engine import Engine


class FrozenWatch:
    def __init__(self, engine: Engine, keys: Collection[str], team: Team) -> None:
        self._engine = engine
        self._keys = keys
        self._team = team
        self._at_start = self._sums()

    def has_changed(self) -> bool:
        """On any rank."""
        return bool(self._team.all_reduce_max(self._sums() != self._at_start))

    def _sums(self) -> list[int]:
        """An edit through `.data` leaves no trace but in the values."""
        sums = [_sum_of_bits(x) for key, x in self._engine.weights().items() if key in self._keys]
        return torch.stack(sums).tolist() if sums else []


def _sum_of_bits(weight: Tensor) -> Tensor:
    """In a type as wide as its words, where it wraps around, so that nothing is copied."""
    flat = weight.contiguous().as_strided([weight.numel()], [1]).view(torch.uint8)
    words = flat if len(flat) % 4 or flat.storage_offset() % 4 else flat.view(torch.int32)
    return words.sum(dtype=words.dtype).int()
