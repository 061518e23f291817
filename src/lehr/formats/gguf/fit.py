"""Finds the architecture in which llama.cpp computes what lehr does, or the keys that stand in the way."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from lehr.config.model import TRAINING_KEYS
from lehr.errors import Refusal
from lehr.formats.gguf.architectures import ARCHITECTURES, USUAL, Architecture, Keys
from lehr.formats.gguf.rope import can_stretch
from lehr.spec.general import config_of, is_general
from lehr.spec.model import ModelSpec
from lehr.spec.module import ModuleSpec
from lehr.spec.rope import RopeScaling

MOST_LAYERS = 511  # and one for padding
MOST_EXPERTS = 512

_MODEL_WIDE = (
    "tie_embeddings",
    "embedding_scale",
    "position_table",
    "bigram_table",
    "head_bias",
    "logit_cap",
)
_NEVER_IN_THE_WAY = (*TRAINING_KEYS, "attention_scale")  # the scale can go into the queries' weights


class _Difference(NamedTuple):
    here: Any
    there: Any
    layer: int


def architecture_for(spec: ModelSpec, context_length: int) -> Architecture:
    _check_kind(spec)
    candidates = [architecture for architecture in ARCHITECTURES if _has_layers_of(architecture, spec)]
    if not candidates:
        layers = [f"`mixer: {kind}`" for kind in sorted(set(spec.layer_kinds))]
        raise Refusal(f"llama.cpp has no architecture with {' and '.join(layers)}.")
    candidates.sort(key=lambda architecture: not (spec.family and architecture.family == spec.family))
    trials = [(candidate, _differences(candidate, spec, context_length)) for candidate in candidates]
    nearest, differences = min(trials, key=lambda trial: len(trial[1]))
    if differences:
        listed = ", ".join(_in_words(key, difference) for key, difference in differences.items())
        raise Refusal(
            f"llama.cpp has no architecture for this model. The nearest, {nearest.name}, has {listed}."
        )
    return nearest


def _check_kind(spec: ModelSpec) -> None:
    if isinstance(spec, ModuleSpec) and is_general(spec):
        model_type = config_of(spec).get("model_type")
        raise Refusal(f"lehr writes GGUF from its own layers, and transformers computes this `{model_type}`.")
    if spec.custom_layers:
        raise Refusal(f"llama.cpp has no architecture with `{spec.custom_layers[0].name}`.")
    if spec.layers > MOST_LAYERS:
        raise Refusal(f"A GGUF export takes at most {MOST_LAYERS} `layers`, not {spec.layers}.")
    for mixture in spec.mixtures.values():
        if mixture.experts > MOST_EXPERTS:
            raise Refusal(f"llama.cpp takes at most {MOST_EXPERTS} `experts`, not {mixture.experts}.")


def _has_layers_of(architecture: Architecture, spec: ModelSpec) -> bool:
    kinds = set(spec.layer_kinds)
    has_mixers = architecture.mixers[0] in kinds and kinds <= set(architecture.mixers)
    return has_mixers and architecture.experts != ("never" if spec.mixtures else "always")


def _differences(architecture: Architecture, spec: ModelSpec, context_length: int) -> dict[str, _Difference]:
    """By key, in the first layer that has one."""
    found: dict[str, _Difference] = {}
    needed = {key: value for key, value in USUAL.items() if key not in architecture.reads}
    needed |= architecture.fixed
    needed |= {"final_norm": needed["norm"], "final_norm_eps": spec.block(0).norm.eps}
    for layer, keys in enumerate(_stated(spec)):
        if not architecture.has_windows and keys.get("window", 0) >= context_length:
            keys["window"] = 0
        needed = keys | needed  # what is free must be the same in all layers
        own = {"mixer": keys["mixer"]}
        for rule in architecture.rules:
            own |= rule(spec, layer)
        if not can_stretch(architecture, keys.get("rope_scaling", RopeScaling())):
            own["rope_scaling"] = RopeScaling()
        for key, value in keys.items():
            there = own.get(key, needed[key])
            if not _is_same(value, there):
                found.setdefault(key, _Difference(value, there, layer))
    return found


def _stated(spec: ModelSpec) -> Iterator[Keys]:
    """For each layer, with the whole model's keys."""
    wide = {key: getattr(spec, key) for key in _MODEL_WIDE}
    wide |= {"final_norm": _as_stored(spec.output_norm.kind), "final_norm_eps": spec.output_norm.eps}
    for block in spec.blocks:
        keys = wide | {"ffn": "none"} | block.stated() | {"norm": _as_stored(block.norm.kind)}
        yield {key: value for key, value in keys.items() if key not in _NEVER_IN_THE_WAY}


def _as_stored(norm: str) -> str:
    """The offset is added to the weights."""
    return norm.removesuffix("_offset")


def _is_same(here: Any, there: Any) -> bool:
    return math.isclose(here, there) if type(here) is type(there) is float else here == there


def _in_words(key: str, difference: _Difference) -> str:
    def spelt(value: Any) -> str:
        return f"{value:g}" if isinstance(value, float) else str(value).lower()

    place = f" in layer {difference.layer}" if difference.layer else ""
    return f"`{key}: {spelt(difference.there)}` (here {spelt(difference.here)}{place})"
