"""Qwen3-MoE: a Qwen3 with mixtures in any of its layers, and no shared expert."""

from dataclasses import replace

from lehr.config import ModelSpec
from lehr.formats.families import llama, mixtral, mixtures, qwen2, qwen2_moe
from lehr.formats.families.family import Config, ConfigKey, Family, Keys

# Qwen3-Coder's config states what the architecture has anyway.
_RESTATED = ("qkv_bias", "use_qk_norm", "shared_expert_intermediate_size")


def _write(spec: ModelSpec, config: Config) -> Config:
    window = spec.attentions[0].window or None
    windows = {"use_sliding_window": bool(window), "sliding_window": window}
    return qwen2_moe.write_layers(spec, config | windows)


def _read(config: Config, keys: Keys) -> Keys:
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    return qwen2_moe.read_layers(config, mixtral.read_window(config, keys, window), usual_experts=128)


FAMILY = Family(
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    keys={
        **llama.ROTARY_KEYS,
        **mixtures.size_keys("num_experts", expert_size=768, active=8, ffn_size=6144),
        "router_norm": ConfigKey("norm_topk_prob", False),
        "kv_heads": ConfigKey("num_key_value_heads", 4),
        "attention_bias": ConfigKey("attention_bias", False),
    },
    implied={"qk_norm": True},
    other_keys=(
        *("num_local_experts", *qwen2_moe.LAYER_KEYS, *mixtures.LOSS_KEYS),
        *(*qwen2.WINDOW_KEYS, *qwen2.IDLE_KEYS, *_RESTATED),
    ),
    naming=replace(mixtures.naming(), module_order=mixtures.module_order(".experts.")),
    can_describe=mixtures.can_describe,
    write_rest=_write,
    read_rest=_read,
)
