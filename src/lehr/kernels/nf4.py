"""NF4 (Dettmers et al., 2023) by bitsandbytes' functions: codes of four bits, and a scale for each block.

Blocks run through a matrix row by row. `config.frozen.stored_as` has the shapes of codes and scales.
"""

import logging
import sys
import threading
import warnings
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lehr.config.frozen import NF4_BLOCK, nf4_grid
from lehr.errors import Refusal
from lehr.kernels.native import functions as native
from lehr.kernels.native.library import takes

log = logging.getLogger(__name__)

AT_ONCE = 2**20  # weights that are quantized, as that takes several copies of them in fp32
BLOCKS_IN_CACHE = 2**12
TWO_ZEROS = 0x77
_IMPORTING = threading.Lock()  # a CPU's lanes may both be the first


class Quantized(NamedTuple):
    codes: Tensor  # uint8. The high four bits are the earlier weight's.
    scales: Tensor  # fp32


@cache
def bitsandbytes() -> Any:
    """Its functions. On some CPUs the import would fetch a kernel from the hub, or warn that it cannot."""
    with _IMPORTING, warnings.catch_warnings(action="ignore"):
        logger = logging.getLogger("bitsandbytes")
        level = logger.level
        hub_kernels = sys.modules.get("kernels")
        logger.setLevel(logging.CRITICAL)
        sys.modules["kernels"] = None  # type: ignore[assignment]
        try:
            from bitsandbytes import functional
        except ImportError as error:
            way_out = "Run `pip install bitsandbytes`, or set `lora.base` to bf16."
            raise Refusal(f"NF4 needs bitsandbytes, which cannot be imported ({error}). {way_out}") from None
        finally:
            logger.setLevel(level)
            del sys.modules["kernels"]
            if hub_kernels:
                sys.modules["kernels"] = hub_kernels
    return functional


def quantize(weight: Tensor) -> Quantized:
    """Of a matrix, or of each in a stack. Always on the CPU, as other devices round close calls otherwise."""
    *stack, _, _ = weight.shape
    rows, columns = nf4_grid(weight.shape)
    matrices = weight.detach().cpu().reshape(-1, *weight.shape[-2:])
    codes = torch.full((len(matrices), rows * columns // 2), TWO_ZEROS, dtype=torch.uint8)
    scales = torch.empty(len(matrices), rows * columns // NF4_BLOCK)
    for matrix, own_codes, own_scales in zip(matrices, codes, scales, strict=True):
        pieces = matrix.flatten().split(AT_ONCE)
        places = zip(own_codes.split(AT_ONCE // 2), own_scales.split(AT_ONCE // NF4_BLOCK), strict=True)
        for piece, (piece_codes, piece_scales) in zip(pieces, places, strict=True):
            packed, state = bitsandbytes().quantize_4bit(piece, blocksize=NF4_BLOCK, quant_type="nf4")
            piece_codes[: len(packed)] = packed.flatten()
            piece_scales.copy_(state.absmax)
    return Quantized(codes.view(*stack, rows, columns // 2), scales.view(*stack, rows, columns // NF4_BLOCK))


def dequantize(
    codes: Tensor, scales: Tensor, shape: tuple[int, ...], dtype: torch.dtype, room: Tensor | None = None
) -> Tensor:
    """`shape` ends in that of a matrix, without the zeros that fill up its last block.

    `room` is a flat tensor of that type for the result.
    """
    if codes.is_meta or not codes.numel():
        return codes.new_empty(shape, dtype=dtype)
    values_of = _values if _has_kernel(codes.device.type) else plain_values
    codes = codes.reshape(-1, NF4_BLOCK // 2).contiguous()
    scales = scales.flatten().contiguous()
    if room is None:
        values = values_of(codes, scales, dtype)
    elif takes(room):
        values = room[: 2 * codes.numel()].view(-1, NF4_BLOCK)
        native.nf4_values(codes, scales, _levels(codes.device), values)
    else:  # bitsandbytes takes none on a CPU
        values = room[: 2 * codes.numel()].view(-1, NF4_BLOCK)
        for start in range(0, len(values), BLOCKS_IN_CACHE):
            own = slice(start, start + BLOCKS_IN_CACHE)
            values[own] = values_of(codes[own], scales[own], dtype)
    return values.view(*shape[:-2], -1)[..., : shape[-2] * shape[-1]].reshape(shape)


@cache
def _has_kernel(device_type: str) -> bool:
    """For an Apple GPU, bitsandbytes would fetch one from the hub."""
    if device_type not in ("cpu", "cuda"):
        return False
    if "Mock" in type(bitsandbytes().lib).__name__:  # its stand-in for a library that did not load
        log.warning("bitsandbytes has no kernels here, so NF4 is slower. `python -m bitsandbytes` says why.")
        return False
    return True


def _values(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    shape = (len(scales), NF4_BLOCK)
    return torch.ops.bitsandbytes.dequantize_4bit(codes, scales, NF4_BLOCK, "nf4", shape, dtype)


def plain_values(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """A row for each block."""
    levels = _levels(codes.device)
    pairs = torch.stack([levels[(codes >> 4).int()], levels[(codes & 15).int()]], -1)
    return (pairs.flatten(1) * scales[:, None]).to(dtype)


@cache
def _levels(device: torch.device) -> Tensor:
    return bitsandbytes().get_4bit_type("nf4", device="cpu").to(device)
