"""Devices as a grid with five axes. All of it is arithmetic, so a layout can be judged without them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from lehr.errors import Refusal
from lehr.values import Count, Duration

# Outermost first: neighbours in rank share a node, and the last axes talk the most.
AXES = ("pipeline", "replicate", "shard", "context", "tensor")
MAX_DEVICES = 2**17
TIMEOUT, HEARTBEAT = Duration(600), Duration(45)

PipelineSchedule = Literal["1f1b", "interleaved", "afab"]


@dataclass(frozen=True)
class Parallel:
    """The run file's `parallel`: devices along each axis. `shard`, or else `replicate`, takes the rest."""

    replicate: Count | None = None  # devices that each have a copy of the state
    shard: Count | None = None  # devices that each have a share of it
    tensor: Count | None = None  # devices that split each layer
    pipeline: Count | None = None  # devices that split the layers
    context: Count | None = None  # devices that split each row
    schedule: PipelineSchedule | None = None  # the pipeline's
    stages_per_device: Count | None = None  # of the interleaved schedule
    timeout: Duration | None = None  # the longest wait for the others within a step
    heartbeat: Duration | None = None  # a process that gives no sign of life for this long is taken as lost
    adapt: bool = False  # on another number of devices than the axes make, they give way

    def __post_init__(self) -> None:
        if self.stages_per_device and self.schedule != "interleaved":
            raise Refusal("has no effect without `schedule: interleaved`. Remove it.", "stages_per_device")
        if Mesh.of(self).size > MAX_DEVICES:
            raise Refusal(f"its axes make more devices than the limit of {MAX_DEVICES:,}. Lower them.")
        for key in ("timeout", "heartbeat"):
            if (limit := getattr(self, key)) and not 2 <= limit.seconds <= 7 * 86400:
                raise Refusal("expected a time from 2s to 7d.", key)

    @property
    def is_left_open(self) -> bool:
        """Whether it sets only time limits. A `parallel` with nothing at all in it asks for sharding."""
        return (
            self == Parallel(timeout=self.timeout, heartbeat=self.heartbeat, adapt=self.adapt) != Parallel()
        )

    def adapted(self, devices: int) -> "Parallel":
        """The axes that split a pass stay if they divide the devices. Else the weights are sharded."""
        mesh = Mesh.of(self)
        if devices % (inner := mesh.count("pipeline", "context", "tensor")):
            mesh, inner = Mesh(shard=devices), 1
        rest, shards = devices // inner, mesh.shard > 1 or not self.shard
        mesh = replace(mesh, shard=rest if shards else 1, replicate=1 if shards else rest)
        return mesh.written_into(replace(self, schedule=None, stages_per_device=None))

    def over(self, devices: int) -> "Mesh | None":
        """None if its axes do not make that many."""
        mesh = Mesh.of(self)
        rest, spare = divmod(devices, mesh.size)
        if spare or not rest or (rest > 1 and self.shard and self.replicate):
            return None
        return mesh if rest == 1 else replace(mesh, **{"replicate" if self.shard else "shard": rest})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Mesh:
    pipeline: int = 1
    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1
    schedule: PipelineSchedule = "1f1b"
    stages_per_device: int = 1

    @classmethod
    def of(cls, parallel: Parallel | None) -> "Mesh":
        """An axis that is left open has one device."""
        parallel = parallel or Parallel()
        mesh = cls(**{axis: getattr(parallel, axis) or 1 for axis in AXES})  # type: ignore[arg-type]
        if mesh.pipeline == 1:
            return mesh
        stages = parallel.stages_per_device or (2 if parallel.schedule == "interleaved" else 1)
        return replace(mesh, schedule=parallel.schedule or "1f1b", stages_per_device=stages)

    def written_into(self, parallel: Parallel | None) -> Parallel:
        keys: dict = {axis: getattr(self, axis) for axis in AXES}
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
        return self.size == self.replicate

    def count(self, *axes: str) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    def stride(self, axis: str) -> int:
        """The difference in rank between neighbours along it."""
        return self.count(*AXES[AXES.index(axis) + 1 :])

    def index(self, rank: int, *axes: str) -> int:
        """A rank's place among those that differ from it only along `axes`."""
        index = 0
        for axis in axes:
            index = index * self.count(axis) + rank // self.stride(axis) % self.count(axis)
        return index

    def groups(self, *axes: str) -> list[list[int]]:
        """All ranks, in groups whose members differ only along `axes`."""
        others = [axis for axis in AXES if axis not in axes]
        groups: list[list[int]] = [[] for _ in range(self.count(*others))]
        for rank in range(self.size):
            groups[self.index(rank, *others)].append(rank)
        return groups

    def own_rows(self, rows: int) -> int:
        """Of a step's, on each device. Where they do not divide, some devices have an empty row."""
        return -(-rows // self.count("replicate", "shard"))

    def passes(self, own_rows: int, most: int) -> tuple[int, int]:
        """How many there are, and the rows in one. A pipeline needs them equal, and enough to fill it."""
        count = -(-own_rows // most)
        if self.pipeline == 1:
            return count, min(own_rows, most)
        if self.schedule == "interleaved":
            count += -count % self.pipeline
        count = max(count, self.pipeline)
        return count, -(-own_rows // count)


def meshes(devices: int) -> Iterator[Mesh]:
    """Every way to lay out this many."""
    divisors = [n for n in range(1, devices + 1) if devices % n == 0]

    def factors(product: int, count: int) -> Iterator[tuple[int, ...]]:
        if count == 1:
            yield (product,)
            return
        for first in (n for n in divisors if product % n == 0):
            yield from ((first, *rest) for rest in factors(product // first, count - 1))

    return (Mesh(*sizes) for sizes in factors(devices, len(AXES)))  # type: ignore[arg-type]
