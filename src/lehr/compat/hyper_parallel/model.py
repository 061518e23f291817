"""A hyper_parallel config's `model`: a Qwen3.5, or a dense GLM-5, which is a Llama."""

from collections.abc import Callable
from typing import Any

from lehr.compat.translation import Section, choice, count, flag, natural, positive, share, text
from lehr.config.model import MAX_LAYERS
from lehr.formats.families.qwen3_5 import DELTANET_KEYS, MIXERS, layer_types
from lehr.values import whole_number

MODEL_NAMES = ("qwen3_5", "glm5")
NO_EXPERTS = "lehr has no mixtures of experts (MoE). Train a dense model."
INITIAL_STD = 0.02

# lehr's key → theirs, and how it is read. Those of `_SIZES` may also stand in `model` itself.
_Keys = dict[str, tuple[str, Callable[[str], Any]]]
_SIZES: _Keys = {
    "vocab_size": ("vocab_size", count),
    "hidden_size": ("hidden_size", count),
    "layers": ("num_hidden_layers", whole_number(1, MAX_LAYERS)),
    "heads": ("num_attention_heads", count),
    "kv_heads": ("num_key_value_heads", count),
    "ffn_size": ("intermediate_size", count),
}
_SHARED: _Keys = _SIZES | {
    "head_dim": ("head_dim", count),
    "rope_base": ("rope_theta", positive),
    "attention_bias": ("attention_bias", flag),
    "norm_eps": ("rms_norm_eps", positive),
    "tie_embeddings": ("tie_word_embeddings", flag),
}
_QWEN3_5: _Keys = _SHARED | {
    "attention_gate": ("attn_output_gate", flag),
    "rope_share": ("partial_rotary_factor", share),
}
_QWEN3_5 |= {ours: (theirs.name, count) for ours, theirs in DELTANET_KEYS.items()}

_USUAL: dict[str, Any] = {"hidden_size": 1024, "layers": 24, "norm_eps": 1e-6, "tie_embeddings": True}
_GLM5 = _USUAL | {
    "vocab_size": 154_856,
    "ffn_size": 3072,
    "heads": 16,
    "kv_heads": 4,
    "head_dim": 64,
    "rope_base": 5e5,
}
_STACK = _USUAL | {"vocab_size": 248_320, "ffn_size": 3584, "norm": "rms_offset"}
_MIXER_DEFAULTS: dict[str, dict[str, Any]] = {
    "attention": {
        "heads": 8,
        "kv_heads": 2,
        "head_dim": 256,
        "qk_norm": True,
        "attention_bias": False,
        "attention_gate": True,
        "rope_base": 1e7,
        "rope_share": 0.25,
    },
    "deltanet": {"key_heads": 16, "value_heads": 16, "key_dim": 128, "value_dim": 128, "conv_size": 4},
}
_OF_EXPERTS = ("num_experts*", "moe_*", "n_shared_experts", "routed_scaling_factor", "n_group", "*topk*")
_OF_OTHER_ATTENTION = ("*_lora_rank", "qk_*_head_dim", "v_head_dim", "index_*", "dsa_*")


def read_model(model: Section) -> None:
    family = model.get("name", text, "qwen3_5")
    overrides = model.section("config_overrides")
    if family not in MODEL_NAMES:
        reason = NO_EXPERTS if "moe" in family else "lehr reads `qwen3_5` and `glm5`."
        raise model.refusal("name", f"lehr does not have `{family:.80}`: {reason}")
    base = model.get("weights_path", text)
    given = {}
    places = {}  # the section and name under which each was given
    override_keys = _QWEN3_5 if family == "qwen3_5" else _SHARED
    for section, keys in ((model, _SIZES), (overrides, override_keys)):
        for ours, (theirs, parse) in keys.items():
            value = section.get(theirs, parse)
            if value is not None:
                given[ours] = value
                places[ours] = (section, theirs)
    settings = _glm5(overrides, given) if family == "glm5" else _qwen3_5(overrides, given, bool(base))
    if base:
        model.gives("model.base", "weights_path", model.translation.reference(base))
    for key, value in settings.items():
        section, name = places.get(key, (model, ""))
        section.gives(f"model.{key}", name, value)
    if base:
        model.gives("init.surplus_layers", "weights_path", "drop")
    else:
        model.gives("init.std", "", INITIAL_STD)
        model.translation.departs(
            f"Matrices start normal with a deviation of {INITIAL_STD}, and norms as the identity."
        )
    model.gives("freeze_hf", "freeze_modules", model.each("freeze_modules", text) or None)
    model.ignore("max_position_embeddings", "tp_plan", "cp_modules", "ep_modules")
    overrides.ignore("max_position_embeddings")


def _glm5(overrides: Section, given: dict[str, Any]) -> dict[str, Any]:
    keys = _GLM5 | given
    dense_layers = overrides.get("num_dense_layers", natural, 3)
    kinds = overrides.each("layer_types", choice("dense", "moe"))
    if "moe" in kinds or (not kinds and dense_layers < keys["layers"]):
        problem = f"not all {keys['layers']} layers are dense, and {NO_EXPERTS}"
        raise overrides.refusal("layer_types" if kinds else "num_dense_layers", problem)
    kind = overrides.get("attention_type", text, "gqa")
    if kind != "gqa":
        raise overrides.refusal(
            "attention_type", f"lehr does not have `{kind:.80}` or any other MLA. Use gqa."
        )
    if overrides.get("use_dsa", flag):
        raise overrides.refusal("use_dsa", "lehr does not have sparse attention (DSA). Turn it off.")
    if keys["head_dim"] * keys["heads"] != keys["hidden_size"]:
        raise overrides.refusal(
            "head_dim", f"is {keys['head_dim']}, and must be hidden_size / num_attention_heads."
        )
    overrides.ignore(*_OF_EXPERTS, *_OF_OTHER_ATTENTION)
    return keys


def _qwen3_5(overrides: Section, given: dict[str, Any], has_weights: bool) -> dict[str, Any]:
    """Weights bring their own config, over which only the given keys hold."""
    overrides.refuse(NO_EXPERTS, *_OF_EXPERTS)
    overrides.ignore("mrope_section", "image_token_id", "video_token_id", "vision_*_token_id")
    pattern = _qwen3_5_pattern(overrides, given.get("layers"), has_weights)
    if has_weights:
        return given | {"pattern": pattern or None}
    keys: dict[str, Any] = dict(_STACK)
    for block in pattern:
        keys |= _MIXER_DEFAULTS[block["mixer"]]
    keys |= {key: value for key, value in given.items() if key in keys}
    if "key_heads" in keys or keys["attention_gate"] or keys["rope_share"] < 1:
        return keys | {"pattern": pattern}
    # Gains that start at 1 and never decay train alike in both forms, and in this one it is a Qwen3.
    return keys | dict.fromkeys(("norm", "attention_gate", "rope_share"))


def _qwen3_5_pattern(overrides: Section, layers: int | None, has_weights: bool) -> list[dict[str, str]]:
    """It is empty where the file leaves it to the weights."""
    interval = overrides.get("full_attention_interval", whole_number(1, MAX_LAYERS + 1))
    if not has_weights:
        layers = layers or _USUAL["layers"]
        interval = interval or 4
    types = overrides.each("layer_types", choice(*MIXERS))
    if types and layers and len(types) != layers:
        raise overrides.refusal(
            "layer_types", f"has {len(types)} entries for {layers} layers. Give each one."
        )
    if not types and interval:
        types = layer_types(interval, min(interval, layers or interval))
    return [{"mixer": MIXERS[layer_type]} for layer_type in types]
