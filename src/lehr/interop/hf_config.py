"""A Hugging Face config.json ↔ `ModelSpec`. Plain models are Llamas; those with QK-norm are Qwen3s."""

from pathlib import Path
from typing import Any

from lehr.config import ModelSpec
from lehr.config.document import Document, Origin
from lehr.config.model import Model
from lehr.config.schema import build
from lehr.errors import Refusal
from lehr.files import read_json

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}

_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_size": "intermediate_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "rope_base": "rope_theta",
}
# Settings that lehr's model has in one form only.
_FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "use_sliding_window": False}


def to_config(spec: ModelSpec, context_length: int) -> dict[str, Any]:
    model_type = "qwen3" if spec.qk_norm else "llama"
    return {
        "architectures": [ARCHITECTURES[model_type]],
        "model_type": model_type,
        **{theirs: getattr(spec, ours) for ours, theirs in _KEYS.items()},
        # transformers 4 reads `rope_theta` and `torch_dtype`; version 5 reads these two.
        "rope_parameters": {"rope_type": "default", "rope_theta": spec.rope_base},
        "dtype": "float32",
        "torch_dtype": "float32",
        "hidden_act": "silu",
        "attention_bias": False,
        "max_position_embeddings": context_length,
    }


def read_config(path: Path) -> tuple[ModelSpec, dict[str, Any]]:
    """The spec, and the whole file."""
    config = read_json(path)
    model_type = str(config.get("model_type"))
    if model_type not in ARCHITECTURES:
        raise Refusal(
            f"{path}: lehr has no `{model_type}` architecture. It reads {', '.join(ARCHITECTURES)}."
        )
    rope = {**(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
    unsupported = [f"{key}: {config[key]}" for key, only in _FIXED.items() if config.get(key, only) != only]
    if (scaling := rope.get("rope_type", rope.get("type", "default"))) != "default":
        unsupported.append(f"rope scaling: {scaling}")
    if "quantization_config" in config:
        unsupported.append("quantization_config")
    if unsupported:
        raise Refusal(f"{path}: lehr's model does not have `{unsupported[0]}`. Choose a model without it.")

    qwen = model_type == "qwen3"
    defaults = {"tie_word_embeddings": False, "rms_norm_eps": 1e-6} | ({"head_dim": 128} if qwen else {})
    values = defaults | config | rope
    for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"):
        if values.get(key) is None:
            raise Refusal(f"{path}: `{key}` is missing. Restore the file.")
    given = {ours: values.get(theirs) for ours, theirs in _KEYS.items()} | {"qk_norm": qwen}
    document = Document(origins={(): Origin(str(path), path.parent)})
    return build(Model, given, (), document).spec(), config
