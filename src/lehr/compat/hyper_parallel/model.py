"""A hyper_parallel config's `model`: a Qwen3.5, or a GLM-5 with plain attention. Either may have experts."""

from collections.abc import Callable
from typing import Any

from lehr.compat.hyper_parallel import experts
from lehr.compat.translation import Section, choice, count, flag, positive, share, text
from lehr.config.model import MAX_LAYERS
from lehr.formats.families.qwen3_5 import DELTANET_KEYS, MIXERS, layer_types
from lehr.values import whole_number

MODEL_NAMES = ("qwen3_5", "qwen3_5_moe", "glm5")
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
_QWEN3_5_MOE: _Keys = _QWEN3_5 | {ours: (theirs, count) for ours, theirs in experts.SIZE_KEYS.items()}
_QWEN3_5_MOE["shared_expert_size"] = ("shared_expert_intermediate_size", count)
_OVERRIDES = {"qwen3_5": _QWEN3_5, "qwen3_5_moe": _QWEN3_5_MOE, "glm5": _SHARED}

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
# Where the defaults of `qwen3_5_moe` are others.
_MOE_STACK = {
    "hidden_size": 2048,
    "layers": 40,
    "tie_embeddings": False,
    "experts": 256,
    "active_experts": 8,
    "expert_size": 512,
    "shared_expert_size": 512,
    "shared_expert_gate": True,
}
_MOE_MIXERS = {"heads": 16, "value_heads": 32}
_OF_OTHER_ATTENTION = ("*_lora_rank", "qk_*_head_dim", "v_head_dim", "index_*", "dsa_*")


def read_model(model: Section) -> bool:
    """Returns whether it has experts."""
    family = model.get("name", text, "qwen3_5")
    overrides = model.section("config_overrides")
    if family not in MODEL_NAMES:
        raise model.refusal("name", f"lehr does not have `{family:.80}`: it reads {', '.join(MODEL_NAMES)}.")
    base = model.get("weights_path", text)
    given = {}
    places = {}  # the section and name under which each was given
    for section, keys in ((model, _SIZES), (overrides, _OVERRIDES[family])):
        for ours, (theirs, parse) in keys.items():
            value = section.get(theirs, parse)
            if value is not None:
                given[ours] = value
                places[ours] = (section, theirs)
    if family == "glm5":
        settings = _glm5(overrides, given)
    elif family == "qwen3_5_moe":
        settings = _qwen3_5(overrides, given, bool(base), _STACK | _MOE_STACK, _MOE_MIXERS) | experts.SOFTMAX
    else:
        overrides.refuse("`qwen3_5` has no experts. Set `model.name` to qwen3_5_moe.", *experts.KEYS)
        settings = _qwen3_5(overrides, given, bool(base), _STACK, {})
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
    balance = next((key for key in ("balance_weight", "balance_rate") if key in settings), None)
    if balance:
        model.translation.note(
            f"As in hyper_parallel, nothing balances the experts. `model.{balance}` would."
        )
    return balance is not None


def _glm5(overrides: Section, given: dict[str, Any]) -> dict[str, Any]:
    keys: dict[str, Any] = _GLM5 | given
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
    keys |= experts.glm5_experts(overrides, keys["layers"])
    overrides.ignore(*_OF_OTHER_ATTENTION)
    return keys


def _qwen3_5(
    overrides: Section,
    given: dict[str, Any],
    has_weights: bool,
    stack: dict[str, Any],
    mixers: dict[str, Any],
) -> dict[str, Any]:
    """`stack` and `mixers` have the family's defaults. Weights bring their own, in their config."""
    overrides.ignore("mrope_section", "image_token_id", "video_token_id", "vision_*_token_id")
    layers = given.get("layers", None if has_weights else stack["layers"])
    pattern = _qwen3_5_pattern(overrides, layers, has_weights)
    if has_weights:
        return given | {"pattern": pattern or None}
    keys = dict(stack)
    for block in pattern:
        keys |= _MIXER_DEFAULTS[block["mixer"]]
    keys |= {key: value for key, value in (mixers | given).items() if key in keys}
    if "key_heads" in keys or keys["attention_gate"] or keys["rope_share"] < 1:
        return keys | {"pattern": pattern}
    # Gains that start at 1 and never decay train alike in both forms, and in this one it is a Qwen3.
    return keys | dict.fromkeys(("norm", "attention_gate", "rope_share"))


def _qwen3_5_pattern(overrides: Section, layers: int | None, has_weights: bool) -> list[dict[str, str]]:
    """It is empty where the file leaves it to the weights."""
    interval = overrides.get("full_attention_interval", whole_number(1, MAX_LAYERS + 1))
    if not has_weights:
        interval = interval or 4
    types = overrides.each("layer_types", choice(*MIXERS))
    if types and layers and len(types) != layers:
        raise overrides.refusal(
            "layer_types", f"has {len(types)} entries for {layers} layers. Give each one."
        )
    if not types and interval:
        types = layer_types(interval, min(interval, layers or interval))
    return [{"mixer": MIXERS[layer_type]} for layer_type in types]
