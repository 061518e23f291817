"""lehr's weights as the tensors of a GGUF file. Each is made when it is asked for."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from lehr.formats.gguf.architectures import Architecture
from lehr.formats.gguf.names import naming_of
from lehr.formats.gguf.padding import padded
from lehr.formats.gguf.rope import main_rope, needs_factors
from lehr.formats.gguf.settings import score_scale
from lehr.formats.tensors import Names
from lehr.model.lazy_weights import LazyWeights
from lehr.model.rope import scaled_frequencies
from lehr.spec.attention import AttentionSpec
from lehr.spec.block import BlockSpec
from lehr.spec.deltanet import DeltaNetSpec
from lehr.spec.model import EMBEDDING, POSITION_TABLE, ModelSpec
from lehr.spec.rope import RopeScaling

HEAD = "head.weight"

# It decides a tensor's type. llama.cpp takes only fp32 for what is no matrix.
Kind = Literal["exact", "matrix", "head"]

_KINDS: dict[str, Kind] = {"hidden": "matrix", "embedding": "matrix", "head": "head"}
_BY_VALUE_HEAD = ("v.weight", "v_conv", "z.weight", "dt_in.weight", "b.weight", "a_log", "dt_bias")


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]
    kind: Kind
    make: Callable[[], Tensor]


def entries(architecture: Architecture, spec: ModelSpec, weights: Mapping[str, Tensor]) -> Iterator[Entry]:
    """Tables are cut to the spec's `vocab_size`."""
    converted = _Converted(architecture, spec, weights)
    names = Names(converted.stored_spec, naming_of(architecture))
    for key, parts in names.parts.items():
        role = names.parameters[parts[0]].role
        shape = names.shape(key)
        if "conv1d" in key or "gate_inp_shexp" in key:  # these lack lehr's axis of one channel
            shape = (*shape[:-2], shape[-1])
        kind = "exact" if parts[0] == POSITION_TABLE else _KINDS.get(role, "exact")
        yield Entry(key, shape, kind, partial(names.joined, key, converted))
    for key, factors in _rope_factors(spec).items():
        yield Entry(key, tuple(factors.shape), "exact", factors.clone)


def _rope_factors(spec: ModelSpec) -> dict[str, Tensor]:
    """What each frequency is divided by."""
    mixer = main_rope(spec)
    if not (mixer and mixer.rope_base):
        return {}
    scaling = mixer.rope_scaling
    if scaling.kind == "longrope":
        return {
            "rope_factors_long.weight": torch.tensor(scaling.long_factor),
            "rope_factors_short.weight": torch.tensor(scaling.short_factor),
        }
    if not needs_factors(scaling):
        return {}
    frequencies = partial(scaled_frequencies, mixer.rope_base, mixer.rope_dim)
    cpu = torch.device("cpu")
    return {"rope_freqs.weight": frequencies(RopeScaling(), 0, cpu) / frequencies(scaling, 0, cpu)}


class _Converted(LazyWeights):
    """Under lehr's names, the weights with which llama.cpp's arithmetic gives lehr's results."""

    def __init__(self, architecture: Architecture, spec: ModelSpec, weights: Mapping[str, Tensor]) -> None:
        self._architecture = architecture
        self._spec = spec
        self._padded = padded(architecture, spec)
        self._weights = weights
        self.stored_spec = replace(spec, tie_embeddings=False) if architecture.needs_head else spec
        self._names = self.stored_spec.parameters()

    def __getitem__(self, name: str) -> Tensor:
        spec = self._spec
        if name in (EMBEDDING, HEAD):
            return self._weights[EMBEDDING if spec.tie_embeddings else name][: spec.vocab_size]
        tensor = self._weights[name]
        if name.startswith("blocks."):
            _, layer, part = name.split(".", 2)
            return self._in_block(spec.block(int(layer)), part, tensor)
        if name.startswith("norm."):
            offset = 1 if spec.output_norm.kind == "rms_offset" else 0
            return (tensor.float() + offset) * (1 if self._architecture.has_scales else spec.logit_scale)
        return tensor

    def _in_block(self, block: BlockSpec, part: str, tensor: Tensor) -> Tensor:
        mixer = block.mixer
        is_in_mixer = part.startswith("mixer.")
        follows_block = isinstance(mixer, AttentionSpec) or not is_in_mixer
        if part.endswith("_norm.weight") and follows_block and block.norm.kind == "rms_offset":
            tensor = tensor.float() + 1
        if not is_in_mixer:
            return tensor
        part = part.removeprefix("mixer.")
        if isinstance(mixer, AttentionSpec):
            return self._in_attention(mixer, part, tensor)
        if part == "a_log":
            tensor = -tensor.float().exp()
        return _with_tiled_heads(mixer, part, tensor) if isinstance(mixer, DeltaNetSpec) else tensor

    def _in_attention(self, mixer: AttentionSpec, part: str, tensor: Tensor) -> Tensor:
        factor = mixer.score_scale / score_scale(self._architecture, self._padded)
        if factor != 1 and part.startswith("q_norm." if mixer.qk_norm else "q."):
            tensor = tensor.float() * factor
        if self._architecture.interleaves and mixer.rope_base and part.startswith(("q.", "k.")):
            return tensor.unflatten(0, (-1, 2, mixer.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        return tensor


def _with_tiled_heads(mixer: DeltaNetSpec, part: str, tensor: Tensor) -> Tensor:
    """In lehr, the value heads of one key head are neighbours. In llama.cpp, the key heads take turns."""
    if part not in (*_BY_VALUE_HEAD, "out.weight"):
        return tensor
    axis = 1 if part == "out.weight" else 0
    grouped = tensor.unflatten(axis, (mixer.key_heads, mixer.value_heads // mixer.key_heads, -1))
    return grouped.transpose(axis, axis + 1).flatten(axis, axis + 2)
