"""Process groups along the mesh's axes, and the differentiable exchanges that the layers make in them."""

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives  # gives the operators below their gradients
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lehr.config.mesh import Mesh, grid_of

# torch renames the functions around these between versions. A compiler can trace them.
collectives = torch.ops._c10d_functional


@dataclass(frozen=True)
class Axis:
    """This device's place in a group. Tensors are [rows, positions, ...]."""

    index: int = 0
    size: int = 1
    group: str = ""

    def own(self, x: Tensor, dim: int = 1) -> Tensor:
        length = x.shape[dim] // self.size
        return x.narrow(dim, self.index * length, length)

    def gather(self, x: Tensor) -> Tensor:
        """Every device's positions."""
        if self.size == 1:
            return x
        parts = collectives.all_gather_into_tensor(x.contiguous(), self.size, self.group)
        return collectives.wait_tensor(parts).unflatten(0, (self.size, -1)).transpose(0, 1).flatten(1, 2)

    def scatter(self, x: Tensor) -> Tensor:
        """The sum over devices, at this one's positions."""
        if self.size == 1:
            return x
        parts = x.unflatten(1, (self.size, -1)).transpose(0, 1).flatten(0, 1).contiguous()
        return collectives.wait_tensor(collectives.reduce_scatter_tensor(parts, "sum", self.size, self.group))

    def sum(self, x: Tensor) -> Tensor:
        if self.size == 1:
            return x
        return collectives.wait_tensor(collectives.all_reduce(x.contiguous(), "sum", self.group))

    def exchange(self, x: Tensor, split: int, join: int) -> Tensor:
        """Deals out the dimension `split`, and gets all of the dimension `join` for it."""
        if self.size == 1:
            return x
        parts = x.unflatten(split, (self.size, -1)).movedim(split, 0).contiguous()
        one_each = [1] * self.size
        return self.deal(parts, one_each, one_each).movedim(0, join).flatten(join, join + 1)

    def deal(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """So many along the first dimension go to each device, and so many come from each."""
        return collectives.wait_tensor(
            collectives.all_to_all_single(x.contiguous(), received, sent, self.group)
        )


class Groups:
    """Every process must ask for the same groups in the same order, the first time."""

    def __init__(self, mesh: Mesh, device: torch.device, timeout: timedelta) -> None:
        self.mesh = mesh
        self.rank = dist.get_rank()
        self._device = device
        self._timeout = timeout
        self._made: dict[tuple[str, ...], dist.ProcessGroup] = {}

    def __call__(self, *axes: str) -> dist.ProcessGroup:
        key = tuple(axis for axis in grid_of(*axes) if axis in axes and self.mesh.count(axis) > 1)
        if key not in self._made:
            backend = "nccl" if self._device.type == "cuda" and dist.get_backend() != "fake" else None
            groups = self.mesh.groups(*key)
            self._made[key] = own = dist.new_subgroups_by_enumeration(groups, self._timeout, backend)[0]
            if key:  # NCCL connects at a group's first use, which must not be when memory is fullest
                dist.all_reduce(torch.zeros(1, device=self._device), group=own)
        return self._made[key]

    def axis(self, *axes: str) -> Axis:
        size = self.mesh.count(*axes)
        return Axis(self.mesh.index(self.rank, *axes), size, self(*axes).group_name) if size > 1 else Axis()

    def for_sharding(self, replicas: str, shards: tuple[str, ...]) -> DeviceMesh:
        """Along these axes."""
        if self.mesh.count(replicas) == 1:
            return DeviceMesh.from_group(self(*shards), self._device.type, mesh_dim_names=("shard",))
        ranks = next(group for group in self.mesh.groups(replicas, *shards) if self.rank in group)
        grid = torch.tensor(ranks).view(self.mesh.count(replicas), -1)
        groups = [self(replicas), self(*shards)]
        return DeviceMesh.from_group(groups, self._device.type, grid, mesh_dim_names=("replicate", "shard"))


def sum_in_place(tensors: list[Tensor], group: dist.ProcessGroup) -> None:
    """Over the group, in one message."""
    if tensors and group.size() > 1:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat, group=group)
        sums = flat.split([tensor.numel() for tensor in tensors])
        torch._foreach_copy_(
            tensors, [part.view_as(tensor) for part, tensor in zip(sums, tensors, strict=True)]
        )
