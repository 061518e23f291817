"""The optimizer over this device's boxes. Only the gradient's norm and Muon need to see more than those.

Each Muon matrix has one owner among the devices of its stage, who gets the boxes, orthogonalises the whole
matrix and sends the boxes back. The owner's replica then shares the result with the other replicas.
"""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lehr.config.mesh import AXES
from lehr.config.sharding import SHARDING, Box, Sharding, extent
from lehr.distributed.axes import Groups, sum_in_place
from lehr.kernels.newton_schulz import orthogonalise
from lehr.optim.muon import Muon
from lehr.optim.optimizer import MAX_STACK_ELEMENTS, Form, Optimizer

REPLICA = (*SHARDING, "tensor")


@dataclass(frozen=True)
class Matrix:
    shape: tuple[int, int]
    names: tuple[str, ...]  # of the parameters that make it up, row after row
    stack: int
    place: int  # in that stack

    @property
    def cost(self) -> int:
        return min(self.shape) ** 2 * (2 * max(self.shape) + min(self.shape))


def deal(matrices: Iterable[Matrix], owners: int) -> list[list[Matrix]]:
    """The costliest first, each to the owner who has the least so far."""
    dealt: list[list[Matrix]] = [[] for _ in range(owners)]
    loads = [(0, owner) for owner in range(owners)]
    for matrix in sorted(matrices, key=lambda matrix: (-matrix.cost, matrix.shape)):
        load, owner = loads[0]
        heapq.heapreplace(loads, (load + matrix.cost, owner))
        dealt[owner].append(matrix)
    return dealt


def in_rounds(matrices: Iterable[Matrix]) -> list[list[Matrix]]:
    """So that an owner holds only so much at a time."""
    rounds: list[list[Matrix]] = []
    held = math.inf
    for matrix in matrices:
        if held + math.prod(matrix.shape) > MAX_STACK_ELEMENTS:
            rounds.append([])
            held = 0
        rounds[-1].append(matrix)
        held += math.prod(matrix.shape)
    return rounds


class Round:
    """One exchange within a replica. `owned` has the matrices of each of its devices."""

    def __init__(
        self, owned: Sequence[Sequence[Matrix]], sharding: Sharding, group: dist.ProcessGroup
    ) -> None:
        self._group, self._mine = group, owned[group.rank()]
        self._all, rank = [matrix for matrices in owned for matrix in matrices], dist.get_rank()

        def boxes(matrices: Sequence[Matrix], rank: int) -> list[tuple[Matrix, Box]]:
            found: list[tuple[Matrix, Box]] = []
            for matrix in matrices:
                top = 0
                for name in matrix.names:
                    rows, columns = sharding.box(name, rank)
                    found.append((matrix, (slice(top + rows.start, top + rows.stop), columns)))
                    top += sharding.parameters[name].shape[0]
            return found

        def size(boxes: list[tuple[Matrix, Box]]) -> int:
            return sum(math.prod(extent(box)) for _, box in boxes)

        incoming = [boxes(self._mine, member) for member in dist.get_process_group_ranks(group)]
        self._boxes = [box for of_member in incoming for box in of_member]
        self._sent, self._received = (
            [size(boxes(matrices, rank)) for matrices in owned],
            list(map(size, incoming)),
        )

    def run(self, directions: list[Tensor], updates: list[Tensor], dtype: torch.dtype) -> None:
        own = [directions[matrix.stack][matrix.place, 0] for matrix in self._all]
        arrived = self._exchange(torch.cat(own), self._sent, self._received)
        stacks, whole = [], dict[Matrix, Tensor]()
        for shape, alike in groupby(self._mine, key=lambda matrix: matrix.shape):
            stacks.append(arrived.new_empty(len(matrices := list(alike)), *shape))
            whole.update(zip(matrices, stacks[-1], strict=True))
        boxes = [whole[matrix][box] for matrix, box in self._boxes]
        pieces = arrived.split([box.numel() for box in boxes]) if boxes else ()
        pieces = tuple(piece.view_as(box) for piece, box in zip(pieces, boxes, strict=True))
        if boxes:
            torch._foreach_copy_(boxes, pieces)
            for stack in stacks:
                stack.copy_(orthogonalise(stack, dtype))
            torch._foreach_copy_(pieces, boxes)
        returned = self._exchange(arrived.to(dtype), self._received, self._sent)
        targets = [updates[matrix.stack][matrix.place, 0] for matrix in self._all]
        torch._foreach_copy_(targets, returned.split([len(target) for target in targets]))

    def _exchange(self, flat: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if self._group.size() == 1:
            return flat
        result = flat.new_empty(sum(received))
        dist.all_to_all_single(result, flat, received, sent, self._group)
        return result


class ShardedOptimizer(Optimizer):
    def __init__(self, sharding: Sharding, groups: Groups, *settings: Any) -> None:
        self._sharding, mesh = sharding, groups.mesh
        super().__init__(*settings)
        self._everyone, self._replicas, replica = groups(*AXES), groups("replicate"), groups(*REPLICA)
        copies = [1 / mesh.count(*sharding.copied_along(name)) for name in self.parameters]
        self._shares = self.guard.state["mean"].new_tensor(copies)
        self._muons = [(multiple, group) for multiple, group in self.groups if isinstance(group, Muon)]
        matrices = [
            Matrix(muon.shape, names, stack, place)
            for stack, (_, muon) in enumerate(self._muons)
            for place, names in enumerate(muon.matrices)
        ]
        owned = deal(matrices, mesh.count("replicate", *REPLICA))[self._replicas.rank() :: mesh.replicate]
        rounds = zip_longest(*map(in_rounds, owned), fillvalue=())
        self._rounds = [Round(each, sharding, replica) for each in rounds]

    def _form(self, name: str) -> Form:
        sharding = self._sharding
        return Form(sharding.parameters[name].shape, (sharding.tensor_dim(name), sharding.is_matrix(name)))

    def _norm(self, gradients: dict[str, Tensor]) -> Tensor:
        """Every copy counts for a share, so that a fault in any one of them shows."""
        norms = [torch.linalg.vector_norm(gradients[name]) for name in self.parameters]
        squares = (torch.stack(norms).square() * self._shares).sum() if norms else self._shares.sum()
        dist.all_reduce(squares, group=self._everyone)
        return squares.sqrt()

    def _update(self, gradients: dict[str, Tensor], rate: float, accepted: Tensor) -> None:
        for multiple, group in self.groups:
            if not isinstance(group, Muon):
                group.step([gradients[name] for name in group.parameters], rate * multiple, accepted)
        muons = [muon for _, muon in self._muons]
        directions = [
            muon.directions([gradients[name] for name in muon.parameters], accepted) for muon in muons
        ]
        updates = [torch.zeros_like(stack, dtype=muons[0].dtype) for stack in directions]
        for exchange in self._rounds:
            exchange.run(directions, updates, muons[0].dtype)
        sum_in_place(updates, self._replicas)  # all but one term of each sum are 0
        for (multiple, muon), stack, update in zip(self._muons, directions, updates, strict=True):
            muon.apply(stack.copy_(update), rate * multiple, accepted)
