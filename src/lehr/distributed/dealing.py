"""Work in pieces of unequal cost, shared out so that every rank arrives at the same plan without asking."""

import heapq
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def deal_by_cost(pieces: Iterable[T], owners: int, cost: Callable[[T], int]) -> list[list[T]]:
    """The costliest first, each to the owner who has the least so far. Equals keep their order."""
    dealt: list[list[T]] = [[] for _ in range(owners)]
    loads = [(0, owner) for owner in range(owners)]
    for piece in sorted(pieces, key=cost, reverse=True):
        load, owner = loads[0]
        heapq.heapreplace(loads, (load + cost(piece), owner))
        dealt[owner].append(piece)
    return dealt
