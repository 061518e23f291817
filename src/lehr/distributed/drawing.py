"""Initial weights on a mesh. No part of a matrix can be drawn without all that comes before it.

So each matrix is dealt to one of the ranks that hold a part or a copy of it. In rounds of one matrix a rank,
that one draws it and hands the shards to its replica, which at the end hands them to the other replicas.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from lehr.config.sharding import SHARDING, Sharding
from lehr.config.start import Init
from lehr.distributed.axes import Groups
from lehr.distributed.dealing import deal_by_cost
from lehr.distributed.team import Team
from lehr.model.initialise import initial_weights, is_random
from lehr.spec.parameters import Parameters


class Matrix(NamedTuple):
    name: str
    expert: int | None = None  # in a stack


class Drawing:
    def __init__(self, shards: Mapping[str, Tensor], sharding: Sharding, groups: Groups, team: Team) -> None:
        self._shards = shards
        self._sharding = sharding
        self._mesh = sharding.mesh
        self._groups = groups
        self._team = team

    def fill(self, parameters: Parameters, seed: int, init: Init) -> list[str]:
        """Every rank passes the same. Returns the names that it has filled; the rest cost little to draw."""
        shared = [
            name for name, part in parameters.items() if is_random(part, init) and self._is_shared(name)
        ]
        axes = dict.fromkeys(map(self._replica_axis, shared))
        replicas = {axis: self._groups(axis) for axis in axes if self._mesh.count(axis) > 1}
        names = [name for name in shared if name in self._shards]
        drawers = self._drawers(names)

        own = (matrix for matrix, drawer in drawers.items() if drawer == self._team.rank)
        while any(turns := self._team.all_gather(next(own, None))):
            matrix = turns[self._team.rank]
            into = {
                drawer: self._own_part(drawn)
                for drawer, drawn in enumerate(turns)
                if drawn and drawers.get(drawn) == drawer and self._is_in_own_replica(drawer, drawn.name)
            }
            self._team.exchange(self._drawn_parts(matrix, seed, init) if matrix else {}, into)

        for matrix, drawer in drawers.items():
            axis = self._replica_axis(matrix.name)
            part = self._own_part(matrix)
            if axis in replicas and part.numel():
                dense = part.contiguous()
                dist.broadcast(dense, group=replicas[axis], group_src=self._mesh.index(drawer, axis))
                part.copy_(dense)
        return names

    def _is_shared(self, name: str) -> bool:
        return self._sharding.is_matrix(name) and self._mesh.count(*self._axes(name)) > 1

    def _axes(self, name: str) -> tuple[str, ...]:
        """Those along which ranks need the same matrices. The first is that of the replicas."""
        sharding = self._sharding
        if not sharding.parameters[name].is_stack:
            return ("replicate", *SHARDING, "tensor")
        cuts_matrices = sharding.shard_dim(name) > 0
        return ("expert_replicate", *(sharding.expert_sharding if cuts_matrices else ()))

    def _replica_axis(self, name: str) -> str:
        """Without expert ranks the two are the same, and a second group would only cost memory."""
        return self._axes(name)[0] if self._mesh.expert > 1 else "replicate"

    def _is_in_own_replica(self, rank: int, name: str) -> bool:
        axis = self._replica_axis(name)
        return self._mesh.index(rank, axis) == self._mesh.index(self._team.rank, axis)

    def _ranks_along(self, axes: tuple[str, ...]) -> list[int]:
        return next(group for group in self._mesh.groups(*axes) if self._team.rank in group)

    def _drawers(self, names: list[str]) -> dict[Matrix, int]:
        """Of the matrices that this rank needs, in an order that its replicas have too."""
        by_axes: dict[tuple[str, ...], list[Matrix]] = defaultdict(list)
        for name in names:
            matrices = by_axes[self._axes(name)]
            if self._sharding.parameters[name].is_stack:
                experts = self._sharding.shard(name, self._team.rank)[0]
                matrices.extend(Matrix(name, expert) for expert in range(experts.start, experts.stop))
            else:
                matrices.append(Matrix(name))
        drawers: dict[Matrix, int] = {}
        for axes, matrices in by_axes.items():
            ranks = self._ranks_along(axes)
            for rank, dealt in zip(ranks, deal_by_cost(matrices, len(ranks), self._size), strict=True):
                drawers |= dict.fromkeys(dealt, rank)
        return drawers

    def _size(self, matrix: Matrix) -> int:
        part = self._sharding.parameters[matrix.name]
        return part.size // part.shape[0] if part.is_stack else part.size

    def _own_part(self, matrix: Matrix) -> Tensor:
        if matrix.expert is None:
            return self._shards[matrix.name]
        first = self._sharding.shard(matrix.name, self._team.rank)[0].start
        return self._shards[matrix.name][matrix.expert - first]

    def _drawn_parts(self, matrix: Matrix, seed: int, init: Init) -> dict[int, Tensor]:
        """By the ranks of this replica that hold them."""
        name, expert = matrix
        wanted = () if expert is None else (slice(expert, expert + 1),)
        ((_, whole),) = initial_weights({name: self._sharding.parameters[name]}, seed, init, {name: wanted})
        shards = {rank: self._sharding.shard(name, rank) for rank in self._ranks_along(self._axes(name)[1:])}
        if expert is None:
            return {rank: whole[shard] for rank, shard in shards.items()}
        return {rank: whole[0][shard[1:]] for rank, shard in shards.items()}
