"""The config.json of published models, with all their keys in their own spelling, at a tiny size.

Windows and original contexts are shorter than a test's rows, and caps low enough to matter.
"""

import json
from pathlib import Path

import torch
import transformers

from tests.support.inputs import BYTES

SIZES = {"vocab_size": 272, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
USUAL = SIZES | {"attention_bias": False, "attention_dropout": 0.0, "initializer_range": 0.02}
USUAL |= {"max_position_embeddings": 256, "torch_dtype": "float32", "use_cache": True}
USUAL |= {"bos_token_id": 2, "eos_token_id": 256, "pad_token_id": 0}
FULL = "full_attention"
SLIDING = "sliding_attention"

GEMMA = USUAL | {"head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 9, "rms_norm_eps": 1e-6}
GEMMA |= {"hidden_activation": "gelu_pytorch_tanh", "cache_implementation": "hybrid"}
PHI = USUAL | {"model_type": "phi3", "hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 10000.0}
PHI |= {"embd_pdrop": 0.0, "resid_pdrop": 0.0, "original_max_position_embeddings": 32}
PHI |= {"tie_word_embeddings": False, "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}}
OLMO = USUAL | {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 500000,
    "tie_word_embeddings": False,
}
MISTRAL = SIZES | {"head_dim": 16, "hidden_act": "silu", "rms_norm_eps": 1e-5, "max_position_embeddings": 256}
MINISTRAL3 = MISTRAL | {
    "model_type": "ministral3",
    "sliding_window": None,
    "rope_parameters": {
        **{"rope_type": "yarn", "type": "yarn", "rope_theta": 1e6, "factor": 16.0, "beta_fast": 32.0},
        **{"beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
        "original_max_position_embeddings": 16,
    },
}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
TOWER |= {"image_size": 28, "patch_size": 14}
MISTRAL3 = {
    **{"model_type": "mistral3", "image_token_index": 300, "multimodal_projector_bias": False},
    **{"projector_hidden_act": "gelu", "spatial_merge_size": 2, "vision_feature_layer": -1},
    "vision_config": TOWER | {"model_type": "pixtral", "head_dim": 8},
}


def _longrope(pairs, name="longrope"):
    short = [1 + pair / 8 for pair in range(pairs)]
    return {"type": name, "short_factor": short, "long_factor": [1.5 + 2 * pair for pair in range(pairs)]}


PUBLISHED = {
    "gemma-2": {
        **GEMMA,
        **{"model_type": "gemma2", "hidden_act": "gelu_pytorch_tanh", "rope_theta": 10000.0},
        **{"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0, "sliding_window_size": 9},
    },
    "gemma-3-1b": {
        **GEMMA,
        **{"model_type": "gemma3_text", "num_hidden_layers": 4, "sliding_window_pattern": 3},
        **{"attn_logit_softcapping": None, "final_logit_softcapping": None, "num_key_value_heads": 1},
        **{"rope_theta": 1000000, "rope_local_base_freq": 10000, "rope_scaling": None},
    },
    "phi-3-mini-4k": PHI | {"sliding_window": 9, "rope_scaling": None, "num_key_value_heads": 4},
    "phi-3-mini-128k": PHI | {"sliding_window": 512, "rope_scaling": _longrope(4, "su")},
    "phi-3.5-mini": PHI | {"sliding_window": 512, "rope_scaling": _longrope(4)},
    "phi-4": PHI | {"sliding_window": None, "rope_scaling": None, "rope_theta": 250000},
    "phi-4-mini": {
        **PHI,
        **{"sliding_window": 512, "partial_rotary_factor": 0.75, "rope_scaling": _longrope(3)},
        **{"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "mlp_bias": False},
        "tie_word_embeddings": True,
    },
    "olmo-2": OLMO | {"model_type": "olmo2", "rope_scaling": None},
    "olmo-3": {
        **OLMO,
        **{"model_type": "olmo3", "sliding_window": 9, "num_hidden_layers": 4},
        "layer_types": [SLIDING, SLIDING, SLIDING, FULL],
        "rope_scaling": {
            **{"rope_type": "yarn", "factor": 8.0, "attention_factor": 1.2079441541679836},
            **{"beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 32},
        },
    },
    "granite-3": {
        **USUAL,
        **{"model_type": "granite", "hidden_act": "silu", "mlp_bias": False, "tie_word_embeddings": True},
        **{"attention_multiplier": 0.125, "embedding_multiplier": 12.0, "residual_multiplier": 0.22},
        **{"logits_scaling": 6.0, "rms_norm_eps": 1e-5, "rope_theta": 1e7, "rope_scaling": None},
    },
    "smollm3": {
        **USUAL,
        **{"model_type": "smollm3", "hidden_act": "silu", "mlp_bias": False, "num_hidden_layers": 4},
        **{"no_rope_layer_interval": 4, "no_rope_layers": [1, 1, 1, 0], "layer_types": [FULL] * 4},
        **{"max_window_layers": 28, "sliding_window": None, "use_sliding_window": False, "pretraining_tp": 2},
        **{"rms_norm_eps": 1e-6, "rope_theta": 5e6, "rope_scaling": None},
    },
    "ministral-8b": {
        **MISTRAL,
        **{"model_type": "ministral", "sliding_window": 9, "layer_types": [FULL, SLIDING], "rope_theta": 1e8},
    },
    "devstral-2": MINISTRAL3,
}
MULTIMODAL = {
    "gemma-3-4b": {
        **{"model_type": "gemma3", "boi_token_index": 298, "eoi_token_index": 299, "image_token_index": 300},
        **{"eos_token_id": [256, 106], "initializer_range": 0.02, "mm_tokens_per_image": 4},
        "vision_config": TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False},
        "text_config": {  # which leaves the heads, the pattern and both of RoPE's bases to the defaults
            **{"model_type": "gemma3_text", "vocab_size": 272, "hidden_size": 16, "intermediate_size": 48},
            **{"num_hidden_layers": 7, "sliding_window": 9},
            "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        },
    },
    "ministral-3-3b": MISTRAL3 | {"text_config": MINISTRAL3 | {"tie_word_embeddings": True}},
    "ministral-3-8b": MISTRAL3 | {"text_config": MINISTRAL3, "tie_word_embeddings": False},
    "mistral-small-3.1": MISTRAL3
    | {"text_config": MISTRAL | {"model_type": "mistral", "sliding_window": None, "rope_theta": 1e9}},
}


def save_published(name, *, as_published=True, **changes):
    """In `hf`, with random weights. Its config is as published, or as transformers writes it now."""
    published = json.dumps((PUBLISHED | MULTIMODAL)[name] | changes)
    file = Path("hf/config.json")
    file.parent.mkdir(exist_ok=True)
    file.write_text(published)
    config = transformers.AutoConfig.from_pretrained("hf")
    auto = (
        transformers.AutoModelForImageTextToText if name in MULTIMODAL else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(config, attn_implementation="eager").eval()  # sdpa has no cap on the scores
    for weight in model.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    model.save_pretrained("hf")
    BYTES.save(Path("hf"))
    if as_published:
        file.write_text(published)
    return model
