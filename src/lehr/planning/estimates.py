"""What a run will take in memory, disk and time, by arithmetic on its sizes."""

from lehr.config import ModelSpec, Plan, Run
from lehr.config.parameter_groups import parameter_groups
from lehr.config.trainable import all_parameters
from lehr.hardware import GPUS_PER_NODE, Hardware
from lehr.kernels.newton_schulz import STEPS
from lehr.planning.footprint import (
    BYTES_PER_WEIGHT,
    Footprint,
    Memory,
)
from lehr.values import Duration, micro_batch_rows

SCAN_SLOWNESS = 20


def state_bytes(run: Run, spec: ModelSpec) -> int:
    """Weights and optimizer state, which is also the size of a checkpoint."""
    kinds = parameter_groups(run, spec)
    parameters = all_parameters(run, spec).items()
    return sum(
        part.size * (BYTES_PER_WEIGHT[kinds[name].name] if name in kinds else 4) for name, part in parameters
    )


def written_bytes(run: Run, spec: ModelSpec) -> int:
    """Of a checkpoint, by one node. Each is taken to have a disk's speed to itself."""
    return state_bytes(run, spec) // (1 if run.mesh.is_whole else -(-run.mesh.size // GPUS_PER_NODE))


def lanes(run: Run, spec: ModelSpec, hardware: Hardware) -> int:
    return Footprint(run, spec, hardware).lanes(run.mesh, run.recompute)


def memory_bytes(run: Run, spec: ModelSpec, hardware: Hardware, seq_len: int, rows: int) -> int:
    """The peak with `rows` in a pass: of the fullest device, which for a CPU is the whole process."""
    return Footprint(run, spec, hardware).memory(run.mesh, run.recompute, seq_len, rows).total


def peak_memory(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware) -> Memory:
    assert run.micro_batch
    footprint, mesh, found = Footprint(run, spec, hardware), run.mesh, []
    for phase in plan.phases:
        passes, rows = mesh.passes(
            mesh.own_rows(phase.rows_per_step), micro_batch_rows(run.micro_batch, phase.seq_len)
        )
        found.append(footprint.memory(mesh, run.recompute, phase.seq_len, rows, passes))
    return max(found, key=lambda memory: memory.total)


def peak_memory_bytes(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware) -> int:
    return peak_memory(run, spec, plan, hardware).total


def cost(spec: ModelSpec, seq_len: int) -> int:
    """Of a token, in the FLOPs of matrix products that take as long."""
    scans = sum(mixer.flops_per_token(spec.hidden_size, seq_len) for mixer in spec.mambas)
    return spec.flops_per_token(seq_len) + SCAN_SLOWNESS * scans


def seconds(spec: ModelSpec, plan: Plan, hardware: Hardware, precision: str | None, done: int = 0) -> float:
    left = ((phase, min(phase.steps, max(0, phase.last_step - done))) for phase in plan.phases)
    flops = sum(steps * phase.tokens_per_step * cost(spec, phase.seq_len) for phase, steps in left)
    return flops / hardware.flops(precision) / hardware.count


def muon_seconds(run: Run, spec: ModelSpec, hardware: Hardware) -> float:
    """Of a step. With few tokens in it, this is most of the work."""
    parameters, kinds = all_parameters(run, spec), parameter_groups(run, spec)
    shapes = (sorted(parameters[name].shape) for name in kinds if kinds[name].name == "muon")
    flops = sum(STEPS * short**2 * (4 * long + 2 * short) for short, long in shapes)
    return flops / hardware.flops(run.precision) / hardware.count


def disk_bytes(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware) -> int:
    """At its fullest: a new checkpoint is whole before the oldest goes."""
    every = run.checkpoint.every
    total = seconds(spec, plan, hardware, run.precision)
    saves = len(plan.phases) + int(
        total / every.seconds if isinstance(every, Duration) else plan.steps / every
    )
    models = (len(plan.phases) + 1) * 4 * spec.parameter_count
    return min(saves, run.checkpoint.keep + 1) * state_bytes(run, spec) + models + 500 * plan.steps
