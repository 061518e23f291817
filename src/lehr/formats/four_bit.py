"""Checkpoints in bitsandbytes' 4-bit form, which are read as the matrices that they stand for.

Such a matrix is stored as one column of packed codes. Its scales and its shape are further tensors, whose
keys begin with its own, and which may lie in another file.
"""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lehr.errors import Refusal
from lehr.files import read_json

if TYPE_CHECKING:
    from torch import Tensor

SETTINGS = "quantization_config"
STATE_ENDS = (
    *("absmax", "quant_map", "nested_absmax", "nested_quant_map"),
    *("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4"),
)
STATE_KEY = re.compile(rf"(.+)\.({'|'.join(map(re.escape, STATE_ENDS))})")
_DESCRIPTION = "quant_state."  # JSON in a tensor of bytes

State = Mapping[str, "Tensor"]  # the further tensors of one matrix, by the ends of their keys


def dequantized_config(path: Path) -> dict[str, Any]:
    """A config.json, as that of the dequantized model. Any other quantization stays in it, to be refused."""
    config = read_json(path)
    for part in _quantized_parts(config):
        del part[SETTINGS]
        part.pop("_pre_quantization_dtype", None)
    return config


def declared_type(path: Path) -> str | None:
    """`nf4` or `fp4`, if this is the config of a model in 4 bits."""
    parts = _quantized_parts(read_json(path)) if path.is_file() else []
    return next((part[SETTINGS].get("bnb_4bit_quant_type", "fp4") for part in parts), None)


def method_of(settings: Any) -> str:
    """The name of a quantization that lehr does not read."""
    if not isinstance(settings, dict):
        return SETTINGS
    method = "bitsandbytes in 8 bits" if settings.get("load_in_8bit") else settings.get("quant_method")
    return f"{SETTINGS}: {method}" if method else SETTINGS


def _quantized_parts(config: dict[str, Any]) -> list[dict[str, Any]]:
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, dict))
    return [part for part in parts if _is_four_bit(part.get(SETTINGS))]


def _is_four_bit(settings: Any) -> bool:
    if not isinstance(settings, dict) or settings.get("quant_method", "bitsandbytes") != "bitsandbytes":
        return False
    return settings.get("load_in_4bit") is True


def packed_among(keys: Iterable[str]) -> set[str]:
    return {match[1] for match in map(STATE_KEY.fullmatch, keys) if match}


def is_complete(state: State) -> bool:
    description = _description(state)
    nested = ("nested_absmax", "nested_quant_map") if "nested_offset" in description else ()
    return bool(description) and state.keys() >= {"absmax", "quant_map", *nested}


def shape_of(state: State, place: Path, key: str) -> tuple[int, ...]:
    shape = _description(state).get("shape")
    if not (is_complete(state) and isinstance(shape, list)):
        raise _damaged(place, key)
    return tuple(shape)


def _description(state: State) -> dict[str, Any]:
    """Empty if it is missing or garbled."""
    try:
        encoded = next(tensor for end, tensor in state.items() if end.startswith(_DESCRIPTION))
        return dict(json.loads(encoded.numpy().tobytes()))
    except (StopIteration, ValueError, TypeError):
        return {}


def dequantized(packed: "Tensor", state: State, place: Path, key: str) -> "Tensor":
    """In the type that the matrix had before it was quantized."""
    import torch

    from lehr.kernels.nf4 import bitsandbytes

    library = bitsandbytes()
    codes = packed.reshape(-1, 1).view(torch.uint8).reshape(-1, 1)  # `quant_storage` only groups the bytes
    try:
        parsed = library.QuantState.from_dict(dict(state), torch.device("cpu"))
        if _has_its_sizes(codes, parsed):
            return library.dequantize_4bit(codes, parsed).reshape(parsed.shape)
    except (ValueError, KeyError, TypeError, AttributeError, AssertionError, ArithmeticError, RuntimeError):
        pass
    raise _damaged(place, key)


def _has_its_sizes(codes: "Tensor", parsed: Any) -> bool:
    """The library's kernels would read past the end of a tensor that is too short."""
    weights = parsed.shape.numel()
    if codes.numel() != -(-weights // 2) or parsed.absmax.numel() != -(-weights // parsed.blocksize):
        return False
    if not parsed.nested:
        return parsed.absmax.itemsize == 4
    outer = parsed.state2
    return outer.absmax.numel() == -(-parsed.absmax.numel() // outer.blocksize) and outer.code.numel() == 256


def _damaged(place: Path, key: str) -> Refusal:
    return Refusal(f"{place}: the 4-bit tensor `{key}` is not whole. Download or copy the model again.")
