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
from lehr.files import writing_file
from lehr.formats.names import PUBLISHED_MAMBA, Naming
from lehr.formats.tensors import Names
from lehr.spec.attention import AttentionSpec

log = logging.getLogger(__name__)

_MIXER_RENAMES = {
    "attention": ((r"\.mixer\.([qkvo])(ut)?\.", r".mixer.\1_proj."), (r"\.mixer\.", ".attention.")),
    "mamba": (*PUBLISHED_MAMBA, (r"\.skip", ".d"), (r"\.mixer\.", ".ssm.")),
}
_RENAMES = (
    (r"^norm\.", "final_norm."),
    (r"^head\.", "lm_head."),
    (r"^blocks\.", "layers."),
    (r"\.mixer_norm\.", ".attn_norm."),
    (r"\.ffn\.(\w+)\.", r".feed_forward.\1_proj."),
    (r"_norm\.weight", "_norm.gamma"),
    (r"_norm\.bias", "_norm.beta"),
)


def _names(spec: ModelSpec) -> Names:
    head_bias = "tied_output_bias" if spec.tie_embeddings else "lm_head.bias"
    renames = (*_RENAMES, ("^head_bias", head_bias))
    return Names(spec, Naming(renames, _MIXER_RENAMES, transposed=r"(_proj|lm_head)\.weight"))


def _reordered(name: str, tensor: Tensor, spec: ModelSpec, *, to_hermes: bool) -> Tensor:
    match = re.match(r"blocks\.(\d+)\.mixer\.[qk][._]", name)
    mixer = spec.block(int(match[1])).mixer if match else None
    if not isinstance(mixer, AttentionSpec) or not mixer.rope_base:
        return tensor
    pairs = mixer.head_dim // 2
    by_head = tensor.unflatten(0, (-1, 2, pairs) if to_hermes else (-1, pairs, 2))
    return by_head.transpose(1, 2).flatten(0, 2)


def write_weights(path: Path, spec: ModelSpec, weights: Mapping[str, Tensor], notes: dict[str, Any]) -> None:
    """Atomically. `notes` go into the header, where hermes does not look."""
    reordered = {
        name: _reordered(name, weight.float(), spec, to_hermes=True) for name, weight in weights.items()
    }
    header = {"lehr": json.dumps(notes)}  # one key, as several would come in a random order
    with writing_file(path) as partial:
        save_tensors(_names(spec).join(reordered), partial, header)


def check_weights(path: Path, spec: ModelSpec) -> None:
    _names(spec).check([path])


def read_weights(path: Path, spec: ModelSpec) -> Iterator[tuple[str, Tensor]]:
    names = _names(spec)
    files = names.check([path])
    if surplus := [key for key in files if key not in names.parts]:
        log.warning(f"{path}: the model has no place for {len(surplus)} tensors, such as `{surplus[0]}`.")
    return ((name, _reordered(name, tensor, spec, to_hermes=False)) for name, tensor in names.read(files))
