"""What a run will take in memory, disk and time, by arithmetic on its sizes."""

from collections.abc import Mapping

from lehr.config import ModelSpec, Plan, Run
from lehr.config.frozen import BYTES_PER_WEIGHT
from lehr.config.parameter_groups import parameter_groups
from lehr.config.plan import PlannedPhase
from lehr.config.trainable import all_parameters, trainable
from lehr.hardware import GPUS_PER_NODE, Hardware
from lehr.kernels.newton_schulz import STEPS
from lehr.planning.footprint import Footprint, Memory
from lehr.planning.parameter_bytes import parameter_bytes
from lehr.planning.sampling import FORWARD_SHARE, kept_answers_bytes
from lehr.values import Duration, decided, micro_batch_rows

HOST_LINK = 12e9  # bytes a second between a GPU and pinned main memory, over PCIe
METRICS_BYTES = 500  # of a step
# In each process, for this step's batch and the next one's.
BATCH_TOKEN_BYTES = 64  # of its own rows
BATCH_ROW_BYTES = 1500  # of all the step's rows


def checkpoint_bytes(run: Run, spec: ModelSpec) -> int:
    return sum(size.saved for size in parameter_bytes(run, spec, "cpu").values())


def frozen_bytes(run: Run, spec: ModelSpec) -> int:
    """Of the weights that are not trained, as they are held."""
    trained = trainable(run, spec)
    return sum(size.weight for name, size in parameter_bytes(run, spec, "cpu").items() if name not in trained)


def optimizer_bytes(run: Run, spec: ModelSpec) -> int:
    return sum(size.state for size in parameter_bytes(run, spec, "cpu").values())


def offloaded_bytes(run: Run, spec: ModelSpec, hardware: Hardware) -> int:
    """Of one node's main memory. Where the device has none of its own, that is in `peak_memory`."""
    if not run.optimizer.offload:
        return 0
    sizes = parameter_bytes(run, spec, hardware.kind).values()
    whole = sum(size.offloaded for size in sizes)
    return whole * run.mesh.replicate * hardware.per_node // hardware.count


def offload_seconds(run: Run, spec: ModelSpec, hardware: Hardware) -> float:
    """Of a step, in which the state travels there and back."""
    return 2 * offloaded_bytes(run, spec, hardware) / hardware.per_node / HOST_LINK


def written_bytes(run: Run, spec: ModelSpec) -> int:
    """Of a checkpoint, by one node. Each is taken to have a disk's speed to itself."""
    nodes = 1 if run.mesh.is_whole else -(-run.mesh.size // GPUS_PER_NODE)
    return checkpoint_bytes(run, spec) // nodes


def peak_memory(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware) -> Memory:
    """Of the fullest device, which for a CPU is the whole process."""
    footprint = Footprint(run, spec, hardware)
    mesh = run.mesh
    by_phase = []
    for phase in plan.phases:
        most_rows = micro_batch_rows(decided(run.micro_batch), phase.seq_len)
        cut = phase.micro_batches(mesh, most_rows)
        by_phase.append(footprint.memory(mesh, run.recompute, phase.seq_len, cut))
    return max(by_phase, key=lambda memory: memory.total)


def peak_memory_bytes(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware) -> int:
    return peak_memory(run, spec, plan, hardware).total


def batch_bytes(run: Run, plan: Plan) -> int:
    """Of one process's main memory, whatever the device."""
    return max(
        BATCH_TOKEN_BYTES * phase.own_rows(run.mesh) * phase.seq_len + BATCH_ROW_BYTES * phase.computed_rows
        for phase in plan.phases
    )


def cost(spec: ModelSpec, seq_len: int) -> int:
    """Of a token, in the FLOPs of matrix products that take as long."""
    mixers = (block.mixer for block in spec.blocks)
    slower = sum((mixer.slowness - 1) * mixer.flops_per_token(spec.hidden_size, seq_len) for mixer in mixers)
    return spec.flops_per_token(seq_len) + slower


def teacher_cost(phase: PlannedPhase) -> float:
    return FORWARD_SHARE * cost(phase.teacher, phase.seq_len) if phase.teacher else 0


def seconds(
    spec: ModelSpec,
    plan: Plan,
    hardware: Hardware,
    precision: str | None,
    done: int = 0,
    work: Mapping[str, float] | None = None,
) -> float:
    """`work` has a factor for each phase that computes more or less than its rows at their full length."""
    flops = 0.0
    for phase in plan.phases:
        steps_left = min(phase.steps, max(0, phase.last_step - done))
        tokens = phase.computed_rows * phase.seq_len * (work or {}).get(phase.name, 1)
        flops += steps_left * tokens * (cost(spec, phase.seq_len) + teacher_cost(phase))
    return flops / hardware.flops(precision) / hardware.count


def muon_seconds(run: Run, spec: ModelSpec, hardware: Hardware) -> float:
    """Of a step. With few tokens in it, this is most of the work."""
    parameters = all_parameters(run, spec)
    groups = parameter_groups(run, spec)
    flops = 0
    for parameter in (parameters[name] for name, group in groups.items() if group.name == "muon"):
        short, long = sorted(parameter.shape[-2:])
        matrices = parameter.size // (short * long)
        flops += matrices * STEPS * short**2 * (4 * long + 2 * short)
    return flops / hardware.flops(run.precision) / hardware.count


def disk_bytes(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware) -> int:
    """At its fullest: a new checkpoint is whole before the oldest goes."""
    every = run.checkpoint.every
    if isinstance(every, Duration):
        saves = int(seconds(spec, plan, hardware, run.precision) / every.seconds)
    else:
        saves = plan.steps // every
    checkpoints = min(len(plan.phases) + saves, run.checkpoint.keep + 1) * checkpoint_bytes(run, spec)
    models = (len(plan.phases) + 1) * int(BYTES_PER_WEIGHT[decided(run.export.dtype)]) * spec.parameter_count
    return checkpoints + models + METRICS_BYTES * plan.steps + kept_answers_bytes(run, plan)
