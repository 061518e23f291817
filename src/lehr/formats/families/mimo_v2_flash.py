"""MiMo-V2-Flash without its sliding layers: a Llama with GLM-4.5's routed experts in any of its layers.

It is for exports. The published model has attention sinks, which lehr's own layers lack.
"""

from dataclasses import replace

from lehr.config import ModelSpec
from lehr.formats.families import glm4_moe, llama, mixtures, rope
from lehr.formats.families.family import Config, ConfigKey, Family, Keys, lacking
from lehr.formats.families.patterns import FULL, layer_types_in


def _rope_settings(config: Config) -> Config:
    by_type = config["rope_parameters"]
    settings = by_type.get(FULL) if isinstance(by_type, dict) else None
    return rope.settings_in(config | {"rope_parameters": settings, "rope_scaling": None})


def _write(spec: ModelSpec, config: Config) -> Config:
    config = mixtures.write_ffn_size(spec, config) | glm4_moe.write_own_keys(mixtures.first_mixture(spec), 0)
    config.pop("rope_scaling", None)
    settings = config["rope_parameters"] | {"partial_rotary_factor": config.pop("partial_rotary_factor")}
    attention = {
        "layer_types": [FULL] * spec.layers,
        "rope_parameters": {FULL: settings},
        "v_head_dim": config["head_dim"],
    }
    return config | attention | mixtures.write_layer_types(spec) | glm4_moe.NO_GROUPS


def _read(config: Config, keys: Keys) -> Keys:
    glm4_moe.check_has_no_groups(config)
    if not config.get("layer_types"):
        raise lacking("layer_types: sliding_attention")
    layer_types_in(config, [FULL for _ in mixtures.every_layer(config)], [FULL])
    if config["v_head_dim"] != keys["head_dim"]:
        raise lacking(f"v_head_dim: {config['v_head_dim']}")
    keys |= mixtures.own_keys_in(config, ("balance",))
    keys["experts"] = mixtures.expert_count(config, "n_routed_experts", 256)
    return mixtures.with_mixtures(keys, mixtures.read_layer_types(config))


def _can_describe(spec: ModelSpec) -> bool:
    return glm4_moe.can_describe(spec) and not mixtures.first_mixture(spec).shared_size


FAMILY = Family(
    model_type="mimo_v2_flash",
    architecture="MiMoV2FlashForCausalLM",
    keys={
        **llama.ROTARY_KEYS,
        **mixtures.size_keys("n_routed_experts", expert_size=2048, active=8, ffn_size=16_384),
        **glm4_moe.ROUTER_KEYS,
        "kv_heads": ConfigKey("num_key_value_heads", 4),
        "head_dim": ConfigKey("head_dim", 192),
        "norm_eps": ConfigKey("rms_norm_eps", 1e-5),
        "rope_share": ConfigKey("partial_rotary_factor", 0.334),
        "attention_bias": ConfigKey("attention_bias", False),
    },
    defaults={
        "attention_value_scale": 0.707,
        "v_head_dim": 128,
        "rope_parameters": {FULL: {"rope_theta": 5e6}},
    },
    implied={"attention_out_bias": False, "family": "mimo_v2_flash"},
    fixed={"attention_value_scale": 1.0},
    other_keys=(
        *("num_local_experts", "mlp_layer_types", "output_router_logits", mixtures.OWN_KEYS),
        *("layer_types", "sliding_window", "v_head_dim", *glm4_moe.NO_GROUPS),
    ),
    naming=replace(
        mixtures.naming(), padded=glm4_moe.padded_bias, module_order=mixtures.module_order(".experts.")
    ),
    can_describe=_can_describe,
    write_rest=_write,
    read_rest=_read,
    rope_settings=_rope_settings,
)
