"""Devices as a grid with five axes. All of it is arithmetic, so a layout can be judged without them.

Expert parallelism takes no further devices. For the experts, the data-parallel ones are laid out again.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from lehr.errors import Refusal
from lehr.values import MAX_DEVICES, Count, Duration

# Outermost first: neighbours in rank share a node, and the last axes talk the most.
AXES = ("pipeline", "replicate", "shard", "context", "tensor")
# The same devices as the experts see them: `expert`, and what it leaves of `replicate` and `shard`.
EXPERT_AXES = ("pipeline", "expert_replicate", "expert_shard", "expert", "context", "tensor")
TIMEOUT = Duration(600)
HEARTBEAT = Duration(45)

PipelineSchedule = Literal["1f1b", "interleaved", "afab"]


@dataclass(frozen=True)
class Parallel:
    """The run file's `parallel`: devices along each axis. `shard`, or else `replicate`, takes the rest."""

    replicate: Count | None = None  # data parallelism (DDP): devices that each have a copy of the state
    shard: Count | None = None  # sharded data parallelism (FSDP, ZeRO-3): devices that share the state
    tensor: Count | None = None  # tensor parallelism: devices that split each layer
    pipeline: Count | None = None  # pipeline parallelism: devices that split the layers
    context: Count | None = None  # context parallelism: devices that split each row
    schedule: PipelineSchedule | None = None  # the order in which a pipeline runs its micro-batches
    stages_per_device: Count | None = None  # pipeline stages on each device, in the interleaved schedule
    timeout: Duration | None = None  # the longest wait for the other ranks within a step
    heartbeat: Duration | None = None  # a rank that gives no sign of life for this long is taken as lost
    adapt: bool = False  # whether the axes give way on another number of devices than they make
    # Expert parallelism: so many of the data-parallel devices (`replicate`, `shard`) share out the experts.
    expert: Count | None = None

    def __post_init__(self) -> None:
        if self.stages_per_device and self.schedule != "interleaved":
            raise Refusal("has no effect without `schedule: interleaved`. Remove it.", "stages_per_device")
        if Mesh.of(self).size > MAX_DEVICES:
            raise Refusal(f"its axes make more devices than the limit of {MAX_DEVICES:,}. Lower them.")
        for key in ("timeout", "heartbeat"):
            limit = getattr(self, key)
            if limit and not 2 <= limit.seconds <= 7 * 86400:
                raise Refusal("expected a time from 2s to 7d.", key)

    @property
    def is_left_open(self) -> bool:
        """Whether it sets only time limits. A `parallel` with nothing at all in it asks for sharding."""
        return (
            self == Parallel(timeout=self.timeout, heartbeat=self.heartbeat, adapt=self.adapt) != Parallel()
        )

    def adapted(self, devices: int) -> "Parallel":
        """The axes that split the model stay if they divide the devices. Else the weights are sharded."""
        mesh = Mesh.of(self)
        rest, spare = divmod(devices, mesh.count("pipeline", "context", "tensor"))
        if spare:
            mesh = Mesh(shard=devices)
        elif mesh.shard > 1 or not self.shard:
            mesh = replace(mesh, shard=rest, replicate=1)
        else:
            mesh = replace(mesh, shard=1, replicate=rest)
        mesh = replace(mesh, expert=math.gcd(self.expert or 1, mesh.count("replicate", "shard")))
        return mesh.written_into(replace(self, schedule=None, stages_per_device=None))

    def over(self, devices: int) -> "Mesh | None":
        """None if its axes do not make that many."""
        mesh = Mesh.of(self)
        rest, spare = divmod(devices, mesh.size)
        if spare or not rest or (rest > 1 and self.shard and self.replicate):
            return None
        return self.grown(mesh, rest)

    def grown(self, mesh: "Mesh", factor: int) -> "Mesh":
        """Along the axis that takes the rest."""
        if self.shard:
            return replace(mesh, replicate=mesh.replicate * factor)
        return replace(mesh, shard=mesh.shard * factor)


class MicroBatches(NamedTuple):
    number: int
    rows: int  # in each


@dataclass(frozen=True)
class Mesh:
    pipeline: int = 1
    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1
    schedule: PipelineSchedule = "1f1b"
    stages_per_device: int = 1
    expert: int = 1  # divides `replicate` times `shard`

    @classmethod
    def of(cls, parallel: Parallel | None) -> "Mesh":
        """An axis that is left open has one device, or as many as the experts need."""
        parallel = parallel or Parallel()
        sizes: dict = {axis: getattr(parallel, axis) or 1 for axis in (*AXES, "expert")}
        mesh = cls(**sizes)
        if not (parallel.shard and parallel.replicate):
            lacking = mesh.expert // math.gcd(mesh.expert, mesh.count("replicate", "shard"))
            mesh = parallel.grown(mesh, lacking)
        if mesh.pipeline == 1:
            return mesh
        stages = parallel.stages_per_device or (2 if parallel.schedule == "interleaved" else 1)
        return replace(mesh, schedule=parallel.schedule or "1f1b", stages_per_device=stages)

    def written_into(self, parallel: Parallel | None) -> Parallel:
        keys: dict = {axis: getattr(self, axis) for axis in AXES}
        keys["expert"] = self.expert if self.expert > 1 else None
        if self.pipeline > 1:
            stages = self.stages_per_device if self.schedule == "interleaved" else None
            keys |= {"schedule": self.schedule, "stages_per_device": stages}
        return replace(parallel or Parallel(), **keys)

    def __str__(self) -> str:
        """As a run file has it."""
        keys = {axis: size for axis, size in vars(self.written_into(None)).items() if size and size != 1}
        if self.schedule == "1f1b":
            keys.pop("schedule", None)
        return "{" + ", ".join(f"{key}: {value}" for key, value in (keys or {"shard": 1}).items()) + "}"

    @property
    def size(self) -> int:
        return self.count(*AXES)

    @property
    def stages(self) -> int:
        return self.pipeline * self.stages_per_device

    @property
    def is_whole(self) -> bool:
        """Whether every device holds the whole model."""
        return self.size == self.replicate and self.expert == 1

    @property
    def expert_shard(self) -> int:
        """Expert ranks are taken from `shard` first."""
        return self.shard // math.gcd(self.shard, self.expert)

    @property
    def expert_replicate(self) -> int:
        return self.replicate * self.shard // (self.expert * self.expert_shard)

    def count(self, *axes: str) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    def stride(self, axis: str) -> int:
        """The difference in rank between neighbours along it."""
        grid = grid_of(axis)
        return self.count(*grid[grid.index(axis) + 1 :])

    def index(self, rank: int, *axes: str) -> int:
        """A rank's place among those that differ from it only along `axes`."""
        index = 0
        for axis in axes:
            index = index * self.count(axis) + rank // self.stride(axis) % self.count(axis)
        return index

    def groups(self, *axes: str) -> list[list[int]]:
        """All ranks, in groups whose members differ only along `axes`."""
        others = [axis for axis in grid_of(*axes) if axis not in axes]
        groups: list[list[int]] = [[] for _ in range(self.count(*others))]
        for rank in range(self.size):
            groups[self.index(rank, *others)].append(rank)
        return groups

    def own_rows(self, rows: int) -> int:
        """Of a step's, on each device. Where they do not divide, some devices have an empty row."""
        return -(-rows // self.count("replicate", "shard"))

    def micro_batches(self, own_rows: int, most_rows: int) -> MicroBatches:
        """A pipeline needs them equal, and enough to fill it."""
        count = -(-own_rows // most_rows)
        if self.pipeline == 1:
            return MicroBatches(count, min(own_rows, most_rows))
        if self.schedule == "interleaved":
            count += -count % self.pipeline
        count = max(count, self.pipeline)
        return MicroBatches(count, -(-own_rows // count))


def grid_of(*axes: str) -> tuple[str, ...]:
    """The axes that make up all devices together with these."""
    return AXES if set(axes) <= set(AXES) else EXPERT_AXES


def meshes(devices: int, experts: int = 1) -> Iterator[Mesh]:
    """Every way to lay out this many, with each number of expert ranks that divides `experts`."""
    divisors = [n for n in range(1, devices + 1) if devices % n == 0]

    def factors(product: int, count: int) -> Iterator[tuple[Any, ...]]:
        if count == 1:
            yield (product,)
            return
        for first in divisors:
            if product % first == 0:
                yield from ((first, *rest) for rest in factors(product // first, count - 1))

    for sizes in factors(devices, len(AXES)):
        mesh = Mesh(*sizes)
        most = math.gcd(experts, mesh.count("replicate", "shard"))
        yield from (replace(mesh, expert=expert) for expert in divisors if most % expert == 0)
