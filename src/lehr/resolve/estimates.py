"""What a run will take in memory, disk and time, by arithmetic on its sizes."""

from lehr.config import ModelSpec, Plan, Run
from lehr.config.treatment import treatments
from lehr.config.values import Duration, rows_per_pass
from lehr.kernels.head_loss import chunk_rows
from lehr.optim.optimizer import MAX_STACK_ELEMENTS
from lehr.parallel.hardware import Hardware
from lehr.parallel.lanes import lane_count

PROCESS_BYTES = 330e6  # Python with torch and the other libraries
COMPILER_BYTES = 180e6
HEAP_SLACK = 1.15  # freed blocks that the allocator keeps


def state_bytes(run: Run, spec: ModelSpec) -> int:
    """Weights and optimizer state, which is also the size of a checkpoint."""
    kinds = treatments(run.optimizer, spec)
    return sum(
        part.size * (8 if kinds[name].name == "muon" else 12) for name, part in spec.parameters().items()
    )


def lanes(run: Run, spec: ModelSpec, hardware: Hardware) -> int:
    """Passes that are under way at once."""
    return 1 if run.compile else lane_count(spec, hardware.kind)


def memory_bytes(run: Run, spec: ModelSpec, hardware: Hardware, seq_len: int, rows: int) -> int:
    """The peak with `rows` in a pass: of the device, which for a CPU is the whole process."""
    tokens, width, count = rows * seq_len, spec.hidden_size, spec.parameter_count
    item = 2 if run.precision == "bf16" else 4
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    keys = keys if hardware.kind == "cpu" else queries
    inputs = (
        5 * 2 * width if item == 2 and not run.compile else 2 * item * width
    )  # autocast copies per product
    layer = 8 * width + inputs + item * (2 * queries + 2 * keys + (3 if run.compile else 4) * spec.ffn_size)
    layer += 8 * (queries + keys) * spec.qk_norm + item * seq_len * run.isolate_documents
    activations = tokens * (spec.layers * layer + 24 * width) + (2 * count if item == 2 else 0)

    logits = min(tokens, chunk_rows(spec.vocab_size, hardware.kind)) * spec.vocab_size
    head = logits * (item if hardware.kind == "cpu" else 2 * item if run.compile else item + 17)
    head += 8 * spec.vocab_size * width
    stack = min(MAX_STACK_ELEMENTS, 2 * spec.layers * width * spec.ffn_size) * run.optimizer.uses_muon
    state = state_bytes(run, spec)
    at_once = lanes(run, spec, hardware)
    peak = state + 4 * count * at_once + max(at_once * (activations + head), 16 * stack)
    if hardware.kind != "cpu":
        return int(peak)
    return int(
        PROCESS_BYTES + COMPILER_BYTES * bool(run.compile) + HEAP_SLACK * peak + state * saves_midway(run)
    )


def saves_midway(run: Run) -> bool:
    """Such a save holds a copy of the state while training goes on."""
    every = run.checkpoint.every
    return len(run.phases) > 1 or isinstance(every, Duration) or every < (run.phases[0].steps or 0)


def peak_memory_bytes(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware) -> int:
    assert run.micro_batch
    passes = (
        (p.seq_len, min(p.rows_per_step, rows_per_pass(run.micro_batch, p.seq_len))) for p in plan.phases
    )
    return max(memory_bytes(run, spec, hardware, seq_len, rows) for seq_len, rows in passes)


def seconds(spec: ModelSpec, plan: Plan, hardware: Hardware, precision: str | None, done: int = 0) -> float:
    left = ((phase, min(phase.steps, max(0, phase.last_step - done))) for phase in plan.phases)
    flops = sum(steps * phase.tokens_per_step * spec.flops_per_token(phase.seq_len) for phase, steps in left)
    return flops / hardware.flops(precision)


def disk_bytes(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware) -> int:
    """At its fullest: a new checkpoint is whole before the oldest goes."""
    every = run.checkpoint.every
    total = seconds(spec, plan, hardware, run.precision)
    saves = len(plan.phases) + int(
        total / every.seconds if isinstance(every, Duration) else plan.steps / every
    )
    models = (len(plan.phases) + 1) * 4 * spec.parameter_count
    return min(saves, run.checkpoint.keep + 1) * state_bytes(run, spec) + models + 500 * plan.steps
