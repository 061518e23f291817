"""Granite with a mixture in every layer, and perhaps a shared expert of any size, without a gate."""

from dataclasses import replace

from lehr.config import ModelSpec
from lehr.formats.families import granite, llama, mixtures
from lehr.formats.families.family import Config, ConfigKey, Keys, heads_divide_width

_DENSE = granite.FAMILY
_NAMING = replace(
    llama.NAMING,
    renames=(
        (r"\.ffn\.router\.", ".block_sparse_moe.router.layer."),
        (r"\.ffn\.experts\.(gate|up)\.", ".block_sparse_moe.input_linear."),
        (r"\.ffn\.experts\.down\.", ".block_sparse_moe.output_linear."),
        (r"\.ffn\.shared\.(gate|up)\.", ".shared_mlp.input_linear."),
        (r"\.ffn\.shared\.down\.", ".shared_mlp.output_linear."),
        *llama.NAMING.renames,
    ),
    variants=(
        (
            (r"\.router\.layer\.", ".router."),
            (r"_moe\.input_linear\.weight", "_moe.experts.gate_up_proj"),
            (r"_moe\.output_linear\.weight", "_moe.experts.down_proj"),
        ),
    ),
    module_order=("self_attn", "input_layernorm", "post_attention_layernorm", "_moe.", "shared_mlp"),
)


def _write(spec: ModelSpec, config: Config) -> Config:
    return mixtures.write_loss(spec, _DENSE.write_rest(spec, config))


def _read(config: Config, keys: Keys) -> Keys:
    keys = _DENSE.read_rest(config, keys) | {"family": "granitemoeshared"}
    return mixtures.with_loss(config, keys, mixtures.all_sparse(config))


FAMILY = replace(
    _DENSE,
    model_type="granitemoeshared",
    architecture="GraniteMoeSharedForCausalLM",
    keys={
        **{key: value for key, value in _DENSE.keys.items() if key not in ("ffn_size", "ffn_bias")},
        "experts": ConfigKey("num_local_experts", 8),
        "active_experts": ConfigKey("num_experts_per_tok", 2),
        "expert_size": ConfigKey("intermediate_size"),
        "shared_expert_size": ConfigKey("shared_intermediate_size", 0),
    },
    other_keys=(*_DENSE.other_keys, *mixtures.LOSS_KEYS),
    naming=_NAMING,
    can_describe=lambda spec: mixtures.can_describe(spec) and heads_divide_width(spec),
    write_rest=_write,
    read_rest=_read,
)
