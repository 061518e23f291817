"""What the engine needs of a resolved run, as types that have no open field."""

from dataclasses import dataclass
from typing import Literal

from lehr.config.mesh import TIMEOUT, Mesh
from lehr.config.run import Kernels, Recompute, Run
from lehr.spec.model import ModelSpec
from lehr.values import Duration, TokenCount, decided


@dataclass(frozen=True)
class Execution:
    """How a step is computed. It changes the speed, and the losses only by rounding."""

    device: str
    precision: Literal["bf16", "fp32"]
    compile: bool
    micro_batch: int | TokenCount
    recompute: Recompute
    kernels: Kernels
    mesh: Mesh
    timeout: Duration
    deterministic: bool

    @classmethod
    def of(cls, run: Run) -> "Execution":
        return cls(
            device=decided(run.device),
            precision=decided(run.precision),
            compile=decided(run.compile),
            micro_batch=decided(run.micro_batch),
            recompute=run.recompute or "none",
            kernels=run.kernels,
            mesh=run.mesh,
            timeout=(run.parallel and run.parallel.timeout) or TIMEOUT,
            deterministic=run.deterministic,
        )


@dataclass(frozen=True)
class Setup:
    spec: ModelSpec
    execution: Execution

    @classmethod
    def of(cls, run: Run, spec: ModelSpec) -> "Setup":
        return cls(spec, Execution.of(run))
