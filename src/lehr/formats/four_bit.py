"""Checkpoints in bitsandbytes' 4-bit form, which are read as the matrices that they stand for.

Such a matrix is stored as one column of packed codes. Its scales and its shape are further tensors, whose
keys begin with its own, and which may lie in another file.
"""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lehr.config.frozen import NF4_BLOCK
from lehr.errors import Refusal
from lehr.kernels.nf4 import bitsandbytes

STATE_ENDS = (
    *("absmax", "quant_map", "nested_absmax", "nested_quant_map"),
    *("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4"),
)
STATE_KEY = re.compile(rf"(.+)\.({'|'.join(map(re.escape, STATE_ENDS))})")
_DESCRIPTION = "quant_state."  # JSON in a tensor of bytes

State = Mapping[str, Tensor]  # the further tensors of one matrix, by the ends of their keys


def packed_among(keys: Iterable[str]) -> set[str]:
    return {match[1] for match in map(STATE_KEY.fullmatch, keys) if match}


def is_complete(state: State) -> bool:
    description = _description(state)
    nested = ("nested_absmax", "nested_quant_map") if "nested_offset" in description else ()
    return bool(description) and state.keys() >= {"absmax", "quant_map", *nested}


def is_as_lehr_holds(state: State) -> bool:
    description = _description(state)
    return description.get("quant_type") == "nf4" and description.get("blocksize") == NF4_BLOCK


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


def dequantized(packed: Tensor, state: State, place: Path, key: str) -> Tensor:
    """In fp32, from which quantizing gives the same codes and scales again."""
    library = bitsandbytes()
    codes = packed.reshape(-1, 1).view(torch.uint8).reshape(-1, 1)  # `quant_storage` only groups the bytes
    try:
        parsed = library.QuantState.from_dict(dict(state), torch.device("cpu"))
        parsed.dtype = torch.float32
        if _has_its_sizes(codes, parsed):
            return library.dequantize_4bit(codes, parsed).reshape(parsed.shape)
    except (ValueError, KeyError, TypeError, AttributeError, AssertionError, ArithmeticError, RuntimeError):
        pass
    raise _damaged(place, key)


def _has_its_sizes(codes: Tensor, parsed: Any) -> bool:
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
