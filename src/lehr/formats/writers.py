"""The ranks that write a model's files together, and which tensors each of them takes.

A file is written from one node only: a network file system may lose what two nodes write into one page.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from lehr.distributed.dealing import deal_by_cost
from lehr.distributed.team import Team

T = TypeVar("T")


@dataclass(frozen=True)
class Writers:
    """By default one process."""

    team: Team = field(default_factory=Team)
    nodes: Sequence[Sequence[int]] = ((0,),)  # the ranks that write, by node
    meet: Callable[[], None] = lambda: None  # returns once all of the team have called it

    def own(self, pieces: Iterable[T], size: Callable[[T], int]) -> list[T]:
        """This rank's share of what any of them can do."""
        return self._own_among([rank for node in self.nodes for rank in node], pieces, size)

    def own_keys(
        self, files: Mapping[str, Sequence[str]], sizes: Mapping[str, int], source: Callable[[str], Hashable]
    ) -> list[str]:
        """Of those in the files. Keys that are made from the same `source` stay together."""

        def size(keys: Sequence[str]) -> int:
            return sum(sizes[key] for key in keys)

        for ranks, dealt in zip(self.nodes, deal_by_cost(files.values(), len(self.nodes), size), strict=True):
            if self.team.rank in ranks:
                by_source = defaultdict(list)
                for key in (key for keys in dealt for key in keys):
                    by_source[source(key)].append(key)
                return [key for keys in self._own_among(ranks, by_source.values(), size) for key in keys]
        return []

    def _own_among(self, ranks: Sequence[int], pieces: Iterable[T], size: Callable[[T], int]) -> list[T]:
        """The largest first, so that ranks which wait for each other have about as much to do meanwhile."""
        return dict(zip(ranks, deal_by_cost(pieces, len(ranks), size), strict=True)).get(self.team.rank, [])


ALONE = Writers()
