"""The types in which a run with LoRA holds the weights that it does not train."""

from lehr.config.optimizer import FrozenType
from lehr.config.run import Run
from lehr.config.trainable import trainable
from lehr.spec.model import ModelSpec
from lehr.spec.parameters import Parameter

NF4_BLOCK = 64  # weights that share one fp32 scale
BYTES_PER_WEIGHT: dict[FrozenType, float] = {"fp32": 4, "bf16": 2, "fp16": 2, "nf4": 0.5 + 4 / NF4_BLOCK}


def frozen_types(run: Run, spec: ModelSpec) -> dict[str, FrozenType]:
    """By parameter name. Those that are left out stay in fp32, as vectors and routers do."""
    if not run.lora:
        return {}
    trained = trainable(run, spec)
    frozen = {name: part for name, part in spec.parameters().items() if name not in trained}
    types = {name: _type_of(part, run.lora.base, run.lora.tables) for name, part in frozen.items()}
    return {name: kind for name, kind in types.items() if kind and kind != "fp32"}


def _type_of(part: Parameter, base: FrozenType | None, tables: FrozenType | None) -> FrozenType | None:
    if part.role in ("embedding", "head"):
        return tables
    is_matrix = part.role == "hidden" and len(part.shape) > 1
    return base if is_matrix and not part.is_narrow else None
