"""The types in which a saved model has its matrices and tables, read from its files' headers alone."""

from collections.abc import Callable, Iterator, Set
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from safetensors import SafetensorError, safe_open

from lehr.config import ModelSpec
from lehr.config.frozen import is_frozen_matrix
from lehr.config.optimizer import FrozenType, Lora
from lehr.config.trainable import condensed
from lehr.errors import Refusal
from lehr.files import read_json
from lehr.formats import quantization
from lehr.formats.hf_files import weight_files

FloatType = Literal["fp32", "bf16", "fp16"]

_IN_HEADERS: dict[str, FloatType] = {"F64": "fp32", "F32": "fp32", "BF16": "bf16", "F16": "fp16"}
_IN_CONFIGS: dict[str, FloatType] = {"bfloat16": "bf16", "float16": "fp16"}


class StoredTypes(NamedTuple):
    """The smallest that hold them without rounding."""

    matrices: FrozenType = "fp32"
    tables: FloatType = "fp32"
    unquantized: tuple[str, ...] | None = None  # patterns of the matrices that an NF4 model has as floats

    def kept_in(self, lora: Lora) -> Lora:
        """Where it leaves a type open. Tables follow a `base` that it names, if they can."""
        tables = lora.base if lora.base and lora.base != "nf4" else self.tables
        base = lora.base or self.matrices
        unquantized = self.unquantized if base == "nf4" and lora.unquantized is None else lora.unquantized
        return replace(lora, base=base, tables=lora.tables or tables, unquantized=unquantized)


def types_in(folder: Path, spec: ModelSpec) -> StoredTypes:
    """Tensors are told apart by their shapes, as every program names them otherwise.

    The config's word counts only where the weights are not there.
    """
    try:
        stored = list(_shapes_and_types(folder))
    except (Refusal, SafetensorError, OSError):  # they are refused when they are read
        declared = _declared(folder / "config.json")
        return StoredTypes(declared, declared)
    parameters = spec.parameters().values()
    tables = {part.shape for part in parameters if part.role in ("embedding", "head")}
    matrices = {part.shape for part in parameters if part.role == "hidden"}
    others = {part.shape for part in parameters} - matrices
    of_matrices = {kind for shape, kind in stored if len(shape) in (2, 3) and shape not in others}
    of_tables = {kind for shape, kind in stored if shape in tables}
    return StoredTypes(_holding(of_matrices), _holding(of_tables or of_matrices))


def with_four_bit(
    types: StoredTypes, folder: Path, spec: ModelSpec, nf4_names: Callable[[], Set[str]]
) -> StoredTypes:
    """For a folder in bitsandbytes' form. FP4 is held as it is read, in the type of the model's floats."""
    kind = quantization.declared_type(folder / "config.json")
    if kind != "nf4":
        return types._replace(matrices=types.tables) if kind else types
    if not any(folder.glob("*.safetensors")):  # they have not been fetched
        return types._replace(matrices="nf4")
    parameters = spec.parameters()
    plain = {name for name, part in parameters.items() if is_frozen_matrix(part)} - nf4_names()
    return StoredTypes("nf4", types.tables, tuple(condensed(plain, parameters)) or None)


def _shapes_and_types(folder: Path) -> Iterator[tuple[tuple[int, ...], FloatType]]:
    for path in weight_files(folder):
        with safe_open(path, "numpy") as file:
            keys = file.keys()
            for tensor in map(file.get_slice, keys):
                if kind := _IN_HEADERS.get(tensor.get_dtype()):
                    yield tuple(tensor.get_shape()), kind


def _holding(types: set[FloatType]) -> FloatType:
    return next(iter(types)) if len(types) == 1 else "fp32"


def _declared(path: Path) -> FloatType:
    config = read_json(path) if path.is_file() else {}
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, dict))
    names = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    return _IN_CONFIGS.get(str(next(filter(None, names), None)), "fp32")
