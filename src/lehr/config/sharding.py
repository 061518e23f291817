"""Which device holds which part of each parameter. A part is always one box of the whole tensor.

The pipeline axis deals out layers. The tensor axis cuts attention by heads, a feed-forward part by its inner
width and the tables by vocabulary. The shard and context axes together then cut every matrix by rows.
"""

import re
from bisect import bisect_left
from functools import lru_cache

from lehr.config.mesh import Mesh
from lehr.config.run import Run
from lehr.config.trainable import all_parameters
from lehr.spec.attention import AttentionSpec
from lehr.spec.block import BlockSpec
from lehr.spec.model import ModelSpec
from lehr.spec.parameters import Parameters

Box = tuple[slice, ...]

TABLE = "embedding.weight"
SHARDING = ("shard", "context")
_MATRICES = ("hidden", "embedding", "head", "adapter")  # vectors are small, and stay whole and in fp32
_TABLES = (TABLE, "head.weight", "head_bias")
_LINEAR = re.compile(r"blocks\.(\d+)\.(mixer|ffn)\.(q|k|v|out|gate|up|down)\.(weight|bias|lora_a|lora_b)")


def cut(length: int, index: int, count: int) -> slice:
    """Along the tensor axis: no part is empty, and none more than one longer than another."""
    return slice(length * index // count, length * (index + 1) // count)


def misfit(mesh: Mesh, spec: ModelSpec) -> tuple[str, str] | None:
    """The axis that does not divide the model, if there is one, and why."""
    if mesh.stages > spec.layers:
        return "pipeline", f"{mesh.stages} stages are more than the model's {spec.layers} layers"
    ways = mesh.count("context", "tensor")
    for block in spec.cycle:
        count, unit = block.mixer.independent_parts(spec.hidden_size)
        if count % mesh.tensor:
            return "tensor", f"{mesh.tensor} devices do not divide the model's {count} {unit}"
        if count % ways:
            devices = f"{ways} devices" + " (context times tensor)" * (mesh.tensor > 1)
            return "context", f"{devices} do not divide the model's {count} {unit}"
        if mesh.tensor > min(spec.vocab_size, block.ffn.size if block.ffn else mesh.tensor):
            return "tensor", f"{mesh.tensor} devices are more than the model's ffn_size or vocab_size"
    return None


@lru_cache(maxsize=256)
def balanced_stages(spec: ModelSpec, seq_len: int, count: int) -> tuple[range, ...]:
    """Each stage's layers, such that the slowest is as fast as can be. The last also has the head."""

    def cost(block: BlockSpec) -> int:
        multiplied = sum(part.size for part in block.parameters(spec.hidden_size).values())
        return 6 * multiplied + block.mixer.flops_per_token(spec.hidden_size, seq_len)

    known = {block: cost(block) for block in spec.cycle}
    costs = [known[block] for block in spec.blocks]
    costs[-1] += 6 * spec.vocab_size * spec.hidden_size

    def dealt(limit: int) -> list[range]:
        """From the end, since early stages hold the most passes in memory and had better be light."""
        stages, end = [], spec.layers
        for before in reversed(range(count)):
            start, load = end - 1, costs[end - 1]
            while start > before and load + costs[start - 1] <= limit:
                start, load = start - 1, load + costs[start - 1]
            stages.append(range(start, end))
            end = start
        return stages[::-1]

    limits = range(max(costs), sum(costs) + 1)
    return tuple(dealt(limits[bisect_left(limits, True, key=lambda limit: dealt(limit)[0].start == 0)]))


class Sharding:
    def __init__(self, mesh: Mesh, spec: ModelSpec, parameters: Parameters, seq_len: int) -> None:
        self.mesh, self.spec, self.parameters = mesh, spec, parameters
        self.stages = balanced_stages(spec, seq_len, mesh.stages)

    @classmethod
    def of(cls, run: Run, spec: ModelSpec) -> "Sharding":
        return cls(run.mesh, spec, all_parameters(run, spec), max(phase.seq_len or 1 for phase in run.phases))

    def stage_of(self, name: str) -> int:
        """The one that trains and saves it. The last stage has a copy of a tied table."""
        if name.startswith("blocks."):
            layer = int(name.split(".")[1])
            return bisect_left(self.stages, True, key=lambda layers: layer < layers.stop)
        return 0 if name in (TABLE, "position_table.weight") else len(self.stages) - 1

    def is_matrix(self, name: str) -> bool:
        return self.parameters[name].role in _MATRICES

    def tensor_dim(self, name: str) -> int | None:
        """The dimension that the tensor axis cuts."""
        if name in _TABLES:
            return 0
        if not (match := _LINEAR.fullmatch(name)):
            return None
        layer, part, linear, kind = match.groups()
        mixer = self.spec.block(int(layer)).mixer
        if part == "mixer" and not isinstance(mixer, AttentionSpec):
            return None
        if linear in ("k", "v") and isinstance(mixer, AttentionSpec) and mixer.kv_heads % self.mesh.tensor:
            return None
        if linear in ("out", "down"):
            return 1 if kind in ("weight", "lora_a") else None
        return None if kind == "lora_a" else 0

    def copied_along(self, name: str) -> tuple[str, ...]:
        """The axes along which devices hold the same box."""
        unsharded = () if self.is_matrix(name) else SHARDING
        return ("replicate", *unsharded, *(("tensor",) if self.tensor_dim(name) is None else ()))

    def tensor_box(self, name: str, rank: int) -> Box:
        """What a device computes with, once the shards are gathered."""
        dim, place = self.tensor_dim(name), (self.mesh.index(rank, "tensor"), self.mesh.tensor)
        shape = self.parameters[name].shape
        return tuple(cut(length, *place) if n == dim else slice(0, length) for n, length in enumerate(shape))

    def box(self, name: str, rank: int) -> Box:
        """What a device stores. Rows are cut as FSDP cuts them, so the last shards may be short or empty."""
        rows, *rest = self.tensor_box(name, rank)
        if not self.is_matrix(name):
            return rows, *rest
        size = -(-(rows.stop - rows.start) // self.mesh.count(*SHARDING))
        start = min(rows.stop, rows.start + size * self.mesh.index(rank, *SHARDING))
        return slice(start, min(rows.stop, start + size)), *rest

    def holders(self, name: str) -> list[int]:
        """Ranks whose boxes make up the parameter once."""
        mesh, copies = self.mesh, self.copied_along(name)
        first = self.stage_of(name) % mesh.pipeline * mesh.stride("pipeline")
        replica = range(first, first + mesh.stride("replicate"))
        return [rank for rank in replica if not mesh.index(rank, *copies)]


def extent(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)
