"""Whole weights out of the ranks' shards, for any number of ranks at once and one weight at a time on each.

It goes in rounds, in which every rank names a weight or none, and all send the shards that are asked for.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lehr.config.sharding import Sharding
from lehr.distributed.team import Team
from lehr.model.network import type_of


class WholeWeights:
    """Between a first `fetch` and the next `serve`, the team must meet in no other way."""

    def __init__(self, shards: Mapping[str, Tensor], sharding: Sharding, team: Team) -> None:
        self._shards = shards
        self._sharding = sharding
        self._team = team

    def fetch(self, name: str) -> Tensor:
        """A stored tensor, in main memory."""
        part = self._sharding.parameters[name]
        whole = torch.empty(part.shape, dtype=type_of(part))
        holders = self._holders(name, self._team.rank)
        into = {rank: whole[self._sharding.shard(name, rank)] for rank in holders}
        self._exchange(self._team.all_gather(name), into)
        return whole

    def serve(self) -> None:
        """Until all have come here."""
        while any(wanted := self._team.all_gather(None)):
            self._exchange(wanted, {})

    def _exchange(self, wanted: Sequence[str | None], into: Mapping[int, Tensor]) -> None:
        asked = {rank: name for rank, name in enumerate(wanted) if name and name in self._shards}
        sent = {
            rank: self._shards[name]
            for rank, name in asked.items()
            if self._team.rank in self._holders(name, rank)
        }
        self._team.exchange(sent, into)

    def _holders(self, name: str, asker: int) -> list[int]:
        """In the asker's own replica, or the first one would do all the sending."""
        mesh = self._sharding.mesh
        replicas = self._sharding.copied_along(name)[0]
        offset = mesh.index(asker, replicas) * mesh.stride(replicas)
        return [rank + offset for rank in self._sharding.holders(name)]
