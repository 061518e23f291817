"""A Hugging Face config.json ↔ `ModelSpec`.

A model is written as the nearest architecture and read back. If that gives another model, transformers has
none for it, and the folder is one that only lehr loads: `model_type` is "lehr".
"""

from pathlib import Path
from typing import Any

from lehr.config import ModelSpec
from lehr.config.block_keys import keys_of
from lehr.config.document import Document, Origin
from lehr.config.model import DROPOUTS, MAX_LAYERS, Model, differences
from lehr.config.schema import build, to_plain
from lehr.errors import Refusal
from lehr.files import check_format, read_json

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mamba": "MambaForCausalLM",
    "jamba": "JambaForCausalLM",
}
OWN_TYPE, OWN_FORMAT = "lehr", 1

# For each architecture: lehr's key → theirs, and its default. ... marks a key that must be there.
_SIZES = {
    "vocab_size": ("vocab_size", ...),
    "hidden_size": ("hidden_size", ...),
    "layers": ("num_hidden_layers", ...),
}
_DENSE: dict[str, tuple[str, Any]] = _SIZES | {
    "heads": ("num_attention_heads", ...),
    "kv_heads": ("num_key_value_heads", None),
    "ffn_size": ("intermediate_size", ...),
    "activation": ("hidden_act", "silu"),
    "tie_embeddings": ("tie_word_embeddings", False),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "attention_dropout": ("attention_dropout", 0.0),
}
_ROTARY = _DENSE | {"head_dim": ("head_dim", None), "rope_base": ("rope_theta", None)}
_KEYS: dict[str, dict[str, tuple[str, Any]]] = {
    "llama": _ROTARY | {"attention_bias": ("attention_bias", False), "ffn_bias": ("mlp_bias", False)},
    "mistral": _ROTARY | {"window": ("sliding_window", 4096)},
    "qwen3": _ROTARY | {"head_dim": ("head_dim", 128), "attention_bias": ("attention_bias", False)},
    "mamba": _SIZES
    | {
        "tie_embeddings": ("tie_word_embeddings", True),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "state_size": ("state_size", None),
        "conv_size": ("conv_kernel", None),
        "expand": ("expand", None),
        "dt_rank": ("time_step_rank", None),
    },
    "jamba": _DENSE
    | {
        "state_size": ("mamba_d_state", None),
        "conv_size": ("mamba_d_conv", None),
        "expand": ("mamba_expand", None),
        "dt_rank": ("mamba_dt_rank", None),
    },
}
# What an architecture always has, in lehr's keys.
_IMPLIED: dict[str, dict[str, Any]] = {
    "qwen3": {"qk_norm": True},
    "mamba": {"mixer": "mamba", "ffn_size": 0},
    "jamba": {"mamba_norms": True, "positions": "none"},
}
# Their settings that lehr's model has in one form only.
_FIXED: dict[str, dict[str, Any]] = {
    "mamba": {"hidden_act": "silu", "use_bias": False, "use_conv_bias": True},
    "jamba": {"hidden_act": "silu", "num_experts": 1, "mamba_proj_bias": False, "mamba_conv_bias": True},
}
_ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


def nearest_type(spec: ModelSpec) -> str:
    if spec.mambas:
        return "jamba" if spec.attentions else "mamba"
    return "qwen3" if spec.qk_norm else "mistral" if any(a.window for a in spec.attentions) else "llama"


def mismatch(spec: ModelSpec) -> str | None:
    """Why transformers has no architecture for this model, if it has none. Dropout is no reason."""
    theirs = _to_spec(to_config(spec, 1), Path("config.json"))
    found = [(key, *pair) for key, pair in differences(spec, theirs).items() if key not in DROPOUTS]
    if not found:
        return None
    listed = ", ".join(f"`{key}: {other}` (here {value})" for key, value, other in found)
    nearest = ARCHITECTURES[nearest_type(spec)]
    return f"transformers has no architecture for this model. The nearest, {nearest}, has {listed}."


def to_config(spec: ModelSpec, context_length: int) -> dict[str, Any]:
    """Of the nearest architecture."""
    model_type = nearest_type(spec)
    values: dict[str, Any] = {"rope_base": spec.rope_base, "activation": "silu"}
    for block in reversed(spec.cycle):
        values |= {key: value for key, value in keys_of(block).items() if value or key not in values}
    values |= {key: getattr(spec, key) for key in (*_SIZES, "tie_embeddings")}
    values["activation"] = values["activation"].replace("gelu_tanh", "gelu_pytorch_tanh")
    values["ffn_size"] = values["ffn_size"] or 1
    config: dict[str, Any] = {"architectures": [ARCHITECTURES[model_type]], "model_type": model_type}
    config |= {theirs: values[ours] for ours, (theirs, _) in _KEYS[model_type].items() if ours in values}
    config |= _FIXED.get(model_type, {})
    if "rope_base" in _KEYS[model_type]:
        # transformers 4 reads `rope_theta`, `rope_scaling` and `torch_dtype`; version 5 the other two.
        config["rope_parameters"] = rope = {"rope_type": "default", "rope_theta": values["rope_base"]}
        if values.get("rope_scaling", 1) != 1:
            rope |= {"rope_type": "linear", "factor": values["rope_scaling"]}
            config["rope_scaling"] = rope
    if model_type == "qwen3" and values["window"]:
        kinds = ["sliding_attention" if mixer.window else "full_attention" for mixer in spec.attentions]
        config |= {"use_sliding_window": True, "sliding_window": values["window"], "layer_types": kinds}
    if model_type == "jamba":
        places = [n for n, kind in enumerate(spec.layer_kinds) if kind == "attention"] + [spec.layers]
        period = max(places[0] + 1, places[1] - places[0])
        config |= {"attn_layer_offset": places[0], "attn_layer_period": period, "use_mamba_kernels": False}
    return config | {"dtype": "float32", "torch_dtype": "float32", "max_position_embeddings": context_length}


def own_config(spec: ModelSpec, context_length: int) -> dict[str, Any]:
    model = to_plain(Model.of(spec))
    return {
        "model_type": OWN_TYPE,
        "format": OWN_FORMAT,
        "model": model,
        "max_position_embeddings": context_length,
    }


def read_config(path: Path) -> tuple[ModelSpec, dict[str, Any]]:
    """The spec, and the whole file."""
    config = read_json(path)
    return _to_spec(config, path), config


def _to_spec(config: dict[str, Any], path: Path) -> ModelSpec:
    model_type, document = (
        str(config.get("model_type")),
        Document(origins={(): Origin(str(path), path.parent)}),
    )
    if model_type == OWN_TYPE:
        check_format(path, {"format": 0} | config, OWN_FORMAT)
        return build(Model, config.get("model"), (), document).spec()
    if model_type not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise Refusal(f"{path}: lehr has no `{model_type}` architecture. It reads {known}.")
    rope = {**(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
    fixed, scaling = _FIXED.get(model_type, {}), rope.get("rope_type", rope.get("type", "default"))
    unsupported = [f"{key}: {config[key]}" for key, only in fixed.items() if config.get(key, only) != only]
    unsupported += [f"rope scaling: {scaling}"] * (scaling not in ("default", "linear"))
    unsupported += ["quantization_config"] * ("quantization_config" in config)
    if unsupported:
        raise Refusal(f"{path}: lehr's model does not have `{unsupported[0]}`. Choose a model without it.")

    keys = dict(_IMPLIED.get(model_type, {}))
    for ours, (theirs, default) in _KEYS[model_type].items():
        keys[ours] = (config | rope).get(theirs, default)
        if default is ... and keys[ours] in (None, ...):
            raise Refusal(f"{path}: `{theirs}` is missing. Restore the file.")
    if "activation" in keys:
        keys["activation"] = _ACTIVATIONS.get(str(keys["activation"]), keys["activation"])
    if scaling == "linear":
        keys["rope_scaling"] = rope.get("factor")
    return build(Model, _with_pattern(keys, config, path), (), document).spec()


def _with_pattern(keys: dict[str, Any], config: dict[str, Any], path: Path) -> dict[str, Any]:
    def whole(key: str, default: int | None = None) -> int:
        if type(value := config.get(key, default)) is not int or not 0 <= value <= MAX_LAYERS + 1:
            raise Refusal(f"{path}: `{key}` is not a number of layers. Restore the file.")
        return value

    if config["model_type"] == "qwen3" and config.get("use_sliding_window"):
        layers, first = range(whole("num_hidden_layers")), whole("max_window_layers", 28)
        kinds = config.get("layer_types") or ["sliding_attention" if n >= first else "" for n in layers]
        window = config.get("sliding_window", 4096)
        return keys | {
            "pattern": [{"window": window if kind == "sliding_attention" else 0} for kind in kinds]
        }
    if config["model_type"] != "jamba":
        return keys
    period, offset = max(1, whole("attn_layer_period", 8)), whole("attn_layer_offset", 4)
    own = {
        "attention": ("heads", "kv_heads", "attention_dropout", "positions"),
        "mamba": ("state_size", "conv_size", "expand", "dt_rank", "mamba_norms"),
    }
    blocks = {kind: {"mixer": kind} | {key: keys.pop(key) for key in names} for kind, names in own.items()}
    layers = range(whole("num_hidden_layers"))
    return keys | {"pattern": [blocks["attention" if n % period == offset else "mamba"] for n in layers]}
