"""Qwen3.5-MoE's text model: Qwen3.5's mixers, and Qwen2-MoE's mixture in every layer."""

from dataclasses import replace

from lehr.config import ModelSpec
from lehr.formats.families import mixtures, qwen2_moe, qwen3_5
from lehr.formats.families.family import Config, ConfigKey, Keys

_DENSE = qwen3_5.FAMILY
_KEYS = {
    **_DENSE.keys,
    **mixtures.size_keys("num_experts", expert_size=512, active=8, ffn_size=0),
    "experts": ConfigKey("num_experts", 256),
    "shared_expert_size": ConfigKey("shared_expert_intermediate_size", 512),
    "kv_heads": ConfigKey("num_key_value_heads", 2),
}


def _can_describe(spec: ModelSpec) -> bool:
    return bool(spec.mixtures) and _DENSE.can_describe(spec)


def _write(spec: ModelSpec, config: Config) -> Config:
    return mixtures.write_loss(spec, _DENSE.write_rest(spec, config))


def _read(config: Config, keys: Keys) -> Keys:
    return mixtures.with_loss(config, _DENSE.read_rest(config, keys), mixtures.all_sparse(config))


FAMILY = replace(
    _DENSE,
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    multimodal_type="qwen3_5_moe",
    keys={key: value for key, value in _KEYS.items() if key != "ffn_size"},
    implied=_DENSE.implied | {"shared_expert_gate": True},
    fixed=_DENSE.fixed | {"norm_topk_prob": True},
    other_keys=(*_DENSE.other_keys, *mixtures.LOSS_KEYS, "intermediate_size", "decoder_sparse_step"),
    naming=qwen2_moe.naming(_DENSE.naming),
    can_describe=_can_describe,
    write_rest=_write,
    read_rest=_read,
)
