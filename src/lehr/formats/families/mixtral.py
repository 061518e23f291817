"""Mixtral: a Mistral with a mixture of experts in every layer."""

from dataclasses import replace

from lehr.formats.families import llama, mixtures
from lehr.formats.families.family import Config, ConfigKey, Family, Keys
from lehr.formats.families.patterns import FULL, SLIDING, layer_types_in

# For the families without dense layers, whose `intermediate_size` is an expert's.
KEYS = {key: value for key, value in llama.ROTARY_KEYS.items() if key != "ffn_size"} | {
    "expert_size": ConfigKey("intermediate_size")
}

_USUAL = mixtures.naming()
_NAMING = replace(
    _USUAL,
    renames=(
        *_USUAL.renames,
        (r"\.mlp\.", ".block_sparse_moe."),
        (r"\.gate_proj\.", ".w1."),
        (r"\.down_proj\.", ".w2."),
        (r"\.up_proj\.", ".w3."),
    ),
    variants=(
        ((r"\.block_sparse_moe\.", ".mlp."),),
        ((r"\.\*\.w[13]\.weight", ".gate_up_proj"), (r"\.\*\.w2\.weight", ".down_proj")),
    ),
    module_order=mixtures.module_order("mlp.gate."),
)


def read_window(config: Config, keys: Keys, window: int | None) -> Keys:
    """One for all layers, whatever `layer_types` says."""
    kind = SLIDING if window else FULL
    layer_types_in(config, [kind for _ in mixtures.every_layer(config)], [kind])
    return keys | {"window": window}


def _read(config: Config, keys: Keys) -> Keys:
    keys = read_window(config, keys, keys["window"])
    keys["experts"] = mixtures.expert_count(config, "num_experts", 8)
    return mixtures.with_loss(config, keys, mixtures.all_sparse(config))


FAMILY = Family(
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    keys={
        **KEYS,
        "experts": ConfigKey("num_local_experts", None),
        "active_experts": ConfigKey("num_experts_per_tok", 2),
        "kv_heads": ConfigKey("num_key_value_heads", 8),
        "norm_eps": ConfigKey("rms_norm_eps", 1e-5),
        "rope_base": ConfigKey("rope_theta", 1e6),
        "window": ConfigKey("sliding_window", None),
    },
    fixed={"router_jitter_noise": 0.0},
    other_keys=("num_experts", "layer_types", *mixtures.LOSS_KEYS),
    naming=_NAMING,
    can_describe=mixtures.can_describe,
    write_rest=mixtures.write_loss,
    read_rest=_read,
)
