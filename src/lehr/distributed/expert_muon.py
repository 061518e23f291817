"""Muon for experts that several ranks hold: as copies, or in parts where there are too few to go round.

Each expert is orthogonalised once. The replicas take a share each, and within a replica the parts meet on one
rank. A rank that alone has whole experts needs none of this.
"""

from collections import defaultdict

import torch
from torch import Tensor

from lehr.config.sharding import Sharding, cut
from lehr.distributed.axes import Groups, sum_in_place
from lehr.kernels.newton_schulz import orthogonalise_in_place
from lehr.optim.expert_muon import Directions, ExpertMuon
from lehr.optim.optimizer import MAX_STACK_ELEMENTS, stack_elements


class ExpertExchange:
    def __init__(self, sharding: Sharding, groups: Groups, dtype: torch.dtype) -> None:
        self._sharding = sharding
        self._dtype = dtype
        self._replicas = groups("expert_replicate")
        self._shards = groups.axis(*sharding.expert_sharding)

    def step(
        self, muons: list[tuple[float, ExpertMuon]], gradients: dict[str, Tensor], accepted: Tensor
    ) -> None:
        """Each with its learning rate. All layers go together, so that there is work for every rank."""
        pending = []
        for rate, muon in muons:
            own = [gradients[name] for name in muon.parameters]
            if self._replicas.size() > 1 or any(map(self._sharding.shard_dim, muon.parameters)):
                pending += [(rate, muon, directions) for directions in muon.directions(own, accepted)]
            else:
                muon.step(own, rate, accepted)
        self._orthogonalise([directions for _, _, directions in pending])
        for rate, muon, updates in pending:
            muon.apply(updates, rate, accepted)

    def _orthogonalise(self, directions: list[Directions]) -> None:
        """In place, and in rounds, so that a rank holds only so much at a time."""
        alike: dict[tuple[int, torch.Size], list[Tensor]] = defaultdict(list)
        for names, _, stack in directions:
            alike[self._sharding.shard_dim(names[0]), stack.shape[1:]].append(stack)
        for (dim, _), stacks in alike.items():
            size = max(1, MAX_STACK_ELEMENTS // max(stack.numel() for stack in stacks))
            for first in range(0, len(stacks), size):
                together = stacks[first : first + size]
                updates = self._over_replicas(torch.cat(together), dim)
                torch._foreach_copy_(together, updates.split([len(stack) for stack in together]))

    def _over_replicas(self, stack: Tensor, dim: int) -> Tensor:
        own = cut(len(stack), self._replicas.rank(), self._replicas.size())
        updates = torch.zeros_like(stack, dtype=self._dtype)
        updates[own] = self._over_shards(stack[own], dim) if dim else self._whole(stack[own])
        sum_in_place([updates], self._replicas)  # all but one term of each sum are 0
        return updates

    def _over_shards(self, parts: Tensor, dim: int) -> Tensor:
        """The rows of joined matrices meet in another order, which does not matter to the result."""
        shards = self._shards
        shares = (cut(len(parts), index, shards.size) for index in range(shards.size))
        sent = [share.stop - share.start for share in shares]
        received = [sent[shards.index]] * shards.size
        whole = torch.cat(shards.deal(parts, sent, received).split(received), dim)
        return shards.deal(torch.cat(self._whole(whole).chunk(shards.size, dim)), received, sent)

    def _whole(self, stack: Tensor) -> Tensor:
        """It uses `stack` as working memory."""
        size = max(1, stack_elements(stack.device.type) // stack.shape[1:].numel())
        for first in range(0, len(stack), size):
            orthogonalise_in_place(stack[first : first + size], self._dtype)
        return stack.to(self._dtype)
