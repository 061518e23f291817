"""hyper_parallel's `preset_pt`: a list of batches, or of lists with one for each rank → rows, in order."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lehr.data.prepared_rows import check_keys
from lehr.errors import Refusal
from lehr.formats.pickled import load_plain

_MAX_REPEATED_VALUES = 2**26


def read_preset(path: Path) -> list[dict[str, Any]]:
    entries = load_plain(path)
    if not isinstance(entries, list) or not entries:
        raise Refusal(
            f"{path} does not hold a list of batches with `input_ids` and `labels`. Check the path."
        )
    rows: list[dict[str, Any]] = []
    for number, entry in enumerate(entries, 1):
        batches = entry if isinstance(entry, list) else [entry]
        for batch in batches:
            rows += _rows(batch, f"{path}, entry {number},")
    return rows


def _rows(batch: Any, place: str) -> Iterator[dict[str, Any]]:
    if not isinstance(batch, dict):
        raise Refusal(f"{place} is no batch with `input_ids` and `labels`. Check how it was made.")
    check_keys(batch, place)
    optional = [key for key in ("attention_mask", "position_ids") if batch.get(key) is not None]
    arrays: dict[str, Any] = {}
    for key in ("input_ids", "labels", *optional):
        tensor = batch.get(key)
        dimensions = (2, 3) if key == "position_ids" else (2,)
        if not isinstance(tensor, Tensor) or tensor.ndim not in dimensions:
            raise Refusal(f"{place} has no `{key}` of rows by positions. Check how it was made.")
        rows = len(arrays["input_ids"]) if arrays else len(tensor)
        if tensor.ndim == 3 and tensor.shape[1] == rows and len(tensor) in (3, 4):
            tensor = tensor.transpose(0, 1)  # RoPE's axes came first
        if len(tensor) != rows:
            raise Refusal(
                f"{place} has {len(tensor)} rows of `{key}` for {rows} of ids. Check how it was made."
            )
        if not _is_ordinary(tensor):
            raise Refusal(f"{place} `{key}` is not a plain tensor of ordinary size. Check how it was made.")
        arrays[key] = (tensor.detach().float() if tensor.is_floating_point() else tensor).numpy()
    return (dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True))


def _is_ordinary(tensor: Tensor) -> bool:
    """A view may repeat its storage, as positions do, but a few bytes must not stand for terabytes."""
    if tensor.layout != torch.strided or tensor.is_meta:
        return False
    return tensor.numel() <= max(tensor.untyped_storage().size(), _MAX_REPEATED_VALUES)
