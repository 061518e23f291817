"""The kernels that need no trial. They follow from the run, so the estimates know them beforehand."""

from typing import Any, NamedTuple

from lehr.config import ModelSpec, Run
from lehr.config.mesh import Mesh
from lehr.config.run import Kernels
from lehr.config.sharding import SHARDING
from lehr.engine.user_code import user_code
from lehr.hardware import Hardware
from lehr.kernels.native.library import can_build
from lehr.spec.deltanet import DeltaNetSpec
from lehr.spec.module import ModuleSpec


class _Choice(NamedTuple):
    fast: str
    is_possible: bool
    pays: bool


def untried_kernels(run: Run, spec: ModelSpec, hardware: Hardware, mesh: Mesh) -> Kernels:
    """A key stays open where the fast kernel is impossible, or neither pays nor is asked for."""
    on_gpu = hardware.kind == "cuda"
    is_own = not isinstance(spec, ModuleSpec)
    is_compiled = bool(run.compile)
    by_sample = any(run.samples_in(phase) for phase in run.phases)
    has_deltanet = any(isinstance(block.mixer, DeltaNetSpec) for block in spec.cycle)
    keeps_casts = mesh.size == 1 and run.recompute in (None, "none")  # else they would take more memory
    choices = {
        "head": _Choice("aligned", on_gpu, True),
        "shapes": _Choice("bucketed", is_compiled and by_sample, True),
        # TF32 would round a router's scores, and in transformers' models the rotary angles.
        "fp32_products": _Choice(
            "tf32",
            on_gpu and hardware.has_bf16,
            is_own and not spec.mixtures and (run.precision == "fp32" or has_deltanet),
        ),
        # The backward pass keeps the joined copy, which would undo what shards and stages save.
        "projections": _Choice("joined", is_own, on_gpu and mesh.count(*SHARDING, "pipeline") == 1),
        # Only a compiler fuses the casts away. Published Mambas keep their stream in fp32.
        "residual": _Choice(
            "bf16", is_own and run.product_type == "bf16", on_gpu and is_compiled and not spec.mambas
        ),
        # A user's code may change a weight in the middle of a step.
        "casts": _Choice(
            "once", is_own and run.product_type != "fp32" and keeps_casts and not user_code(run), on_gpu
        ),
    }
    chosen: dict[str, Any] = {}
    for key, choice in choices.items():
        asked = getattr(run.kernels, key)
        if choice.is_possible and (choice.pays or asked == choice.fast):
            chosen[key] = asked or choice.fast
    return Kernels(**chosen)


def suits_native(run: Run, hardware: Hardware) -> bool:
    """Whether the native kernels could take this run's steps. They lack fp16."""
    return hardware.kind == "cpu" and run.precision != "fp16"


def expects_native_deltanet(run: Run, hardware: Hardware) -> bool:
    """Before its trial. A step that is too small for it takes little memory either way."""
    is_allowed = "portable" not in (run.kernels.cpu, run.kernels.deltanet)
    return is_allowed and suits_native(run, hardware) and not run.compile and can_build()
