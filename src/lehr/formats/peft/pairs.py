"""The two factors of an adapter, and the ways of rewriting them that leave their product as it is."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Pair(NamedTuple):
    """Adds `scale * b @ a` to a weight. Those of a stack have the experts as a first dimension."""

    a: Tensor  # [rank, columns]
    b: Tensor  # [rows, rank]
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.b.shape[:-1], self.a.shape[-1])

    def added_to(self, weight: Tensor) -> Tensor:
        return (self.b @ self.a).mul_(self.scale).add_(weight)

    def at_scale(self, scale: float) -> "Pair":
        return Pair(self.a, self.b * (self.scale / scale), scale)

    def transposed(self) -> "Pair":
        return Pair(self.b.mT, self.a.mT, self.scale)

    def widened(self, rank: int) -> "Pair":
        """With zeros."""
        further = rank - self.rank
        return Pair(F.pad(self.a, (0, 0, 0, further)), F.pad(self.b, (0, further)), self.scale)

    def narrowed(self) -> "Pair":
        """Without the ranks that add nothing, and so perhaps without any."""
        return self._only(self.b.flatten(0, -2).any(0))

    def without_padding(self) -> "Pair":
        """Ranks that are zero in both factors could never learn."""
        return self._only(self.b.flatten(0, -2).any(0) | self.a.mT.flatten(0, -2).any(0))

    def _only(self, kept: Tensor) -> "Pair":
        return Pair(self.a[..., kept, :], self.b[..., kept], self.scale)


def summed(pairs: Sequence[Pair]) -> Pair:
    """Its rank is the sum of theirs."""
    scale = pairs[0].scale
    factors_b = [pair.at_scale(scale).b for pair in pairs]
    return Pair(torch.cat([pair.a for pair in pairs], -2), torch.cat(factors_b, -1), scale)


def stacked(pairs: dict[int, Pair], experts: int) -> Pair:
    """From those of some of the experts."""
    first = next(iter(pairs.values()))
    rank = max(pair.rank for pair in pairs.values())
    nothing = Pair(first.a[:0], first.b[:, :0], first.scale)
    alike = [pairs.get(expert, nothing).at_scale(first.scale).widened(rank) for expert in range(experts)]
    return Pair(torch.stack([pair.a for pair in alike]), torch.stack([pair.b for pair in alike]), first.scale)


def flattened(stack: Pair) -> Pair:
    """As peft stores it: the rows of `a` go expert by expert, and the columns of `b` rank by rank."""
    return Pair(stack.a.flatten(0, 1), stack.b.permute(1, 2, 0).flatten(1), stack.scale)


def unflattened(pair: Pair, experts: int) -> Pair:
    factor_b = pair.b.unflatten(1, (-1, experts)).permute(2, 0, 1)
    return Pair(pair.a.unflatten(0, (experts, -1)), factor_b, pair.scale)
