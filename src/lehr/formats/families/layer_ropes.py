"""For the families whose layers with a window have one RoPE, and the others another.

transformers 5 has `rope_parameters` by layer type. In version 4, `rope_theta` and `rope_scaling` are those of
the layers without a window. lehr writes both spellings.
"""

from lehr.config import ModelSpec
from lehr.errors import Refusal
from lehr.formats.families import rope
from lehr.formats.families.family import Config, Keys, lacking
from lehr.formats.families.patterns import FULL, SLIDING, window_types, with_layer_keys


def full_settings(config: Config) -> Config:
    """Of the layers without a window."""
    scaling = config.get("rope_scaling") or {}
    if not isinstance(scaling, dict):
        raise Refusal("`rope_scaling` is not a mapping. Restore the file.")
    stated = _stated(config, FULL) or {"rope_type": "default"}
    return _settings(config, {"rope_theta": config.get("rope_theta")} | stated | scaling)


def read(config: Config, keys: Keys, types: list[str], sliding_base: float) -> Keys:
    """`keys` have a pattern, and the RoPE of the layers without a window. `sliding_base` is a default."""
    settings = _settings(config, {"rope_theta": sliding_base} | _stated(config, SLIDING))
    if rope.kind_of(settings) not in rope.KINDS:
        raise lacking(f"rope scaling: {rope.kind_of(settings)}")
    if unknown := rope.unknown_in(settings, ()):
        raise lacking(f"rope_parameters.{SLIDING}.{unknown[0]}")
    full: Keys = {key: keys[key] for key in ("rope_base", "rope_scaling") if key in keys}
    ropes: dict[str, Keys] = {
        FULL: full,
        SLIDING: {"rope_base": settings["rope_theta"]} | rope.read_scaling(settings),
    }
    return with_layer_keys(keys, [ropes[kind] for kind in types], moved=full)


def write(spec: ModelSpec, config: Config) -> Config:
    """A type that no layer has takes the other's RoPE."""
    layers = dict(zip(window_types(spec), spec.attentions, strict=True))
    written = {}
    for kind in (FULL, SLIDING):
        mixer = layers.get(kind, spec.attentions[0])
        written[kind] = rope.write(mixer.rope_base or spec.rope_base, mixer.rope_scaling)
    by_type = {kind: keys["rope_parameters"] for kind, keys in written.items()}
    return config | {
        "rope_parameters": by_type,
        "rope_theta": by_type[FULL]["rope_theta"],
        "rope_scaling": written[FULL].get("rope_scaling"),
    }


def _stated(config: Config, layer_type: str) -> Config:
    by_type = config.get("rope_parameters") or {}
    is_by_type = isinstance(by_type, dict) and by_type.keys() <= {FULL, SLIDING}
    if not is_by_type or not isinstance(by_type.get(layer_type) or {}, dict):
        raise Refusal(f"`rope_parameters` must have a mapping for each of {FULL} and {SLIDING}. Correct it.")
    return by_type.get(layer_type) or {}


def _settings(config: Config, stated: Config) -> Config:
    """What transformers follows only in some of its versions, or only in other families, is refused."""
    if "type" in stated and stated["type"] != rope.kind_of(stated):
        raise Refusal(f"RoPE's `type: {stated['type']}` has no effect in this family. Name it `rope_type`.")
    for name, only in (("truncate", True), ("partial_rotary_factor", 1)):
        if stated.get(name) not in (None, only):
            raise lacking(f"{name}: {stated[name]}")
    context = config.get("max_position_embeddings")
    return rope.settings_in({"rope_parameters": stated, "max_position_embeddings": context})
