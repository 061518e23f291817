"""The config.json of published mixtures of experts, with every key that they have, at a tiny size."""

import json
from pathlib import Path

import torch
import transformers

from tests.support.inputs import BYTES

_USUAL = {
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 256,
    "attention_dropout": 0.0,
    "hidden_act": "silu",
    "initializer_range": 0.02,
    "tie_word_embeddings": False,
    "use_cache": True,
    "bos_token_id": 256,
    "eos_token_id": 256,
}
_LOSS = {"output_router_logits": False, "router_aux_loss_coef": 0.001}
_QWEN = _LOSS | {"num_experts": 6, "moe_intermediate_size": 16, "rms_norm_eps": 1e-6}
_QWEN2 = _QWEN | {"decoder_sparse_step": 1, "rope_theta": 1e6, "use_sliding_window": False}
_QWEN3 = _QWEN2 | {
    "model_type": "qwen3_moe",
    "attention_bias": False,
    "head_dim": 16,
    "max_window_layers": 2,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
    "rope_scaling": None,
    "sliding_window": None,
}
_GLM = {
    "model_type": "glm4_moe",
    "attention_bias": True,
    "head_dim": 16,
    "partial_rotary_factor": 0.5,
    "moe_intermediate_size": 16,
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
    "n_routed_experts": 6,
    "n_shared_experts": 1,
    "routed_scaling_factor": 1.0,
    "first_k_dense_replace": 1,
    "rms_norm_eps": 1e-5,
    "rope_scaling": None,
    "rope_theta": 1_000_000,
    "num_nextn_predict_layers": 1,
    "use_qk_norm": False,
}
QWEN3_5 = _QWEN | {
    "model_type": "qwen3_5_moe_text",
    "intermediate_size": None,
    "attention_bias": False,
    "attn_output_gate": True,
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 24,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 5,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "mamba_ssm_dtype": "float32",
    "shared_expert_intermediate_size": 24,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [1, 1, 1],
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
    },
}
MIXTURES = {
    "Mixtral": _LOSS
    | {"model_type": "mixtral", "num_local_experts": 6, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    | {"router_aux_loss_coef": 0.02, "router_jitter_noise": 0.0, "sliding_window": None},
    "OLMoE": _LOSS
    | {"model_type": "olmoe", "num_experts": 6, "num_key_value_heads": 4, "rms_norm_eps": 1e-5}
    | {"attention_bias": False, "clip_qkv": None, "norm_topk_prob": False, "pad_token_id": 1}
    | {"rope_scaling": None, "rope_theta": 10_000.0, "router_aux_loss_coef": 0.01},
    "Qwen1.5-MoE": _QWEN2
    | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 40, "norm_topk_prob": False}
    | {"sliding_window": 256, "max_window_layers": 1},
    "Qwen3-MoE": _QWEN3,
    "Qwen3-Coder": _QWEN3 | {"qkv_bias": False, "shared_expert_intermediate_size": 0, "use_qk_norm": True},
    "Qwen3.5-MoE": QWEN3_5,
    "GLM-4.5-Air": _GLM,
    "GLM-4.5": _GLM | {"routed_scaling_factor": 2.5, "use_qk_norm": True},
    "Hy3": {"model_type": "hy_v3", "head_dim": 16, "rms_norm_eps": 1e-5, "first_k_dense_replace": 1}
    | {"num_experts": 6, "num_shared_experts": 1, "moe_intermediate_size": 16, "expert_hidden_dim": 16}
    | {"qk_norm": True, "route_norm": True, "router_scaling_factor": 2.826, "use_grouped_mm": False}
    | {"moe_router_enable_expert_bias": True, "moe_router_use_sigmoid": True, "num_nextn_predict_layers": 1}
    | {"enable_attention_fp32_softmax": False, "enable_lm_head_fp32": True, "enable_moe_fp32_combine": False}
    | {"rope_parameters": {"rope_theta": 11_158_840.0, "rope_type": "default"}},
    "Jamba": _LOSS
    | {"model_type": "jamba", "num_experts": 6, "expert_layer_period": 2, "expert_layer_offset": 1}
    | {"attn_layer_period": 2, "attn_layer_offset": 0, "sliding_window": None, "num_logits_to_keep": 1}
    | {"mamba_conv_bias": True, "mamba_proj_bias": False, "mamba_d_conv": 4, "mamba_d_state": 4}
    | {"mamba_dt_rank": 2, "mamba_expand": 2, "use_mamba_kernels": False, "rms_norm_eps": 1e-6},
}


def config_of(name, **changes):
    return _USUAL | MIXTURES[name] | changes


def randomised(model):
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.15 * torch.randn_like(tensor)
    return model.eval()


def save_mixture(name, changes=None, **saving):
    """In the folder `hf`, under a config.json with just the published keys."""
    text = json.dumps(config_of(name, **changes or {}))
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**json.loads(text))
    )
    randomised(model).save_pretrained("hf", max_shard_size="30KB", **saving)
    Path("hf/config.json").write_text(text)
    BYTES.save(Path("hf"))
    return model
