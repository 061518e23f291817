"""What `precision: fp8` needs of the model and the machine."""

import logging

from lehr.config import ModelSpec, Run
from lehr.config.fp8 import GAINS_ABOVE, fp8_layers
from lehr.errors import Refusal
from lehr.hardware import Hardware
from lehr.kernels import fp8

log = logging.getLogger(__name__)

WAY_OUT = "`precision=bf16`"


def check_fp8(run: Run, spec: ModelSpec, hardware: Hardware) -> None:
    if run.precision != "fp8":
        return
    if not fp8_layers(run, spec):
        sizes = ", or ".join(f"{outputs:,} outputs and {inputs:,} inputs" for outputs, inputs in GAINS_ABOVE)
        raise Refusal(
            f"no matrix of this model would gain from fp8. That takes more than {sizes}, in one of lehr's "
            f"own layers, and neither a routed expert nor a frozen weight in a narrow type. Use {WAY_OUT}.",
            "precision",
        )
    if hardware.kind == "cpu":
        log.warning("A CPU only emulates fp8, slowly. It is meant for GPUs such as the H100.")
    elif not hardware.has_fp8:
        raise Refusal(f"{hardware.name} cannot compute in fp8. Use `precision=auto`.", "precision")
    elif not run.compile:
        log.warning(f"Without torch.compile, fp8 is slower than bf16. Use `compile=true` or {WAY_OUT}.")


def fp8_shortcomings(run: Run) -> list[Refusal]:
    """A plan can do without the package."""
    if run.precision != "fp8" or fp8.is_installed():
        return []
    return [Refusal(f"fp8 needs torchao. {fp8.INSTALL}, or use {WAY_OUT}.", "precision")]
