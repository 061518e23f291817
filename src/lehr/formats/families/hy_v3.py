"""Hy3: GLM-4.5's mixture in any of the layers, with norms on queries and keys."""

from dataclasses import replace

from lehr.config import ModelSpec
from lehr.errors import Refusal
from lehr.formats.families import glm4_moe, llama, mixtures
from lehr.formats.families.family import Config, ConfigKey, Family, Keys
from lehr.spec.experts import ExpertsSpec

_RESTATED = ("qk_norm", "route_norm", "moe_router_use_sigmoid", "moe_router_enable_expert_bias")
_OF_KERNELS = (
    *("enable_attention_fp32_softmax", "enable_lm_head_fp32", "enable_moe_fp32_combine"),
    *("use_grouped_mm", "attn_impl"),
)


def _stored_shared_size(mixture: ExpertsSpec) -> int:
    """transformers takes a size of 0 for the dense layer's."""
    return glm4_moe.whole_experts(mixture) or mixture.size


_NAMING = replace(
    mixtures.naming(router="router.gate", shared="shared_mlp", bias="expert_bias"),
    variants=(
        mixtures.STACKED,
        (
            (r"\.router\.gate\.", ".gate."),
            (r"\.shared_mlp\.", ".shared_experts."),
            (r"\.expert_bias", ".e_score_correction_bias"),
        ),
    ),
    padded=lambda spec: mixtures.padded_shared(spec, _stored_shared_size) | glm4_moe.padded_bias(spec),
    module_order=mixtures.module_order("mlp.gate.", ".experts."),
)


def _write(spec: ModelSpec, config: Config) -> Config:
    config = mixtures.write_ffn_size(spec, config)
    config |= glm4_moe.write_shared(spec, "num_shared_experts", _stored_shared_size)
    config |= {"expert_hidden_dim": config["moe_intermediate_size"], "num_nextn_predict_layers": 0}
    return config | mixtures.write_layer_types(spec) | {"first_k_dense_replace": min(spec.mixtures)}


def _read(config: Config, keys: Keys) -> Keys:
    if not config.get("mlp_layer_types") and config.get("first_k_dense_replace", 1) != 1:
        raise Refusal("transformers does not read `first_k_dense_replace` here. Add `mlp_layer_types`.")
    keys = glm4_moe.read_shared(config, keys, "num_shared_experts")
    keys["experts"] = mixtures.expert_count(config, "num_experts", 192)
    return mixtures.with_mixtures(keys, mixtures.read_layer_types(config))


FAMILY = Family(
    model_type="hy_v3",
    architecture="HYV3ForCausalLM",
    keys={
        **llama.ROTARY_KEYS,
        **mixtures.size_keys("num_experts", expert_size=1536, active=8, ffn_size=13_312),
        "router_scale": ConfigKey("router_scaling_factor", 2.826),
        "kv_heads": ConfigKey("num_key_value_heads", 8),
        "head_dim": ConfigKey("head_dim", 128),
        "norm_eps": ConfigKey("rms_norm_eps", 1e-5),
        "rope_base": ConfigKey("rope_theta", 11_158_840.0),
        "attention_bias": ConfigKey("attention_bias", False),
    },
    implied={"qk_norm": True, "family": "hy_v3"},
    fixed=dict.fromkeys(_RESTATED, True),
    other_keys=(
        *("num_local_experts", "num_shared_experts", "expert_hidden_dim", mixtures.OWN_KEYS),
        *("mlp_layer_types", "first_k_dense_replace", "output_router_logits"),
        *(*glm4_moe.DRAFT_KEYS, *_OF_KERNELS),
    ),
    naming=_NAMING,
    can_describe=mixtures.can_describe,
    write_rest=_write,
    read_rest=_read,
)
