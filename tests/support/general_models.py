"""Tiny models of transformers for which lehr has no family."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.inputs import BYTES

SIZES = {"vocab_size": 257, "hidden_size": 16, "num_hidden_layers": 2}
DENSE = SIZES | {"intermediate_size": 24, "num_attention_heads": 2, "max_position_embeddings": 64}
GROUPED = DENSE | {"num_key_value_heads": 1, "head_dim": 8}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
EXPERTS = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 8, "moe_layer_start_index": 0}
SETTINGS = {
    "gpt_neox": DENSE,
    "opt": DENSE | {"ffn_dim": 24, "word_embed_proj_dim": 16, "dropout": 0.0},  # a table of positions
    "cohere": GROUPED | {"logit_scale": 0.25},
    "vaultgemma": GROUPED
    | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 2.0, "sliding_window": 6},
    "mamba2": SIZES | {"num_heads": 4, "head_dim": 8, "state_size": 4, "n_groups": 1, "chunk_size": 8},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    "bloom": SIZES | {"n_head": 2},  # takes no positions
    "roberta": DENSE | {"is_decoder": True, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "ernie4_5_moe": GROUPED | EXPERTS,
    "llama4_text": GROUPED
    | {"attention_chunk_size": 20, "intermediate_size_mlp": 24, "num_local_experts": 2},
    "openai-gpt": DENSE | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},  # Conv1D, and no cache
    "rwkv": SIZES | {"attention_hidden_size": 16, "intermediate_size": 24, "rescale_every": 1},
    "git": DENSE | {"vision_config": VISION | {"image_size": 8, "patch_size": 4}},
}


def save_general(model_type, folder="hf", dtype=torch.float32, **changes):
    tokens = {"bos_token_id": 256, "eos_token_id": 256}
    config = AutoConfig.for_model(model_type, **tokens | SETTINGS[model_type] | changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for weight in model.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder)
    BYTES.save(Path(folder))
    return model
