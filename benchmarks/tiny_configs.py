"""A tiny model of any causal architecture in transformers, with weights that make a fault show.

A config keeps its class's defaults, apart from sizes. Windows and chunks are shorter than a document, every
kind of layer occurs, and dropout is off, as no two programs draw the same masks.
"""

import dataclasses
import re
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

VOCABULARY = 128
FIRST_WORD = 32  # the ids below are for special tokens
END = 2
WIDTH = 64
LAYERS = 4
HEADS = 4
HEAD = WIDTH // HEADS
CONTEXT = 128

# Each value, with the keys that take it.
_SIZES = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size"),
    (VOCABULARY, "encoder_hash_byte_group_vocab ngram_vocab_size_base pronunciation_vocab_size"),
    (VOCABULARY, "shape_vocab_size codebook_size"),
    (WIDTH, "hidden_size d_model n_embd emb_dim hidden_size_global backbone_hidden_size out_hidden_size"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers"),
    (LAYERS, "encoder_layers num_encoder_layers"),
    (1, "depth num_blocks num_global_layers conf_num_hidden_layers first_k_dense_replace num_dense_layers"),
    (HEADS, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"),
    (HEADS, "encoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads"),
    (HEADS, "swa_num_attention_heads linear_num_heads linear_num_value_heads"),
    # With fewer, an indexer scores many keys exactly zero, and a row's length decides which of them it takes.
    (32, "index_n_heads indexer_n_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads linear_num_key_heads"),
    (HEAD, "head_dim dim_head kv_channels attention_head_size swa_head_dim global_head_dim v_head_dim"),
    (HEAD, "linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim indexer_head_dim"),
    (HEAD, "mamba_head_dim"),
    (HEAD // 2, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    (96, "intermediate_size decoder_ffn_dim encoder_ffn_dim ffn_dim ffn_hidden_size dim_ff dff d_inner"),
    (96, "feed_forward_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size"),
    (96, "mlp_only_intermediate_size mlp_dim"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (32, "shared_experts_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size"),
    (32, "embedding_size input_embedding_size output_embedding_size pronunciation_embed_dim shape_embed_dim"),
    (32, "output_channels nemo_conv_channels ext_pw_out_channel depthwise_separable_out_channel"),
    (32, "downsample_hidden_size"),
    (16, "kv_lora_rank q_lora_rank o_lora_rank hc_lowrank laurel_rank adapter_rank loop_gate_rank"),
    (16, "hidden_size_per_layer_input router_hidden_size prompt_mid_dim block_multiple_of"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk zero_expert_num"),
    (2, "n_group num_expert_group n_groups o_groups"),
    (1, "topk_group"),
    (8, "mamba_n_heads mamba_num_heads mamba_d_state state_size ssm_state_size"),
    (2 * WIDTH, "mamba_d_ssm"),
    (CONTEXT, "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length"),
    (8, "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size"),
    (8, "local_attention chunk_size mamba_chunk_size block_size index_topk indexer_budget"),
    (3.0, "final_logit_softcapping attn_logit_softcapping"),
    (True, "is_decoder causal"),
]
SIZES = {key: value for value, keys in _SIZES for key in keys.split()}
RANDOMNESS = re.compile("dropout|pdrop|layerdrop|jitter|drop_path|aux_loss_coef")
SPECIAL_ID = re.compile("token_(id|index)$")
LAYER_COUNTS = ("num_hidden_layers", "num_layers")

# What the rules above get wrong, by `model_type`.
_LATENT = "num_attention_heads head_dim q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim"
_HYBRID = ["linear_attention", "full_attention"] * 2
_ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
_SECTIONS = _ROPE | {"mrope_section": [3, 3, 2]}
_INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": HEAD, "indexer_budget": 8}
_SHARED_CACHE = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
EXCEPTIONS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1], "mamba_d_head": "auto"},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _SECTIONS}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 10_000.0, "clip_qkv": 3.0},
        "ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 8, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_audio_encoder": {"adapter_input_size": WIDTH, "adapter_out_dim": WIDTH},
    "dots3_note_text": {f"swa_{key}": SIZES[key] for key in _LATENT.split()}
    | {"swa_num_key_value_heads": HEADS},
    "dots3_note_vision_encoder": {"adapter_in_dim": WIDTH, "adapter_out_dim": WIDTH},
    "emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4, "<|visual token 000000|>": 5}},
    "gemma3n_text": _SHARED_CACHE | {"intermediate_size": 96},
    "gemma4_text": _SHARED_CACHE | {"global_head_dim": 2 * HEAD},
    "gemma4_unified_text": {"global_head_dim": 2 * HEAD},
    "gpt_neo": {"attention_types": [[["global", "local"], LAYERS // 2]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hunyuan_v1_dense": {"head_dim": HEAD},
    "hunyuan_v1_moe": {"head_dim": HEAD},
    "inkling2_loop_text": {
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "n_layers_per_attn_res_block": 1,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": HEAD // 2, "qk_head_dim": HEAD, "num_layers": LAYERS // 2},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": HEAD},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 2},
    "reformer": {
        "attn_layers": ["local"] * 2,
        "axial_pos_embds": False,
        "local_attn_chunk_length": CONTEXT,  # in training, a longer row must be a multiple of it
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(name: str) -> PreTrainedConfig:
    usual = CONFIG_MAPPING[name]()
    return type(usual)(**_settings(usual))


def _settings(usual: PreTrainedConfig) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for field in dataclasses.fields(usual):
        key = field.name
        value = usual.__dict__.get(usual.attribute_map.get(key, key))
        if isinstance(value, PreTrainedConfig):
            settings[key] = type(value)(**_settings(value))
        elif RANDOMNESS.search(key) and isinstance(value, float):
            settings[key] = 0.0
        elif key == "eos_token_id":
            settings[key] = END
        elif SPECIAL_ID.search(key) and value is not None:
            settings[key] = {"pad_token_id": 0, "bos_token_id": 1}.get(key, END + 1 + len(settings) % 29)
        elif key in SIZES and (value or value is False):
            settings[key] = SIZES[key]
    if "kv_lora_rank" in settings:  # latent attention has a key for each head
        settings["num_key_value_heads"] = HEADS
    return settings | _layer_lists(usual) | EXCEPTIONS.get(usual.model_type, {})


def _layer_lists(usual: PreTrainedConfig) -> dict[str, list]:
    """The lists with an entry for each layer, cut so that the first layer of each kind stays."""
    count = next((usual.__dict__[key] for key in LAYER_COUNTS if key in usual.__dict__), None)
    lists = {
        field.name: value
        for field in dataclasses.fields(usual)
        if isinstance(value := usual.__dict__.get(field.name), list)
        and len(value) == count
        and not field.name.endswith(("_layers", "_idxs"))
    }
    kinds = list(zip(*lists.values(), strict=True))
    firsts = [layer for layer, kind in enumerate(kinds) if kind not in kinds[:layer]]
    others = [layer for layer in range(len(kinds)) if layer not in firsts]
    kept = sorted((firsts + others)[:LAYERS])
    return {key: [values[layer] for layer in kept] for key, values in lists.items()}


@torch.no_grad()
def tiny_model(name: str) -> PreTrainedModel:
    """At its own initial weights a model hardly attends, and its gains and biases are all alike."""
    torch.manual_seed(0)
    config = tiny_config(name)
    # Such a model is published with its part for images, which a causal class may leave out.
    is_composite = (
        "text_config" in config.sub_configs and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    builder = AutoModelForImageTextToText if is_composite else AutoModelForCausalLM
    model = builder.from_config(config, dtype=torch.float32)
    for weight in model.parameters():
        if not weight.requires_grad:  # like a table of sines, which is not saved
            continue
        if weight.ndim > 1:
            weight.normal_(std=max(weight.shape[-1], 16) ** -0.5)
        else:
            size = torch.where(weight == 0, 1, weight.abs().clamp(max=1))
            weight.add_(size * torch.randn_like(weight), alpha=0.1)
    for key, buffer in model.named_buffers():
        if key.endswith(("correction_bias", "expert_bias")):
            buffer.normal_(std=0.1)
    return model
