"""What a run will take in memory, disk and time, by arithmetic on its sizes."""

from collections import Counter

from lehr.config import ModelSpec, Plan, Run
from lehr.config.blocks import BlockSpec, MambaSpec
from lehr.config.trainable import all_parameters, trainable
from lehr.config.treatment import treatments_in
from lehr.config.values import Duration, rows_per_pass
from lehr.kernels.head_loss import chunk_rows
from lehr.optim.optimizer import MAX_STACK_ELEMENTS
from lehr.parallel.hardware import Hardware
from lehr.parallel.lanes import lane_count

PROCESS_BYTES = 330e6  # Python with torch and the other libraries
COMPILER_BYTES = 180e6
SCAN_SLOWNESS = 20
HEAP_SLACK = 1.15  # freed blocks that the allocator keeps


def state_bytes(run: Run, spec: ModelSpec) -> int:
    """Weights and optimizer state, which is also the size of a checkpoint."""
    kinds, per_weight = treatments_in(run, spec), {"muon": 8, "adamw": 12}
    parameters = all_parameters(run, spec).items()
    return sum(
        part.size * (per_weight[kinds[name].name] if name in kinds else 4) for name, part in parameters
    )


def lanes(run: Run, spec: ModelSpec, hardware: Hardware) -> int:
    """Passes that are under way at once."""
    return 1 if run.compile else lane_count(spec, hardware.kind)


def memory_bytes(run: Run, spec: ModelSpec, hardware: Hardware, seq_len: int, rows: int) -> int:
    """The peak with `rows` in a pass: of the device, which for a CPU is the whole process."""
    tokens, width, count = rows * seq_len, spec.hidden_size, spec.parameter_count
    item = 2 if run.precision == "bf16" else 4
    layers = sum(_saved_bytes(run, block, width, seq_len, hardware) for block in spec.blocks)
    scanning = max((40 * mixer.expand * width for mixer in spec.mambas), default=0)  # one backward pass
    activations = tokens * (layers + 24 * width + scanning) + (2 * count if item == 2 else 0)

    logits = min(tokens, chunk_rows(spec.vocab_size, hardware.kind)) * spec.vocab_size
    head = logits * (item if hardware.kind == "cpu" else 2 * item if run.compile else item + 17)
    head += 8 * spec.vocab_size * width
    shapes = Counter(part for part in spec.parameters().values() if part.role == "hidden")
    stack = (
        min(MAX_STACK_ELEMENTS, max(part.size * n for part, n in shapes.items())) * run.optimizer.uses_muon
    )
    state = state_bytes(run, spec)
    at_once = lanes(run, spec, hardware)
    peak = (
        state
        + 4 * sum(part.size for part in trainable(run, spec).values()) * at_once
        + max(at_once * (activations + head), 16 * stack)
    )
    if hardware.kind != "cpu":
        return int(peak)
    return int(
        PROCESS_BYTES + COMPILER_BYTES * bool(run.compile) + HEAP_SLACK * peak + state * saves_midway(run)
    )


def _saved_bytes(run: Run, block: BlockSpec, width: int, seq_len: int, hardware: Hardware) -> int:
    """What one layer keeps of each token for the backward pass."""
    mixer, ffn, item = block.mixer, block.ffn, 2 if run.precision == "bf16" else 4
    copies = 2.5 if item == 2 and not run.compile else 1  # autocast makes one for each product
    saved = (4 + copies * item + 2 * bool(block.dropout)) * width * (2 if ffn else 1)
    if ffn:
        saved += (item * (2 + 2 * ffn.gated - bool(run.compile)) + bool(ffn.dropout)) * ffn.size
    if isinstance(mixer, MambaSpec):
        states = 4 * mixer.state_size / (64 if hardware.kind == "cuda" else 16)
        return int(saved + mixer.expand * width * (states + (4 + 6 * item if run.compile else 20 + 5 * item)))
    queries, keys = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim
    is_masked = run.isolates or (mixer.window or seq_len) < seq_len or not mixer.causal
    is_fused = hardware.kind == "cuda" and (run.compile if is_masked else item == 2)
    keys = keys if hardware.kind == "cpu" or is_fused else queries
    saved += 2 * item * (queries + keys) + 8 * (queries + keys) * mixer.qk_norm
    scores = (2 + 2 * item) * mixer.heads if mixer.dropout else item * (is_masked and not is_fused)
    return int(saved + scores * seq_len)


def saves_midway(run: Run) -> bool:
    """Such a save holds a copy of the state while training goes on."""
    every = run.checkpoint.every
    is_due = len(run.phases) > 1 or isinstance(every, Duration) or every < (run.phases[0].steps or 0)
    return is_due and run.checkpoint.background


def peak_memory_bytes(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware) -> int:
    assert run.micro_batch
    passes = (
        (p.seq_len, min(p.rows_per_step, rows_per_pass(run.micro_batch, p.seq_len))) for p in plan.phases
    )
    return max(memory_bytes(run, spec, hardware, seq_len, rows) for seq_len, rows in passes)


def cost(spec: ModelSpec, seq_len: int) -> int:
    """Of a token, in the FLOPs of matrix products that take as long."""
    scans = sum(mixer.flops_per_token(spec.hidden_size, seq_len) for mixer in spec.mambas)
    return spec.flops_per_token(seq_len) + SCAN_SLOWNESS * scans


def seconds(spec: ModelSpec, plan: Plan, hardware: Hardware, precision: str | None, done: int = 0) -> float:
    left = ((phase, min(phase.steps, max(0, phase.last_step - done))) for phase in plan.phases)
    flops = sum(steps * phase.tokens_per_step * cost(spec, phase.seq_len) for phase, steps in left)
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
