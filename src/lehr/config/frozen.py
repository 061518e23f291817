"""The types in which a run with LoRA holds the weights that it does not train."""

import math
from collections.abc import Mapping, Set
from dataclasses import replace

from lehr.config.optimizer import FrozenType
from lehr.config.run import Run
from lehr.config.trainable import all_matching, trainable
from lehr.spec.model import ModelSpec
from lehr.spec.parameters import Parameter, Parameters

NF4_BLOCK = 64  # weights that share one fp32 scale
BYTES_PER_WEIGHT: dict[FrozenType, float] = {"fp32": 4, "bf16": 2, "fp16": 2, "nf4": 0.5 + 4 / NF4_BLOCK}
CODES = "_codes"  # these two end the names of the tensors that hold a weight in NF4
SCALES = "_scales"


def frozen_types(run: Run, spec: ModelSpec) -> dict[str, FrozenType]:
    """By parameter name. Those that are left out stay in fp32, as vectors and routers do."""
    if not run.lora:
        return {}
    trained = trainable(run, spec)
    frozen = {name: part for name, part in spec.parameters().items() if name not in trained}
    plain = all_matching(spec.parameters(), run.lora.unquantized or (), "lora.unquantized")
    return types_for(frozen, run.lora.base, run.lora.tables, plain)


def types_for(
    parameters: Parameters, base: FrozenType | None, tables: FrozenType | None, unquantized: Set[str]
) -> dict[str, FrozenType]:
    """Of those among these frozen parameters that are not held in fp32."""
    types = {name: _type_of(part, base, tables) for name, part in parameters.items()}
    types |= {name: tables for name in unquantized if types.get(name) == "nf4"}
    return {name: kind for name, kind in types.items() if kind and kind != "fp32"}


def _type_of(part: Parameter, base: FrozenType | None, tables: FrozenType | None) -> FrozenType | None:
    if part.stays_fp32:
        return None
    if part.role in ("embedding", "head"):
        return tables
    return base if is_frozen_matrix(part) else None


def is_frozen_matrix(part: Parameter) -> bool:
    """Whether `lora.base` is its type, unless it is trained."""
    return part.role == "hidden" and len(part.shape) > 1 and not (part.is_narrow or part.stays_fp32)


def stored_as(name: str, part: Parameter, frozen_type: FrozenType | None) -> Parameters:
    """The tensors that hold a parameter, in a model and in a checkpoint."""
    if frozen_type in (None, "fp32"):
        return {name: part}
    if frozen_type != "nf4":
        return {name: replace(part, exact_type="bfloat16" if frozen_type == "bf16" else "float16")}
    *experts, _, _ = part.shape
    rows, columns = nf4_grid(part.shape)
    return {
        name + CODES: replace(part, shape=(*experts, rows, columns // 2), exact_type="uint8"),
        name + SCALES: replace(part, shape=(*experts, rows, columns // NF4_BLOCK), exact_type="float32"),
    }


def stored_parameters(parameters: Parameters, frozen: Mapping[str, FrozenType]) -> Parameters:
    stored: Parameters = {}
    for name, part in parameters.items():
        stored |= stored_as(name, part, frozen.get(name))
    return stored


def nf4_grid(shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns in which a matrix is quantized: its own, or else a row for each block."""
    *_, rows, columns = shape
    return (math.ceil(rows * columns / NF4_BLOCK), NF4_BLOCK) if columns % NF4_BLOCK else (rows, columns)
