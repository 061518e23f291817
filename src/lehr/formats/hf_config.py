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
from lehr.formats.hf_families import DELTANET_KEYS, FAMILIES, LAYER_TYPES, QWEN3_5
from lehr.spec.attention import RopeScaling
from lehr.spec.model import MODEL_WIDE

ARCHITECTURES = {model_type: family.architecture for model_type, family in FAMILIES.items()}
OWN_TYPE, OWN_FORMAT = "lehr", 1

_ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_ROPE_KEYS = {
    "kind": "rope_type",
    "factor": "factor",
    "original_context": "original_max_position_embeddings",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
}
_MIXER_KEYS = {
    "attention": (
        *("heads", "kv_heads", "head_dim", "qk_norm", "positions", "rope_base", "rope_scaling", "rope_share"),
        *("attention_bias", "attention_dropout", "attention_gate"),
    ),
    "mamba": ("state_size", "conv_size", "expand", "dt_rank", "mamba_norms"),
    "deltanet": tuple(DELTANET_KEYS),
}


def nearest_type(spec: ModelSpec) -> str:
    if spec.mambas:
        return "jamba" if spec.attentions else "mamba"
    if "deltanet" in spec.layer_kinds or any(mixer.gate for mixer in spec.attentions):
        return QWEN3_5
    if spec.position_table:
        return "gpt2"
    if spec.qk_norm:
        return "qwen3"
    if any(mixer.bias and not mixer.out_bias for mixer in spec.attentions):
        return "qwen2"
    return spec.family or ("mistral" if any(mixer.window for mixer in spec.attentions) else "llama")


def mismatch(spec: ModelSpec) -> str | None:
    """Why transformers has no architecture for this model, if it has none. Dropout is no reason."""
    if spec.mambas and "deltanet" in spec.layer_kinds:
        return "transformers has no architecture with both `mixer: mamba` and `mixer: deltanet`."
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
    family = FAMILIES[model_type]
    values: dict[str, Any] = {"rope_base": spec.rope_base, "activation": "silu"}
    for block in reversed(spec.cycle):
        values |= {key: value for key, value in keys_of(block).items() if value or key not in values}
    values |= {key: getattr(spec, key) for key in ("vocab_size", "hidden_size", "layers", *MODEL_WIDE)}
    if values["activation"] == "gelu_tanh":
        values["activation"] = "gelu_new" if model_type == "gpt2" else "gelu_pytorch_tanh"
    values |= {"ffn_size": values["ffn_size"] or 1, "window": values.get("window") or None}
    config: dict[str, Any] = {"architectures": [family.architecture], "model_type": model_type}
    config |= {theirs: values[ours] for ours, (theirs, _) in family.keys.items() if ours in values}
    config |= family.fixed
    if "rope_base" in family.keys:
        # transformers 4 reads `rope_theta`, `rope_scaling` and `torch_dtype`; version 5 the other two.
        config["rope_parameters"] = rope = {"rope_type": "default", "rope_theta": values["rope_base"]}
        if (scaling := values.get("rope_scaling", RopeScaling())) != RopeScaling():
            rope |= {_ROPE_KEYS[key]: value for key, value in to_plain(scaling).items()}
            config["rope_scaling"] = rope
    if model_type == QWEN3_5:
        config = _as_qwen3_5(config, spec)
    elif model_type.startswith("qwen") and values["window"]:
        kinds = ["sliding_attention" if mixer.window else "full_attention" for mixer in spec.attentions]
        config |= {"use_sliding_window": True, "sliding_window": values["window"], "layer_types": kinds}
    if model_type == "jamba":
        places = [n for n, kind in enumerate(spec.layer_kinds) if kind == "attention"] + [spec.layers]
        period = max(places[0] + 1, places[1] - places[0])
        config |= {"attn_layer_offset": places[0], "attn_layer_period": period, "use_mamba_kernels": False}
    config |= {} if spec.position_table else {"max_position_embeddings": context_length}
    return config | {"dtype": "float32", "torch_dtype": "float32"}


def _as_qwen3_5(config: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """RoPE's sections are for images, and change nothing for text."""
    pairs = spec.attentions[0].rope_dim // 2 if spec.attentions else 32
    rope = {"mrope_section": [(pairs + 2 - n) // 3 for n in range(3)], "mrope_interleaved": True}
    rope |= config["rope_parameters"] | {"partial_rotary_factor": config.get("partial_rotary_factor", 0.25)}
    layer_types = [LAYER_TYPES[kind] for kind in spec.layer_kinds]
    config = {"num_attention_heads": 1, "num_key_value_heads": 1} | config
    config.pop("rope_scaling", None)  # no version of transformers 4 has this model
    return config | {"rope_parameters": rope, "layer_types": layer_types}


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
    config = text_config(read_json(path))
    return _to_spec(config, path), config


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """A published Qwen3.5 has its language model's keys beside those of a part that reads images."""
    if config.get("model_type") != "qwen3_5":
        return config
    inner = config.get("text_config")
    return config | (inner if isinstance(inner, dict) else {}) | {"model_type": QWEN3_5}


def _to_spec(config: dict[str, Any], path: Path) -> ModelSpec:
    model_type = str(config.get("model_type"))
    document = Document(origins={(): Origin(str(path), path.parent)})
    if model_type == OWN_TYPE:
        check_format(path, {"format": 0} | config, OWN_FORMAT)
        return build(Model, config.get("model"), (), document).spec()
    if model_type not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        experts = ", and no mixture of experts at all" * ("moe" in model_type or model_type == "mixtral")
        raise Refusal(f"{path}: lehr has no `{model_type}` architecture{experts}. It reads {known}.")
    family = FAMILIES[model_type]
    for key in (
        key for key in ("rope_parameters", "rope_scaling") if not isinstance(config.get(key) or {}, dict)
    ):
        raise Refusal(f"{path}: `{key}` is not a mapping. Restore the file.")
    rope = {**(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
    fixed, scaling = family.fixed, rope.get("rope_type", rope.get("type", "default"))
    unsupported = [f"{key}: {config[key]}" for key, only in fixed.items() if config.get(key, only) != only]
    unsupported += [f"rope scaling: {scaling}"] * (scaling not in ("default", "linear", "llama3"))
    unsupported += ["quantization_config"] * ("quantization_config" in config)
    if unsupported:
        raise Refusal(f"{path}: lehr's model does not have `{unsupported[0]}`. Choose a model without it.")

    keys = dict(family.implied)
    for ours, (theirs, default) in family.keys.items():
        keys[ours] = (config | rope).get(theirs, default)
        if default is ... and keys[ours] in (None, ...):
            raise Refusal(f"{path}: `{theirs}` is missing. Restore the file.")
    if "activation" in keys:
        keys["activation"] = _ACTIVATIONS.get(str(keys["activation"]), keys["activation"])
    if scaling != "default":
        names = _ROPE_KEYS.items() if scaling == "llama3" else [("factor", "factor")]
        keys["rope_scaling"] = {ours: rope.get(theirs) for ours, theirs in names} | {"kind": scaling}
    if model_type == "mistral" and not keys["window"]:
        keys["family"] = "mistral"
    if model_type == "gpt2" and type(keys["hidden_size"]) is int:
        keys["ffn_size"] = keys["ffn_size"] or 4 * keys["hidden_size"]
    return build(Model, _with_pattern(keys, config, path), (), document).spec()


def _with_pattern(keys: dict[str, Any], config: dict[str, Any], path: Path) -> dict[str, Any]:
    def whole(key: str, default: int | None = None) -> int:
        if type(value := config.get(key, default)) is not int or not 0 <= value <= MAX_LAYERS + 1:
            raise Refusal(f"{path}: `{key}` is not a number of layers. Restore the file.")
        return value

    if config["model_type"] == QWEN3_5:
        interval, layers = max(1, whole("full_attention_interval", 4)), range(whole("num_hidden_layers"))
        types = config.get("layer_types") or layer_types(interval, len(layers))
        if not isinstance(types, list) or [kind in LAYER_TYPES.values() for kind in types] != [True] * len(
            layers
        ):
            raise Refusal(
                f"{path}: `layer_types` must have {' or '.join(LAYER_TYPES.values())} for each layer."
            )
        mixers = ["attention" if kind == LAYER_TYPES["attention"] else "deltanet" for kind in types]
        return _by_mixer(keys, mixers)
    if config["model_type"].startswith("qwen") and config.get("use_sliding_window"):
        layers, first = range(whole("num_hidden_layers")), whole("max_window_layers", 28)
        kinds = config.get("layer_types") or ["sliding_attention" if n >= first else "" for n in layers]
        window = config.get("sliding_window", 4096) or 0
        return keys | {
            "pattern": [{"window": window if kind == "sliding_attention" else 0} for kind in kinds]
        }
    if config["model_type"] != "jamba":
        return keys
    period, offset = max(1, whole("attn_layer_period", 8)), whole("attn_layer_offset", 4)
    layers = range(whole("num_hidden_layers"))
    return _by_mixer(keys, ["attention" if n % period == offset else "mamba" for n in layers])


def layer_types(interval: int, layers: int) -> list[str]:
    """Qwen3.5's, where every `interval`-th layer has attention."""
    return [LAYER_TYPES["deltanet" if (n + 1) % interval else "attention"] for n in range(layers)]


def _by_mixer(keys: dict[str, Any], mixers: list[str]) -> dict[str, Any]:
    """Each mixer's keys go to its layers, as there may be none to read them."""
    shared = {
        key: value for key, value in keys.items() if not any(key in own for own in _MIXER_KEYS.values())
    }
    own = {kind: {key: keys[key] for key in names if key in keys} for kind, names in _MIXER_KEYS.items()}
    return shared | {"pattern": [{"mixer": kind} | own[kind] for kind in mixers]}
