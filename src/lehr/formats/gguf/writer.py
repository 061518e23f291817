"""Writes the file with the `gguf` package, a tensor at a time, each in the type that suits it."""

import logging
import math
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from lehr.errors import Failure
from lehr.formats.gguf.architectures import Keys
from lehr.formats.gguf.tensors import Entry

log = logging.getLogger(__name__)

TYPES = {"fp32": Type.F32, "fp16": Type.F16, "bf16": Type.BF16, "q8_0": Type.Q8_0, "q4_0": Type.Q4_0}
CHUNK = 1 << 22  # the values that are converted at a time

_FILE_TYPES = {
    "fp32": gguf.LlamaFileType.ALL_F32,
    "fp16": gguf.LlamaFileType.MOSTLY_F16,
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
}
_FP16_MAX = float(np.finfo(np.float16).max)
# A block's scale is in fp16.
_LARGEST = {Type.F16: _FP16_MAX, Type.Q8_0: 127 * _FP16_MAX, Type.Q4_0: 8 * _FP16_MAX}


def write_file(path: Path, architecture: str, metadata: Keys, entries: list[Entry], dtype: str) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("model")
    writer.add_file_type(_FILE_TYPES[dtype])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in metadata.items():
        is_count = type(value) is int  # which llama.cpp takes only unsigned
        value_type = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, value_type)
    types = _types(entries, dtype)
    for entry in entries:
        byte_shape = gguf.quant_shape_to_byte_shape(entry.shape, types[entry.name])
        writer.add_tensor_info(
            entry.name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), types[entry.name]
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for entry in entries:
            writer.write_tensor_data(_encoded(entry, types[entry.name]))
    finally:
        writer.close()


def _types(entries: list[Entry], dtype: str) -> dict[str, Type]:
    # The logits suffer most from four bits, so llama.cpp's own quantizer spares the head too.
    by_kind = {"exact": Type.F32, "matrix": TYPES[dtype], "head": TYPES["q8_0" if dtype == "q4_0" else dtype]}
    types = {entry.name: by_kind[entry.kind] for entry in entries}
    uneven = [entry for entry in entries if entry.shape[-1] % gguf.GGML_QUANT_SIZES[types[entry.name]][0]]
    if uneven:
        log.warning(
            f"{dtype} takes rows in blocks of 32, so {len(uneven)} of the {len(entries)} tensors stay in "
            f"fp16, such as `{uneven[0].name}` with rows of {uneven[0].shape[-1]}."
        )
    return types | {entry.name: Type.F16 for entry in uneven}


def _encoded(entry: Entry, stored_as: Type) -> np.ndarray:
    rows = entry.make().reshape(-1, entry.shape[-1])
    encoded = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, stored_as), np.uint8)
    step = -(-CHUNK // rows.shape[1])
    for start in range(0, len(rows), step):
        values = rows[start : start + step].float().contiguous()
        largest = values.abs().max()
        if not largest.isfinite():
            raise Failure(
                f"`{entry.name}` is not finite, so no model is written. Take an earlier checkpoint."
            )
        if largest > _LARGEST.get(stored_as, math.inf):
            raise Failure(f"`{entry.name}` holds a value that is too large for its type. Export in bf16.")
        encoded[start : start + step] = gguf.quantize(values.numpy(), stored_as).view(np.uint8)
    return encoded
