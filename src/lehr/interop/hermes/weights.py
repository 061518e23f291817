"""hermes's weights.safetensors ↔ lehr's tensors.

Besides the names, two things differ. hermes stores a linear layer as [inputs, outputs], and its RoPE turns
neighbouring channels where lehr's turns halves, so the rows of q and k are in another order within a head.
"""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from lehr.checkpoint.checkpoint import save_tensors
from lehr.config import ModelSpec
from lehr.config.blocks import AttentionSpec
from lehr.files import writing_file
from lehr.interop.tensors import MAMBA, Names, reading

log = logging.getLogger(__name__)

_RENAMES = {
    "attention": ((r"\.mixer\.([qkvo])(ut)?\.", r".mixer.\1_proj."), (r"\.mixer\.", ".attention.")),
    "mamba": (*MAMBA, (r"\.skip", ".d"), (r"\.mixer\.", ".ssm.")),
    "": (
        (r"^norm\.", "final_norm."),
        (r"^head\.", "lm_head."),
        (r"^blocks\.", "layers."),
        (r"\.mixer_norm\.", ".attn_norm."),
        (r"\.ffn\.(\w+)\.", r".feed_forward.\1_proj."),
        (r"_norm\.weight", "_norm.gamma"),
        (r"_norm\.bias", "_norm.beta"),
    ),
}


def _names(spec: ModelSpec) -> Names:
    bias = "tied_output_bias" if spec.tie_embeddings else "lm_head.bias"
    return Names(spec, _RENAMES | {"": (*_RENAMES[""], ("^head_bias", bias))})


def _is_linear(key: str) -> bool:
    return key.endswith(("_proj.weight", "lm_head.weight"))


def _reordered(key: str, tensor: Tensor, spec: ModelSpec, to_hermes: bool) -> Tensor:
    match = re.match(r"layers\.(\d+)\.attention\.[qk]_", key)
    mixer = spec.blocks[int(match[1])].mixer if match else None
    if not isinstance(mixer, AttentionSpec) or not mixer.rope_base:
        return tensor
    pairs = mixer.head_dim // 2
    return tensor.unflatten(0, (-1, 2, pairs) if to_hermes else (-1, pairs, 2)).transpose(1, 2).flatten(0, 2)


def write_weights(path: Path, spec: ModelSpec, weights: Mapping[str, Tensor], notes: dict[str, Any]) -> None:
    """Atomically. `notes` go into the header, where hermes does not look."""
    tensors = {key: _reordered(key, value, spec, True) for key, value in _names(spec).join(weights).items()}
    stored = {key: (value.T if _is_linear(key) else value).contiguous() for key, value in tensors.items()}
    with writing_file(path) as partial:
        save_tensors(
            stored, partial, {"format": "safetensors", "producer": "lehr", "lehr": json.dumps(notes)}
        )


def check_weights(path: Path, spec: ModelSpec) -> list[str]:
    """Returns the tensors for which the model has no place."""
    names = _names(spec)
    found = names.check([path], lambda key: names.shape(key)[:: -1 if _is_linear(key) else 1])
    return [key for key in found if key not in names.parts]


def read_weights(path: Path, spec: ModelSpec) -> Iterator[tuple[str, Tensor]]:
    if surplus := check_weights(path, spec):
        log.warning(f"{path}: the model has no place for {len(surplus)} tensors, such as `{surplus[0]}`.")
    names = _names(spec)
    with reading(path) as file:
        for key in names.parts:
            tensor = file.get_tensor(key)
            yield from names.split(key, _reordered(key, tensor.T if _is_linear(key) else tensor, spec, False))
