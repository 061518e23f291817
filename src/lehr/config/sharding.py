"""Which rank holds which shard of each parameter. A shard is always one slice in each dimension.

The pipeline axis deals out layers. The tensor axis cuts a parameter as its layer's spec says. The shard and
context axes together then cut every matrix by rows.

A stack of experts is dealt out whole expert by whole expert, and what is left of the shard axis then cuts a
rank's experts together with the context axis.

A frozen weight in NF4 is cut as the codes and scales that hold it, so no layout changes its values.
"""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from lehr.config.frozen import NF4_BLOCK, stored_parameters
from lehr.config.mesh import Mesh
from lehr.config.optimizer import FrozenType
from lehr.config.run import Run
from lehr.config.trainable import all_parameters
from lehr.spec.block import BlockSpec
from lehr.spec.experts import ExpertsSpec
from lehr.spec.model import ModelSpec
from lehr.spec.parameters import Parameter, Parameters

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
        dense = block.ffn.shared if isinstance(block.ffn, ExpertsSpec) else block.ffn
        if mesh.tensor > spec.vocab_size or (dense and mesh.tensor > dense.size):
            key = "ffn_size" if dense is block.ffn else "shared_expert_size"
            return Misfit("tensor", f"{mesh.tensor} devices are more than the model's {key} or vocab_size")
    return _expert_misfit(mesh, spec) if mesh.expert > 1 else None


def _expert_misfit(mesh: Mesh, spec: ModelSpec) -> Misfit | None:
    counts = _expert_counts(spec)
    if not counts:
        return Misfit("expert", "the model has no experts (`model.experts`) to share out")
    for count in counts:
        if count % mesh.expert:
            return Misfit("expert", f"{mesh.expert} devices do not divide the model's {count} experts")
    data = mesh.count("replicate", "shard")
    if data % mesh.expert:
        taken_from = f"the data-parallel ones, of which there are {data} (replicate times shard)"
        return Misfit("expert", f"{mesh.expert} devices do not divide {taken_from}")
    return None


def _expert_counts(spec: ModelSpec) -> list[int]:
    return [block.ffn.experts for block in spec.cycle[: spec.layers] if isinstance(block.ffn, ExpertsSpec)]


def expert_axes(mesh: Mesh, spec: ModelSpec) -> tuple[str, ...]:
    """Those that deal out the experts, and along which tokens travel to them.

    The tensor axis's ranks have positions of their own, so they join in if there are experts enough.
    """
    divides = all(count % mesh.count("expert", "tensor") == 0 for count in _expert_counts(spec))
    return ("expert", "tensor") if divides else ("expert",)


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


def _tensor_dim(parameter: Parameter, ranks: int) -> int | None:
    split = parameter.split
    if split is None or (split.heads and split.heads % ranks):
        return None
    return split.dim


def _cuts_blocks(matrix: Parameter, ranks: int) -> bool:
    """Whether a tensor axis would part weights that share a scale in NF4."""
    dim = _tensor_dim(matrix, ranks)
    if dim is None or ranks == 1 or matrix.is_stack:
        return False
    return matrix.shape[1] % (NF4_BLOCK * ranks if dim == 1 else NF4_BLOCK) > 0


class Sharding:
    def __init__(
        self,
        mesh: Mesh,
        spec: ModelSpec,
        parameters: Parameters,
        seq_len: int,
        frozen: Mapping[str, FrozenType] | None = None,
    ) -> None:
        self.mesh = mesh
        self.spec = spec
        frozen = frozen or {}
        in_nf4 = {name: parameters[name] for name, kind in frozen.items() if kind == "nf4"}
        # Every rank of the tensor axis holds all of these, and uses its part.
        self.uncut = {name: part for name, part in in_nf4.items() if _cuts_blocks(part, mesh.tensor)}
        whole = {name: replace(part, split=None) for name, part in self.uncut.items()}
        self.parameters = stored_parameters(parameters | whole, frozen)
        self._quantized = self.parameters.keys() - parameters.keys()
        self.stages = balanced_stages(spec, seq_len, mesh.stages)
        self.expert_axes = expert_axes(mesh, spec)
        self.expert_sharding = tuple(
            axis for axis in ("expert_shard", "context", "tensor") if axis not in self.expert_axes
        )

    @classmethod
    def of(cls, run: Run, spec: ModelSpec) -> "Sharding":
        return cls(run.mesh, spec, all_parameters(run, spec), max(phase.seq_len or 1 for phase in run.phases))

    @property
    def has_experts_apart(self) -> bool:
        """Whether the experts lie on the ranks otherwise than the rest of their block does."""
        return self.mesh.count("expert", "tensor") > 1 and bool(_expert_counts(self.spec))

    def stage_of(self, name: str) -> int:
        """The one that trains and saves it. The last stage has a copy of a tied table."""
        layer = min(self.spec.layer_of(name), self.spec.layers - 1)
        return bisect_left(self.stages, True, key=lambda layers: layer < layers.stop)

    def is_matrix(self, name: str) -> bool:
        return self.parameters[name].role in _MATRICES

    def tensor_dim(self, name: str) -> int | None:
        """The dimension that the tensor axis cuts."""
        return _tensor_dim(self.parameters[name], self.mesh.tensor)

    def sharded_along(self, name: str) -> tuple[str, ...]:
        """The axes along which FSDP gathers it."""
        if self.parameters[name].is_stack:
            return self.expert_sharding
        return SHARDING if self.is_matrix(name) else ()

    def shard_dim(self, name: str) -> int:
        """The dimension that FSDP cuts. It cuts only the first unevenly, and whole experts suit Muon."""
        if not self.parameters[name].is_stack:
            return 0
        shards = self.mesh.count(*self.expert_sharding)
        lengths = extent(self.gathered(name, 0))
        if name in self._quantized:  # codes and scales differ in width, and must be of the same experts
            lengths = lengths[:2]
        return next((dim for dim, length in enumerate(lengths) if length % shards == 0), 0)

    def copied_along(self, name: str) -> tuple[str, ...]:
        """The axes along which ranks hold the same shard. The first is that of the replicas."""
        if self.parameters[name].is_stack:
            return ("expert_replicate",)
        axes = ["replicate"]
        if not self.is_matrix(name):
            axes += SHARDING
        if self.tensor_dim(name) is None:
            axes.append("tensor")
        return tuple(axes)

    def gathered(self, name: str, rank: int) -> Shard:
        """What a rank computes with: its part along the tensor axis, or its experts."""
        parameter = self.parameters[name]
        sides = [slice(0, length) for length in parameter.shape]
        dim = 0 if parameter.is_stack else self.tensor_dim(name)
        axes = self.expert_axes if parameter.is_stack else ("tensor",)
        if dim is not None:
            sides[dim] = cut(parameter.shape[dim], self.mesh.index(rank, *axes), self.mesh.count(*axes))
        return tuple(sides)

    def shard(self, name: str, rank: int) -> Shard:
        """What a rank stores. It is cut as FSDP cuts, so the last shards may be short or empty."""
        gathered = self.gathered(name, rank)
        axes = self.sharded_along(name)
        if not axes:
            return gathered
        dim = self.shard_dim(name)
        side = gathered[dim]
        size = -(-(side.stop - side.start) // self.mesh.count(*axes))
        start = min(side.stop, side.start + size * self.mesh.index(rank, *axes))
        return *gathered[:dim], slice(start, min(side.stop, start + size)), *gathered[dim + 1 :]

    def holders(self, name: str) -> list[int]:
        """Ranks whose shards make up the parameter once."""
        mesh = self.mesh
        copies = self.copied_along(name)
        first = self.stage_of(name) % mesh.pipeline * mesh.stride("pipeline")
        replica = range(first, first + mesh.stride(copies[0]))
        return [rank for rank in replica if not mesh.index(rank, *copies)]
