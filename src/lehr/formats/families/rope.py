"""RoPE in a config.json, which all families spell alike.

transformers 4 reads `rope_theta` and `rope_scaling`, and version 5 `rope_parameters`. lehr writes all three.
"""

from collections.abc import Collection
from dataclasses import fields
from typing import Any

from lehr.config.schema import to_plain
from lehr.errors import Refusal
from lehr.spec.rope import NEEDED_KEYS, OPTIONAL_KEYS, RopeScaling

KINDS = ("default", *NEEDED_KEYS)
ORIGINAL_CONTEXT = "original_max_position_embeddings"
KEYS = ("rope_parameters", "rope_scaling", ORIGINAL_CONTEXT)
# transformers' name for each key of `rope_scaling`. It has `query_growth` only in the family that uses it.
_SCALING_KEYS = {field.name: field.name for field in fields(RopeScaling) if field.name != "query_growth"}
_SCALING_KEYS |= {"kind": "rope_type", "original_context": ORIGINAL_CONTEXT}


def write(base: float, scaling: RopeScaling | None) -> dict[str, Any]:
    settings = {"rope_type": "default", "rope_theta": base}
    if scaling in (None, RopeScaling()):
        return {"rope_parameters": settings}
    settings |= {
        _SCALING_KEYS[key]: value for key, value in to_plain(scaling).items() if key in _SCALING_KEYS
    }
    return {"rope_parameters": settings, "rope_scaling": settings}


def settings_in(config: dict[str, Any]) -> dict[str, Any]:
    """Where there are both, transformers reads only `rope_scaling`."""
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    settings = config.get(name) or {}
    if not isinstance(settings, dict):
        raise Refusal(f"`{name}` is not a mapping. Restore the file.")
    original: Any = config.get(ORIGINAL_CONTEXT) or settings.get(ORIGINAL_CONTEXT)  # in transformers' order
    context: Any = config.get("max_position_embeddings")
    original = original or context
    settings = settings | {ORIGINAL_CONTEXT: original}
    lacks_factor = kind_of(settings) in ("yarn", "longrope") and settings.get("factor") is None
    if lacks_factor and isinstance(context, int) and isinstance(original, int) and original > 0:
        settings["factor"] = context / original
    return settings


def unknown_in(settings: dict[str, Any], of_family: Collection[str]) -> list[str]:
    """With those of `yarn` and `longrope` under another kind."""
    kind = str(kind_of(settings))
    ours = (
        "kind",
        "factor",
        *NEEDED_KEYS["llama3"],
        *NEEDED_KEYS.get(kind, ()),
        *OPTIONAL_KEYS.get(kind, ()),
    )
    theirs = (name for key, name in _SCALING_KEYS.items() if key in ours)
    known = {"type", "rope_theta", "partial_rotary_factor", *theirs, *of_family}
    return [key for key, value in settings.items() if value is not None and key not in known]


def kind_of(settings: dict[str, Any]) -> Any:
    return settings.get("rope_type", settings.get("type", "default"))


def read_scaling(settings: dict[str, Any]) -> dict[str, Any]:
    """The run file's `rope_scaling`, if there is any."""
    kind = kind_of(settings)
    if kind == "default":
        return {}
    scaling = {key: settings.get(_SCALING_KEYS[key]) for key in ("factor", *NEEDED_KEYS[kind])}
    scaling |= {key: settings.get(_SCALING_KEYS[key]) for key in OPTIONAL_KEYS[kind] if key in _SCALING_KEYS}
    return {"rope_scaling": scaling | {"kind": kind}}
