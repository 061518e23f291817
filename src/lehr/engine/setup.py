"""What the engine needs of a resolved run, as types that have no open field."""

from dataclasses import dataclass

import torch

from lehr.config import Plan, Run
from lehr.config.balance import balanced_layers
from lehr.config.fp8 import fp8_layers
from lehr.config.frozen import frozen_types
from lehr.config.mesh import TIMEOUT, Mesh
from lehr.config.objective import Objective
from lehr.config.optimizer import FrozenType, Lora, ZLoss
from lehr.config.parameter_groups import Groups, parameter_groups
from lehr.config.run import Kernels, Precision, Recompute, product_type
from lehr.config.trainable import all_parameters
from lehr.engine.user_code import user_code
from lehr.model.network import DTYPES
from lehr.optim.update import OptimizerSettings
from lehr.spec.model import ModelSpec
from lehr.spec.parameters import Parameters
from lehr.values import Duration, TokenCount, decided


@dataclass(frozen=True)
class Execution:
    """How a step is computed. It changes the speed, and the losses only by rounding."""

    device: str
    precision: Precision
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
            timeout=run.parallel.timeout if run.parallel and run.parallel.timeout else TIMEOUT,
            deterministic=run.deterministic,
        )

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[product_type(self.precision)]


@dataclass(frozen=True)
class Setup:
    """Where a field may be None, that means off."""

    spec: ModelSpec
    parameters: Parameters  # with the adapters
    groups: Groups  # of those that are trained
    optimizer: OptimizerSettings
    objectives: dict[str, Objective]  # by phase
    methods: dict[str, str | None]  # by phase: the name of lehr's own objective, or None for a plugin's
    execution: Execution
    seed: int
    longest_row: int
    skip_spikes: bool
    lora: Lora | None
    padding_id: int | None
    z_loss: ZLoss | None
    has_user_code: bool
    balanced: frozenset[int]  # the layers whose experts' load is evened out
    frozen: dict[str, FrozenType]  # the parameters that are not held in fp32
    in_fp8: frozenset[str] = frozenset()  # the layers whose products are

    @classmethod
    def of(cls, run: Run, spec: ModelSpec) -> "Setup":
        plan = Plan(run)
        phases = dict(zip(run.phase_names, run.phases, strict=True))
        return cls(
            spec=spec,
            parameters=all_parameters(run, spec),
            groups=parameter_groups(run, spec),
            optimizer=OptimizerSettings.of(
                run.optimizer, decided(plan.phases[0].schedule.peak), run.kernels.muon == "native"
            ),
            objectives={name: run.objective_of(phase) for name, phase in phases.items()},
            methods={name: run.method_of(phase) for name, phase in phases.items()},
            execution=Execution.of(run),
            seed=run.seed,
            longest_row=max(phase.seq_len for phase in plan.phases),
            skip_spikes=run.guard.skip_spikes,
            lora=run.lora,
            padding_id=run.padding_id,
            z_loss=run.z_loss,
            has_user_code=bool(user_code(run)),
            balanced=balanced_layers(run, spec),
            frozen=frozen_types(run, spec),
            in_fp8=fp8_layers(run, spec),
        )


def gathers_narrow_tables(kernels: Kernels, spec: ModelSpec, has_user_code: bool) -> bool:
    """Whether FSDP gathers the tables in bf16. Code that is not lehr's may expect them in fp32."""
    return kernels.residual == "bf16" and not (has_user_code or spec.custom_layers)
