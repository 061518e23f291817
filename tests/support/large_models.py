"""Folders that have only the config.json of a published model, at its full size."""

import json
from pathlib import Path

_USUAL = {"hidden_act": "silu", "torch_dtype": "bfloat16", "tie_word_embeddings": False}
_8B = _USUAL | {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
CONFIGS = {
    "llama-8b": _8B
    | {"model_type": "llama", "vocab_size": 128_256, "num_hidden_layers": 32, "intermediate_size": 14_336}
    | {"max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 500_000.0},
    "qwen3-8b": _8B
    | {"model_type": "qwen3", "vocab_size": 151_936, "num_hidden_layers": 36, "intermediate_size": 12_288}
    | {"max_position_embeddings": 40_960, "rms_norm_eps": 1e-6, "rope_theta": 1_000_000.0},
    "olmoe-7b": _USUAL
    | {"model_type": "olmoe", "vocab_size": 50_304, "num_hidden_layers": 16, "intermediate_size": 1024}
    | {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 16}
    | {"num_experts": 64, "num_experts_per_tok": 8, "max_position_embeddings": 4096},
    "pythia-7b": {"model_type": "gpt_neox", "vocab_size": 50_432, "num_hidden_layers": 32}
    | {"hidden_size": 4096, "intermediate_size": 16_384, "num_attention_heads": 32}
    | {"max_position_embeddings": 2048, "torch_dtype": "float16"},
}


def write_config(name, **changes):
    """In a folder of that name, which it returns."""
    Path(name).mkdir(exist_ok=True)
    Path(name, "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    return name
