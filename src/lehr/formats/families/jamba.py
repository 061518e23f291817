"""Jamba: Mamba layers, with attention without positions at a fixed period, and experts at another."""

from collections.abc import Sequence
from dataclasses import replace

from lehr.config import ModelSpec
from lehr.formats.families import llama, mamba, mixtures
from lehr.formats.families.family import Config, ConfigKey, Family, FamilyNaming, Keys
from lehr.formats.families.patterns import ATTENTION_KEYS, layer_count, with_mixers

_MAMBA_KEYS = {
    "state_size": ConfigKey("mamba_d_state", None),
    "conv_size": ConfigKey("mamba_d_conv", None),
    "expand": ConfigKey("mamba_expand", None),
    "dt_rank": ConfigKey("mamba_dt_rank", None),
}

_DENSE_NAMING = FamilyNaming(
    mixer_renames={
        "attention": llama.ATTENTION_RENAMES,
        "mamba": (
            *mamba.MIXER_RENAMES,
            (r"\.mixer\.(dt|b|c)(_in)?_norm", r".mixer.\1_layernorm"),
            (r"\.mixer\.", ".mamba."),
        ),
    },
    renames=(
        *llama.NAMING.renames,
        (r"^model\.norm\.", "model.final_layernorm."),
        ("post_attention_", "pre_ff_"),
        (r"\.mlp\.", ".feed_forward."),
    ),
)
_NAMING = replace(
    mixtures.naming(_DENSE_NAMING, router="router"),
    module_order=("self_attn", *mamba.MIXER_ORDER, "mamba.", "feed_forward", "input_layernorm", "pre_ff"),
)


def _can_describe(spec: ModelSpec) -> bool:
    return set(spec.layer_kinds) == {"attention", "mamba"}


def _period_of(layers: Sequence[int], spec: ModelSpec, kind: str) -> Config:
    first = layers[0]
    second = layers[1] if len(layers) > 1 else spec.layers
    return {f"{kind}_layer_offset": first, f"{kind}_layer_period": max(first + 1, second - first)}


def _layers_with(config: Config, kind: str, usual_period: int, usual_offset: int) -> list[bool]:
    period = max(1, layer_count(config, f"{kind}_layer_period", usual_period))
    offset = layer_count(config, f"{kind}_layer_offset", usual_offset)
    return [layer % period == offset for layer in mixtures.every_layer(config)]


def _write(spec: ModelSpec, config: Config) -> Config:
    with_attention = [layer for layer, kind in enumerate(spec.layer_kinds) if kind == "attention"]
    config |= _period_of(with_attention, spec, "attn") | {"use_mamba_kernels": False, "num_experts": 1}
    if not spec.mixtures:
        return config
    mixture = mixtures.first_mixture(spec)
    sizes = {
        "num_experts": mixture.experts,
        "num_experts_per_tok": mixture.active,
        "intermediate_size": mixture.size,
    }
    return mixtures.write_loss(spec, config | sizes | _period_of(list(spec.mixtures), spec, "expert"))


def _read(config: Config, keys: Keys) -> Keys:
    mixers = ["attention" if has else "mamba" for has in _layers_with(config, "attn", 8, 4)]
    keys = with_mixers(keys, mixers, {"attention": ATTENTION_KEYS, "mamba": (*_MAMBA_KEYS, "mamba_norms")})
    mixture = {
        "experts": mixtures.expert_count(config, "num_experts", 16),
        "active_experts": config.get("num_experts_per_tok", 2),
        "expert_size": keys["ffn_size"],
        "router_norm": False,
    }
    if mixture["experts"] == 1:
        return keys
    return mixtures.with_loss(config, keys | mixture, _layers_with(config, "expert", 2, 1))


FAMILY = Family(
    model_type="jamba",
    architecture="JambaForCausalLM",
    keys=llama.DENSE_KEYS | _MAMBA_KEYS,
    implied={"mamba_norms": True, "positions": "none"},
    fixed={"hidden_act": "silu", "mamba_proj_bias": False, "mamba_conv_bias": True},
    other_keys=(
        *("attn_layer_period", "attn_layer_offset", "head_dim", *mamba.KERNEL_KEYS),
        *("expert_layer_period", "expert_layer_offset", "num_experts_per_tok"),
        *("num_experts", "num_local_experts", *mixtures.LOSS_KEYS),
    ),
    naming=_NAMING,
    can_describe=_can_describe,
    write_rest=_write,
    read_rest=_read,
)
