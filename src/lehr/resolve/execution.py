"""Precision, compilation, layout and micro-batch. They change the speed, and losses by rounding."""

import logging
import math
import os
from dataclasses import replace
from pathlib import Path

from lehr.checkpoint.folder import RunFolder
from lehr.checkpoint.record import Record
from lehr.checkpoint.room import main_memory
from lehr.config import ModelSpec, Plan, Run
from lehr.config.schema import filled
from lehr.errors import Refusal
from lehr.files import lack_of_disk
from lehr.hardware import Hardware
from lehr.history.carry import chosen
from lehr.history.past import KERNELS_THAT_STAY
from lehr.kernels.trials import without_compiler_notice
from lehr.planning import estimates, layouts
from lehr.planning.advice import Advice
from lehr.resolve import layout
from lehr.resolve.advice import room_for_offload
from lehr.resolve.fp8 import check_fp8, fp8_shortcomings
from lehr.spec.general import GeneralSpec
from lehr.values import decided

log = logging.getLogger(__name__)

# Compiling takes up to a minute, and pays in a run longer than this. A CPU is faster with its own kernels.
COMPILE_FROM_SECONDS = {("cuda", "bf16"): 120.0, ("cuda", "fp16"): 120.0, ("cuda", "fp32"): 600.0}
ROUND_ALIKE = ("casts",)  # kernels that change no result, so that each launch chooses anew
ESTIMATE_MARGIN = 1.25  # how far the estimate of memory may be too high


def fill_execution(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware, record: Record | None) -> Run:
    if record and record.hardware == hardware.name:
        run = _as_before(run, record, hardware.count)
    if record and hardware.prefers_fp16 and record.run.precision != "fp16":
        run = filled(run, precision="fp32")  # in a wider range, the model may have left fp16's
    if run.precision == "fp16" and hardware.kind == "cpu":
        log.warning("fp16 is slow on most CPUs. It is meant for GPUs without bf16.")
    here = with_precision_and_compiler(run, spec, plan, hardware)
    if run.precision not in (None, here.precision):
        log.warning("This CPU has no bf16 instructions, so the run computes in fp32, which is faster on it.")
    lack = _compiler_lack(run, hardware)
    if lack and _wants_compiler(replace(run, precision=here.precision), spec, plan, hardware):
        log.warning(without_compiler_notice(lack))
    check_fp8(here, spec, hardware)
    return layouts.fill(here, spec, plan, hardware)


def with_precision_and_compiler(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware) -> Run:
    """They are known before anything is sized, as half precision and compiled blocks keep less."""
    precision = run.precision or ("bf16" if hardware.prefers_bf16 else "fp32")
    if not run.precision and hardware.prefers_fp16:
        precision = "fp16"
    if precision == "bf16" and hardware.kind == "cpu" and not hardware.has_bf16:
        precision = "fp32"
    run = replace(run, device=hardware.device, precision=precision)
    is_compiled = _wants_compiler(run, spec, plan, hardware) and not _compiler_lack(run, hardware)
    return replace(run, compile=is_compiled)


def _compiler_lack(run: Run, hardware: Hardware) -> str | None:
    """On a card without bf16, torch skips any graph that is given such a tensor, even to convert it."""
    if hardware.compiler_lack:
        return hardware.compiler_lack
    if hardware.kind == "cuda" and not hardware.has_bf16 and run.lora and run.lora.base == "bf16":
        return "on this GPU it takes no weights in bf16; a new run can have `lora.base=fp16`"
    return None


def _wants_compiler(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware) -> bool:
    if run.compile is not None:
        return run.compile
    if run.precision == "fp8":
        return hardware.kind == "cuda"
    if isinstance(spec, GeneralSpec) and run.isolates and not spec.packs:
        return False  # every micro-batch has another shape, and would be compiled anew
    seconds = estimates.seconds(spec, plan, hardware, run.precision)
    return seconds > COMPILE_FROM_SECONDS.get((hardware.kind, decided(run.precision)), math.inf)


def _as_before(run: Run, record: Record, devices: int) -> Run:
    """With what was chosen for the last launch on this hardware, as far as it still fits."""
    before = record.run
    keys = ["precision", "compile"]
    if layout.keeps(run, devices, record):
        if devices > 1:
            run = replace(run, parallel=before.mesh.written_into(run.parallel))
        if {phase.seq_len for phase in run.phases} <= {phase.seq_len for phase in before.phases}:
            keys += ["micro_batch", "recompute"]
    run = filled(run, **chosen(record.asked, before, *keys))
    if any(getattr(run, key) != getattr(before, key) for key in ("precision", "compile", "deterministic")):
        return run
    kept = chosen(record.asked.kernels, before.kernels)
    kept = {key: kernel or _unrecorded(run, key) for key, kernel in kept.items() if key not in ROUND_ALIKE}
    return replace(run, kernels=filled(run.kernels, **kept))


def _unrecorded(run: Run, key: str) -> str | None:
    """A run with no kernel on record has used the portable one, and keeps it if it must repeat exactly."""
    return "portable" if run.deterministic or key in KERNELS_THAT_STAY else None


def shortcomings(
    run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware, folder: RunFolder, advice: Advice | None = None
) -> list[Refusal]:
    """What this machine lacks for the run. `advice` is what would make it fit into memory."""
    found = fp8_shortcomings(run)
    if run.precision == "bf16" and not hardware.has_bf16:
        found.append(Refusal(f"{hardware.name} cannot compute in bf16. Use `precision=auto`.", "precision"))
    found += memory_shortcomings(run, spec, plan, hardware, advice) or _batch_shortcomings(
        run, spec, plan, hardware
    )
    held = sum(file.stat().st_size for file in folder.path.glob("**/*.safetensors"))
    needed = max(
        estimates.disk_bytes(run, spec, plan, hardware) - held, estimates.checkpoint_bytes(run, spec)
    )
    if lack := lack_of_disk(folder.path, needed):
        smaller = "set `export.dtype=bf16`, " if run.export.dtype == "fp32" else ""
        way_out = f"Make room, lower `checkpoint.keep`, {smaller}or choose another `output`."
        found.append(Refusal(f"checkpoints and models {lack} {way_out}", "output"))
    return found


def memory_shortcomings(
    run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware, advice: Advice | None = None
) -> list[Refusal]:
    """State and gradients are counted. The rest is estimated, so a near miss is only a notice."""
    parts = estimates.peak_memory(run, spec, plan, hardware)
    if parts.total <= hardware.memory:
        return _offload_shortcomings(run, spec, hardware)
    where = " on each device" if hardware.count > 1 else ""
    problem = f"needs about {parts.total / 1e9:,.1f} GB of memory{where}"
    problem += f", and {hardware.name} has {hardware.memory / 1e9:,.1f}."
    way_out = (
        f"{str(advice)[0].upper()}{str(advice)[1:]}" if advice else "Use more devices, or a smaller model."
    )
    if parts.state + parts.gradients > hardware.memory:
        state = (
            f"Weights, gradients and optimizer state alone take {(parts.state + parts.gradients) / 1e9:,.1f}."
        )
        return [Refusal(f"the run {problem} {state} {way_out}", "model")]
    if parts.total > ESTIMATE_MARGIN * hardware.memory:
        return [Refusal(f"the run {problem} {way_out}", "model")]
    log.warning(f"The run may not fit: it {problem} {way_out}")
    return _offload_shortcomings(run, spec, hardware)


def _offload_shortcomings(run: Run, spec: ModelSpec, hardware: Hardware) -> list[Refusal]:
    offloaded = estimates.offloaded_bytes(run, spec, hardware)
    room = room_for_offload(hardware)
    if offloaded <= room:
        return []
    problem = (
        f"the state needs about {offloaded / 1e9:,.1f} GB of main memory, and there are {room / 1e9:,.1f}."
    )
    smaller = (
        ""
        if run.optimizer.state == "8bit"
        else "Begin a run with `optimizer.state=8bit`, which has a quarter. "
    )
    return [
        Refusal(
            f"{problem} {smaller}Use a machine with more, or more devices without offload.",
            "optimizer.offload",
        )
    ]


def _batch_shortcomings(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware) -> list[Refusal]:
    batches = hardware.per_node * estimates.batch_bytes(run, plan)
    room = float(main_memory())
    if hardware.kind != "cuda":  # the model is in the same memory
        model = hardware.per_node * estimates.peak_memory_bytes(run, spec, plan, hardware) / ESTIMATE_MARGIN
        room -= min(model, room / 2)  # a model that fills it is not the batches' fault
    if batches <= room:
        return []
    problem = (
        f"a step's rows need about {batches / 1e9:,.1f} GB of main memory, and {room / 1e9:,.1f} are left."
    )
    return [Refusal(f"{problem} Lower it.", "tokens_per_step")]


def warn_if_synced(path: Path) -> None:
    parts = [part.lower() for part in Path(os.path.realpath(path)).parts]
    for service in ("OneDrive", "Dropbox"):
        if any(part.startswith(service.lower()) for part in parts):
            log.warning(
                f"{path} seems to be synced by {service}, which uploads every checkpoint and can lock "
                "files while they are saved. An `output` outside it is safer."
            )
