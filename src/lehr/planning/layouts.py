"""How a step is laid out over devices and micro-batches: `parallel`, `micro_batch` and `recompute`.

What is left open is chosen by estimates, never by timings, so the same devices get the same choice.
"""

import logging
import math
from bisect import bisect_right
from dataclasses import dataclass, replace

import torch

from lehr.config import ModelSpec, Plan, Run
from lehr.config.mesh import AXES, Mesh, meshes
from lehr.config.run import Recompute
from lehr.config.sharding import expert_axes, misfit
from lehr.config.sources import PREFERENCE_FIELDS
from lehr.engine.user_code import closed_axes
from lehr.errors import Refusal
from lehr.hardware import Hardware
from lehr.planning import traffic
from lehr.planning.estimates import cost, teacher_cost
from lehr.planning.footprint import Footprint
from lehr.values import TokenCount, micro_batch_rows

log = logging.getLogger(__name__)

# Tokens in a micro-batch beyond which nothing gets faster; on a CPU, more would only leave the cache.
FAST_MICRO_BATCH_TOKENS = {"cpu": 2048, "mps": 16_384, "cuda": 65_536}
PREFERENCE_TOKENS_PER_THREAD = 256  # none of them is padding, and more would only take memory
TAUGHT_TOKENS_PER_THREAD = 512  # a little speed is given for room, as a teacher takes much
MEMORY_SHARE = 0.8
TIGHT_MEMORY_SHARE = 0.9  # before anything is given up that changes the result
MICRO_BATCHES_PER_STAGE = 4  # with fewer, a pipeline is idle much of the time
RECOMPUTING = {None: 1.0, "none": 1.0, "selective": 1.05, "full": 1.33}  # the factor on a step's time
NETWORK = 50e9  # bytes a second from each GPU to other nodes
LINK_SHARE = 0.6  # of a link's speed that collectives reach
HOP_SECONDS = 10e-6  # for each device that a collective passes through
SPLIT_COST = 1.03  # of each halving of the pieces that a layer's work is cut into
MARGINS = {"shard": 0.02, "tensor": 0.02, "context": 0.04, "pipeline": 0.06, "expert": 0.02}
EXAMPLES = 4


@dataclass(frozen=True)
class Option:
    """For the phase with the longest rows. Its figures are estimates."""

    mesh: Mesh
    recompute: Recompute | None
    rows: int  # in a micro-batch
    memory: int
    fits: bool
    sent: dict[str, int]
    seconds: float

    def order(self) -> tuple[bool, float]:
        """The estimates are rough, so a layout has to earn each further axis."""
        margin = 1 + sum(share for axis, share in MARGINS.items() if self.mesh.count(axis) > 1)
        return not self.fits, self.seconds * margin if self.fits else self.memory


def check(run: Run, spec: ModelSpec, devices: int) -> None:
    """Refuses a layout that does not divide the devices or the model, or that a user's code rules out."""
    parallel = run.parallel
    if parallel is None or parallel.is_left_open:
        return
    closed = closed_axes(run)
    for axis, code in closed.items():
        if (parallel.over(devices) or run.mesh).count(axis) > 1:
            allowed = " or ".join(f"`{axis}`" for axis in AXES if axis not in closed)
            problem = f"does not work with the {code.kind} `{code.name}`, which is not lehr's own."
            raise Refusal(f"{problem} Put all devices on {allowed}.", f"parallel.{axis}")
    if not (mesh := parallel.over(devices)):
        asked = Mesh.of(parallel)
        multiple = "" if parallel.shard and parallel.replicate else "a multiple of "
        problem = f"{asked} takes {multiple}{asked.size} devices, and this launch has {devices}."
        other_count = "" if misfit(asked, spec) else f"--nproc {asked.size}, or "
        raise Refusal(f"{problem} Use {other_count}{_working(spec, devices, asked)}", "parallel")
    if fault := misfit(mesh, spec):
        raise Refusal(f"{fault.reason}. Use {_working(spec, devices, mesh)}", f"parallel.{fault.axis}")
    if parallel.schedule and mesh.pipeline == 1:
        log.warning("`parallel.schedule` has no effect without `parallel.pipeline`.")


def fill(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware) -> Run:
    best = options(run, spec, plan, hardware)[0]
    lengths = {phase.seq_len for phase in plan.phases}
    # Rows of answers are mostly shorter than `seq_len`, so more of them fit.
    in_tokens = len(lengths) > 1 or any(run.learns_from_feedback(phase) for phase in run.phases)
    micro_batch = TokenCount(best.rows * max(lengths)) if in_tokens else best.rows
    parallel = best.mesh.written_into(run.parallel) if hardware.count > 1 else run.parallel
    return replace(
        run, parallel=parallel, recompute=best.recompute, micro_batch=run.micro_batch or micro_batch
    )


def options(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware) -> list[Option]:
    """Those that the run leaves open, the fastest first. If none fits into memory, the smallest."""
    if run.parallel and not run.parallel.is_left_open:
        candidates = list(filter(None, [run.parallel.over(hardware.count)]))
    else:
        closed = closed_axes(run)
        candidates = [
            mesh
            for mesh in _fitting(spec, hardware.count)
            if mesh.tensor <= hardware.per_node and mesh.count(*closed) == 1
        ]
    judge = _Judge(run, spec, plan, hardware)
    return sorted(map(judge.best, candidates), key=Option.order)


def option_of(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware) -> Option:
    """That of a resolved run."""
    return _Judge(run, spec, plan, hardware).option(run.mesh, run.recompute)


def slowdown(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware) -> float:
    """Against devices that never wait or recompute."""
    judge = _Judge(run, spec, plan, hardware)
    return judge.option(run.mesh, run.recompute).seconds / judge.ideal_seconds


class _Judge:
    def __init__(self, run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware) -> None:
        self._run = run
        self._spec = spec
        self._hardware = hardware
        self._footprint = Footprint(run, spec, hardware)
        self._phase = phase = max(plan.phases, key=lambda phase: phase.seq_len)
        self._room = MEMORY_SHARE * hardware.memory
        flops: float = cost(spec, phase.seq_len)
        self._head_share = 6 * spec.vocab_size * spec.hidden_size / flops
        flops += teacher_cost(phase)
        self._teacher_share = teacher_cost(phase) / flops
        self.ideal_seconds = (
            phase.computed_rows * phase.seq_len * flops / hardware.flops(run.precision) / hardware.count
        )

    def best(self, mesh: Mesh) -> Option:
        """With no more recomputation than it takes to fit."""
        if self._run.recompute:
            return self.option(mesh, self._run.recompute)
        for recompute in (None, "selective", "full"):
            option = self.option(mesh, recompute)
            if option.fits:
                break
        return option

    def option(self, mesh: Mesh, recompute: Recompute | None) -> Option:
        seq_len = self._phase.seq_len
        own_rows = self._phase.own_rows(mesh)
        if self._run.micro_batch:
            size = micro_batch_rows(self._run.micro_batch, seq_len)
        else:
            size = self._fastest_micro_batch(mesh, recompute, own_rows)
        cut = self._phase.micro_batches(mesh, size)
        memory = self._footprint.memory(mesh, recompute, seq_len, cut).total
        sent = traffic.sent(self._footprint.holdings, mesh, recompute, seq_len, cut)
        computed_rows = own_rows if mesh.pipeline == 1 else cut.number * cut.rows
        seconds = self._seconds(mesh, recompute, computed_rows, cut.number, sent)
        return Option(mesh, recompute, size, memory, memory <= self._room, sent, seconds)

    def _fast_tokens(self) -> int:
        usual = FAST_MICRO_BATCH_TOKENS[self._hardware.kind]
        if self._hardware.kind == "cpu" and self._phase.teacher:
            return min(usual, TAUGHT_TOKENS_PER_THREAD * max(2, torch.get_num_threads()))
        kinds = {self._run.sources[name].kind for name in self._phase.mix.names if name in self._run.sources}
        if self._hardware.kind != "cpu" or not kinds & PREFERENCE_FIELDS.keys():
            return usual
        return min(usual, PREFERENCE_TOKENS_PER_THREAD * max(2, torch.get_num_threads()))

    def _fastest_micro_batch(self, mesh: Mesh, recompute: Recompute | None, own_rows: int) -> int:
        seq_len = self._phase.seq_len

        def memory(rows: int) -> int:
            return self._footprint.memory(
                mesh, recompute, seq_len, self._phase.micro_batches(mesh, rows)
            ).total

        fast = TokenCount(self._fast_tokens() * mesh.count("context", "tensor"))
        if mesh.pipeline == 1:
            fewest = self._footprint.lanes(mesh, recompute)
        else:
            fewest = MICRO_BATCHES_PER_STAGE * mesh.pipeline
        most = max(1, min(own_rows // fewest, micro_batch_rows(fast, seq_len)))
        most = max(1, bisect_right(range(1, most + 1), self._room, key=memory))
        # Equal micro-batches need one compiled graph.
        return next((rows for rows in range(most, most // 2, -1) if own_rows % rows == 0), most)

    def _seconds(
        self, mesh: Mesh, recompute: Recompute | None, rows: int, micro_batches: int, sent: dict[str, int]
    ) -> float:
        seconds = self.ideal_seconds * rows * mesh.count("replicate", "shard") / self._phase.computed_rows
        teaching = seconds * self._teacher_share * mesh.count("pipeline", "context", "tensor")  # never split
        seconds *= 1 - self._teacher_share
        seconds *= RECOMPUTING[recompute] * SPLIT_COST ** math.log2(mesh.count("context", "tensor"))
        layers = [len(own) for own in self._footprint.holdings.layers_by_device(mesh)]
        shares = [(1 - self._head_share) * count / sum(layers) for count in layers]
        seconds *= mesh.pipeline * max(*shares, shares[-1] + self._head_share)
        seconds += teaching
        bubble = 1 + (mesh.pipeline - 1) / (micro_batches * mesh.stages_per_device)

        def sending(cause: str, *axes: str) -> float:
            return sent[cause] / self._speed(mesh, axes or (cause,))

        # Weights and gradients travel while a micro-batch is at work, but a pipeline's wait for its ends.
        beside = sending("replicate") + sending("shard", "shard", "context")
        gathers = micro_batches if mesh.pipeline == 1 else 1
        hops = 3 * (mesh.count("shard", "context") - 1) * gathers + 2 * (mesh.replicate - 1)
        beside += HOP_SECONDS * hops * max(layers)
        between = sending("tensor") + sending("context") + sending("pipeline")
        if sent.get("expert"):
            between += sent["expert"] / self._exchange_speed(mesh)
        hidden = 0.8 * min(beside, seconds / 2) if mesh.pipeline == 1 else 0.0
        return (seconds + between) * bubble + beside - hidden + sending("muon", "shard", "context", "tensor")

    def _exchange_speed(self, mesh: Mesh) -> float:
        """Unlike a ring, an all-to-all sends each device's tokens for other nodes over its own link."""
        hardware = self._hardware
        span = mesh.expert * mesh.stride("expert")
        ranks = mesh.count(*expert_axes(mesh, self._spec))
        if mesh.expert == 1 or span <= hardware.per_node:
            return LINK_SHARE * hardware.link
        leaving = (1 - hardware.per_node / span) / (1 - 1 / ranks)
        return LINK_SHARE * min(hardware.link, NETWORK / leaving)

    def _speed(self, mesh: Mesh, axes: tuple[str, ...]) -> float:
        """A ring that leaves a node uses the network links of all its members there."""
        hardware = self._hardware
        on_node = max(1, hardware.per_node // mesh.stride(axes[-1]))
        return LINK_SHARE * (
            hardware.link if mesh.count(*axes) <= on_node else min(hardware.link, on_node * NETWORK)
        )


def _fitting(spec: ModelSpec, devices: int) -> list[Mesh]:
    experts = math.gcd(*(mixture.experts for mixture in spec.mixtures.values())) or 1
    return [mesh for mesh in meshes(devices, experts) if not misfit(mesh, spec)]


def _working(spec: ModelSpec, devices: int, asked: Mesh) -> str:
    """The layouts that are most like the asked one, and plain sharding, which always works."""
    if devices == 1:
        return "no `parallel` key."

    def distance(mesh: Mesh) -> tuple[int, int]:
        axes = (*AXES, "expert")
        used = sum((mesh.count(axis) > 1) != (asked.count(axis) > 1) for axis in axes)
        return used, sum(abs(mesh.count(axis) - asked.count(axis)) for axis in axes)

    nearest = sorted(_fitting(spec, devices), key=distance)
    examples = dict.fromkeys([*nearest[: EXAMPLES - 1], Mesh(shard=devices)])
    return f"a layout that works on {devices}: {', '.join(map(str, examples))}."
