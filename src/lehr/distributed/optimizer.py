"""The optimizer over this rank's shards. Only the gradient's norm and Muon need to see more than those.

Each Muon matrix has one owner among the ranks of its stage, who gets the shards, orthogonalises the whole
matrix and sends the shards back. The owner's replica then shares the result with the other replicas.
`expert_muon.py` does the like for stacks of experts.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest

import torch
import torch.distributed as dist
from torch import Tensor

from lehr.config.mesh import AXES
from lehr.config.sharding import SHARDING, Shard, Sharding, extent
from lehr.distributed.axes import Groups, sum_in_place
from lehr.distributed.dealing import deal_by_cost
from lehr.distributed.expert_muon import ExpertExchange
from lehr.distributed.moments import places
from lehr.engine.setup import Setup
from lehr.kernels.newton_schulz import orthogonalise_in_place
from lehr.optim.expert_muon import ExpertMuon
from lehr.optim.moments import Place
from lehr.optim.muon import Muon
from lehr.optim.optimizer import MAX_STACK_ELEMENTS, Optimizer
from lehr.optim.update import Form
from lehr.plugins import Plugins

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
    return deal_by_cost(sorted(matrices, key=lambda matrix: matrix.shape), owners, lambda matrix: matrix.cost)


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
    """One exchange within a replica. `owned` has the matrices of each of its ranks."""

    def __init__(
        self,
        owned: Sequence[Sequence[Matrix]],
        sharding: Sharding,
        group: dist.ProcessGroup,
        may_be_native: bool = False,
    ) -> None:
        self._may_be_native = may_be_native
        self._group = group
        self._mine = owned[group.rank()]
        self._all = [matrix for matrices in owned for matrix in matrices]

        def shards(matrices: Sequence[Matrix], rank: int) -> list[tuple[Matrix, Shard]]:
            found: list[tuple[Matrix, Shard]] = []
            for matrix in matrices:
                top = 0
                for name in matrix.names:
                    rows, columns = sharding.shard(name, rank)
                    found.append((matrix, (slice(top + rows.start, top + rows.stop), columns)))
                    top += sharding.parameters[name].shape[0]
            return found

        def size(shards: list[tuple[Matrix, Shard]]) -> int:
            return sum(math.prod(extent(shard)) for _, shard in shards)

        incoming = [shards(self._mine, member) for member in dist.get_process_group_ranks(group)]
        self._shards = [shard for of_member in incoming for shard in of_member]
        self._sent = [size(shards(matrices, dist.get_rank())) for matrices in owned]
        self._received = [size(of_member) for of_member in incoming]

    def run(self, directions: list[Tensor], updates: list[Tensor], dtype: torch.dtype) -> None:
        own = [directions[matrix.stack][matrix.place, 0] for matrix in self._all]
        arrived = self._exchange(torch.cat(own), self._sent, self._received)
        if self._mine:
            self._orthogonalise(arrived, dtype)
        returned = self._exchange(arrived.to(dtype), self._received, self._sent)
        targets = [updates[matrix.stack][matrix.place, 0] for matrix in self._all]
        torch._foreach_copy_(targets, returned.split([len(target) for target in targets]))

    def _orthogonalise(self, arrived: Tensor, dtype: torch.dtype) -> None:
        """In place: the shards are put together, and taken apart again."""
        stacks = []
        whole: dict[Matrix, Tensor] = {}
        for shape, alike in groupby(self._mine, key=lambda matrix: matrix.shape):
            matrices = list(alike)
            stacks.append(arrived.new_empty(len(matrices), *shape))
            whole.update(zip(matrices, stacks[-1], strict=True))
        places = [whole[matrix][shard] for matrix, shard in self._shards]
        flat_pieces = arrived.split([place.numel() for place in places])
        pieces = [piece.view_as(place) for piece, place in zip(flat_pieces, places, strict=True)]
        torch._foreach_copy_(places, pieces)
        for stack in stacks:
            orthogonalise_in_place(stack, dtype, self._may_be_native)
        torch._foreach_copy_(pieces, places)

    def _exchange(self, flat: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if self._group.size() == 1:
            return flat
        result = flat.new_empty(sum(received))
        dist.all_to_all_single(result, flat, received, sent, self._group)
        return result


class ShardedOptimizer(Optimizer):
    def __init__(
        self,
        parameters: dict[str, Tensor],
        setup: Setup,
        plugins: Plugins,
        sharding: Sharding,
        groups: Groups,
        device: torch.device,
    ) -> None:
        self._sharding = sharding
        self._places = places(setup.groups, sharding, groups, setup.optimizer.storage)
        dtype = setup.execution.dtype
        super().__init__(parameters, setup.groups, setup.optimizer, setup.skip_spikes, dtype, device, plugins)
        mesh = groups.mesh
        self._everyone = groups(*AXES)
        self._replicas = groups("replicate")
        replica = groups(*REPLICA)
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
        self._rounds = [Round(each, sharding, replica, setup.optimizer.native_muon) for each in rounds]
        has_stacks = any(part.is_stack for part in setup.parameters.values())  # transformers' models too
        self._experts = ExpertExchange(sharding, groups, dtype) if has_stacks else None

    def _form(self, name: str) -> Form:
        sharding = self._sharding
        return Form(sharding.parameters[name].shape, (sharding.tensor_dim(name), sharding.is_matrix(name)))

    def _place(self, name: str) -> Place:
        return self._places[name]

    def _norm(self, gradients: dict[str, Tensor]) -> Tensor:
        """Every copy counts for a share, so that a fault in any one of them shows."""
        norms = [torch.linalg.vector_norm(gradients[name]) for name in self.parameters]
        squares = (torch.stack(norms).square() * self._shares).sum() if norms else self._shares.sum()
        dist.all_reduce(squares, group=self._everyone)
        return squares.sqrt()

    def _update(self, gradients: dict[str, Tensor], rate: float, accepted: Tensor) -> None:
        for multiple, group in self.groups:
            if not isinstance(group, Muon | ExpertMuon):
                group.step([gradients[name] for name in group.parameters], rate * multiple, accepted)
        if self._experts:
            muons = [
                (rate * multiple, group) for multiple, group in self.groups if isinstance(group, ExpertMuon)
            ]
            self._experts.step(muons, gradients, accepted)
        self._update_matrices(gradients, rate, accepted)

    def _update_matrices(self, gradients: dict[str, Tensor], rate: float, accepted: Tensor) -> None:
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
