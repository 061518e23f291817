"""Notices when a program has changed the values of frozen weights, which a thin checkpoint would lose."""

from collections.abc import Collection

import torch
from torch import Tensor

from lehr.distributed.team import Team
from lehr.engine.engine import Engine

PIECE = 2**20  # words that are widened at once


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
        sums = [_weighted_sum(x) for key, x in self._engine.weights().items() if key in self._keys]
        return torch.stack(sums).tolist() if sums else []


def _weighted_sum(weight: Tensor) -> Tensor:
    """Of its bits. Each word counts by its place, or two rows could be swapped unnoticed."""
    flat = weight.contiguous().as_strided([weight.numel()], [1]).view(torch.uint8)
    words = flat if len(flat) % 4 or flat.storage_offset() % 4 else flat.view(torch.int32)
    factors = torch.arange(1, 2 * min(len(words), PIECE) + 1, 2, device=words.device)
    total = factors.new_zeros(())
    for piece in words.split(PIECE):
        total = 3 * total + (piece * factors[: len(piece)]).sum()  # in int64, which wraps around
    return total
