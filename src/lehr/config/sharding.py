"""Which rank holds which shard of each parameter. A shard is always one slice in each dimension.

The pipeline axis deals out layers. The tensor axis cuts a parameter as its layer's spec says. The shard and
context axes together then cut every matrix by rows.
"""

from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

from lehr.config.mesh import Mesh
from lehr.config.run import Run
from lehr.config.trainable import all_parameters
from lehr.spec.block import BlockSpec
from lehr.spec.model import ModelSpec
from lehr.spec.parameters import Parameters

Shard = tuple[slice, ...]

SHARDING = ("shard", "context")
_MATRICES = ("hidden", "embedding", "head", "adapter")  # vectors are small, and stay whole and in fp32


class Misfit(NamedTuple):
    axis: str
    reason: str


def cut(length: int, index: int, count: int) -> slice:
    """Along the tensor axis: no part is empty, and none more than one longer than another."""
    return slice(length * index // count, length * (index + 1) // count)


def extent(shard: Shard) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in shard)


def misfit(mesh: Mesh, spec: ModelSpec) -> Misfit | None:
    """The axis that does not divide the model, if there is one."""
    if mesh.stages > spec.layers:
        return Misfit("pipeline", f"{mesh.stages} stages are more than the model's {spec.layers} layers")
    ways = mesh.count("context", "tensor")
    for block in spec.cycle:
        count, unit = block.mixer.independent_parts(spec.hidden_size)
        if count % mesh.tensor:
            return Misfit("tensor", f"{mesh.tensor} devices do not divide the model's {count} {unit}")
        if count % ways:
            product = " (context times tensor)" if mesh.tensor > 1 else ""
            return Misfit("context", f"{ways} devices{product} do not divide the model's {count} {unit}")
        if mesh.tensor > spec.vocab_size or (block.ffn and mesh.tensor > block.ffn.size):
            return Misfit("tensor", f"{mesh.tensor} devices are more than the model's ffn_size or vocab_size")
    return None


@lru_cache(maxsize=256)
def balanced_stages(spec: ModelSpec, seq_len: int, count: int) -> tuple[range, ...]:
    """Each stage's layers, such that the slowest is as fast as can be. The last also has the head."""
    width = spec.hidden_size

    def cost(block: BlockSpec) -> int:
        multiplied = sum(part.active_size for part in block.parameters(width).values())
        return 6 * multiplied + block.flops_per_token(width, seq_len)

    known = {block: cost(block) for block in spec.cycle}
    costs = [known[block] for block in spec.blocks]
    costs[-1] += 6 * spec.vocab_size * width

    def dealt(limit: int) -> list[range]:
        """From the end, since early stages hold the most micro-batches and had better be light."""
        stages = []
        end = spec.layers
        for stages_before in reversed(range(count)):
            start = end - 1
            load = costs[start]
            while start > stages_before and load + costs[start - 1] <= limit:
                start -= 1
                load += costs[start]
            stages.append(range(start, end))
            end = start
        return stages[::-1]

    limits = range(max(costs), sum(costs) + 1)
    lowest = bisect_left(limits, True, key=lambda limit: dealt(limit)[0].start == 0)
    return tuple(dealt(limits[lowest]))


class Sharding:
    def __init__(self, mesh: Mesh, spec: ModelSpec, parameters: Parameters, seq_len: int) -> None:
        self.mesh = mesh
        self.spec = spec
        self.parameters = parameters
        self.stages = balanced_stages(spec, seq_len, mesh.stages)

    @classmethod
    def of(cls, run: Run, spec: ModelSpec) -> "Sharding":
        return cls(run.mesh, spec, all_parameters(run, spec), max(phase.seq_len or 1 for phase in run.phases))

    def stage_of(self, name: str) -> int:
        """The one that trains and saves it. The last stage has a copy of a tied table."""
        layer = min(self.spec.layer_of(name), self.spec.layers - 1)
        return bisect_left(self.stages, True, key=lambda layers: layer < layers.stop)

    def is_matrix(self, name: str) -> bool:
        return self.parameters[name].role in _MATRICES

    def tensor_dim(self, name: str) -> int | None:
        """The dimension that the tensor axis cuts."""
        split = self.parameters[name].split
        if split is None or (split.heads and split.heads % self.mesh.tensor):
            return None
        return split.dim

    def copied_along(self, name: str) -> tuple[str, ...]:
        """The axes along which ranks hold the same shard."""
        axes = ["replicate"]
        if not self.is_matrix(name):
            axes += SHARDING
        if self.tensor_dim(name) is None:
            axes.append("tensor")
        return tuple(axes)

    def gathered(self, name: str, rank: int) -> Shard:
        """What a rank computes with: its part along the tensor axis."""
        shape = self.parameters[name].shape
        sides = [slice(0, length) for length in shape]
        dim = self.tensor_dim(name)
        if dim is not None:
            sides[dim] = cut(shape[dim], self.mesh.index(rank, "tensor"), self.mesh.tensor)
        return tuple(sides)

    def shard(self, name: str, rank: int) -> Shard:
        """What a rank stores. Rows are cut as FSDP cuts them, so the last shards may be short or empty."""
        gathered = self.gathered(name, rank)
        if not self.is_matrix(name):
            return gathered
        rows, *rest = gathered
        size = -(-(rows.stop - rows.start) // self.mesh.count(*SHARDING))
        start = min(rows.stop, rows.start + size * self.mesh.index(rank, *SHARDING))
        return slice(start, min(rows.stop, start + size)), *rest

    def holders(self, name: str) -> list[int]:
        """Ranks whose shards make up the parameter once."""
        mesh = self.mesh
        copies = self.copied_along(name)
        first = self.stage_of(name) % mesh.pipeline * mesh.stride("pipeline")
        replica = range(first, first + mesh.stride("replicate"))
        return [rank for rank in replica if not mesh.index(rank, *copies)]
