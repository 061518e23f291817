"""Which kernels a run uses. Like its precision, they are chosen once for a device and then recorded."""

import logging
from importlib.util import find_spec
from typing import Any

import torch

from lehr.config import ModelSpec, Plan, Run
from lehr.config.run import Kernels
from lehr.engine.user_code import user_code
from lehr.hardware import Hardware
from lehr.kernels import trials
from lehr.kernels.native.library import IS_SUPPORTED
from lehr.model.network import DTYPES
from lehr.model.prefixes import can_share_prefixes
from lehr.planning.kernels import suits_native, untried_kernels
from lehr.spec.deltanet import DeltaNetSpec

log = logging.getLogger(__name__)

SMALLEST_FLEX_HEAD = 16
NATIVE_FROM_FLOPS = 2e9  # in a step; a smaller one is mostly Python


def choose_kernels(run: Run, spec: ModelSpec, plan: Plan, hardware: Hardware) -> Kernels:
    """A key stays open where the run has nothing to choose."""
    on_gpu = hardware.kind == "cuda"
    asked = run.kernels
    lengths = [phase.seq_len for phase in plan.phases]
    fusable = [mixer for mixer in dict.fromkeys(spec.attentions) if mixer.causal and not mixer.dropout]
    # Only the kernel for masks can cap.
    masked = [m for m in fusable if m.cap or run.isolates or (m.window or max(lengths)) < max(lengths)]
    unmasked = [
        m
        for m in fusable
        if not (m.cap or run.isolate_documents) and (m.window or min(lengths)) >= min(lengths)
    ]
    untried = untried_kernels(run, spec, hardware, run.mesh)
    chosen: dict[str, Any] = {key: kernel for key, kernel in vars(untried).items() if kernel}
    dtype = DTYPES[run.product_type]
    if on_gpu:
        torch.cuda.set_device(torch.device(hardware.device).index or 0)  # where Triton launches

    if spec.mambas:
        is_wanted = asked.scan == "triton" or (on_gpu and not asked.scan)
        works = is_wanted and all(
            trials.scan_works(mixer, spec.hidden_size, run.isolates, hardware.device, dtype)
            for mixer in dict.fromkeys(spec.mambas)
        )
        chosen["scan"] = "triton" if works else "portable"
    if unmasked and on_gpu and run.product_type == "bf16":
        # cuDNN's backward pass does not repeat exactly.
        usual = ["flash"] if run.deterministic else ["cudnn", "flash"]
        candidates = [asked.attention] if asked.attention else usual
        chosen["attention"] = trials.fastest_attention(candidates, unmasked, max(lengths), hardware.device)
    if masked and on_gpu and run.compile and all(mixer.head_dim >= SMALLEST_FLEX_HEAD for mixer in masked):
        works = asked.masked_attention != "portable"
        if works and hardware.count > 1:  # one device finds out in its first step, and tries that again
            works = all(trials.flex_works(mixer, hardware.device, dtype) for mixer in masked)
        chosen["masked_attention"] = "flex" if works else "portable"

    if suits_native(run, hardware):
        step_flops = max(phase.tokens_per_step * spec.flops_per_token(phase.seq_len) for phase in plan.phases)
        pays = IS_SUPPORTED and not run.compile and step_flops >= NATIVE_FROM_FLOPS
        if asked.cpu == "native" or pays:
            chosen["cpu"] = "native" if asked.cpu != "portable" and trials.native_works(dtype) else "portable"
    is_alone = hardware.count == 1 and not run.compile and not user_code(run)
    has_repeats = run.has_samples or asked.prefixes == "shared"
    if chosen.get("cpu") == "native" and is_alone and has_repeats and can_share_prefixes(spec, max(lengths)):
        chosen["prefixes"] = asked.prefixes or "shared"
    if chosen.get("cpu") == "native" and _has_dense_muon(run, spec):
        chosen["muon"] = asked.muon or "native"
    if deltanet := _deltanet_kernel(run, spec, hardware, chosen.get("cpu")):
        chosen["deltanet"] = deltanet

    for key, value in vars(asked).items():
        if key not in chosen and value not in (None, "portable"):
            log.warning(f"`kernels.{key}: {value}` has no effect on this model, device and precision.")
    return Kernels(**chosen)


def _has_dense_muon(run: Run, spec: ModelSpec) -> bool:
    """A mixture's follows `kernels.cpu`."""
    return run.optimizer.uses_muon and not any(part.is_stack for part in spec.parameters().values())


def _deltanet_kernel(run: Run, spec: ModelSpec, hardware: Hardware, cpu: str | None) -> str | None:
    mixers = dict.fromkeys(block.mixer for block in spec.blocks if isinstance(block.mixer, DeltaNetSpec))
    wanted = run.kernels.deltanet
    if not mixers or (wanted == "native" and cpu != "native"):
        return None
    # fla's products round to TF32 in fp32, and it tunes its kernels by the clock.
    suits_fla = hardware.kind == "cuda" and run.precision != "fp32" and not run.deterministic
    if not wanted and cpu == "native":
        wanted = "native"
    if not wanted and suits_fla and find_spec("fla"):
        wanted = "fla"
    if wanted is None or wanted == "portable":
        return wanted
    dtype = DTYPES[run.product_type]
    works = all(trials.deltanet_works(wanted, m, run.isolates, hardware.device, dtype) for m in mixers)
    return wanted if works else "portable"
