"""Gemma 2: a norm before and after each layer, capped scores and logits, and a window in every other layer.

Of transformers' implementations of attention, `sdpa` lacks the cap on the scores. lehr always has it.
"""

from dataclasses import replace

from lehr.config import ModelSpec
from lehr.formats.families import llama
from lehr.formats.families.family import (
    Config,
    ConfigKey,
    Family,
    Keys,
    has_only_attention,
    heads_divide_width,
    positive_number,
)
from lehr.formats.families.patterns import periodic_types, with_windows, write_window_types

_LEAST_SCALE = 1e-9  # whose inverse square is still a number

KEYS = llama.ROTARY_KEYS | {
    "activation": ConfigKey("hidden_activation", "gelu_pytorch_tanh"),
    "tie_embeddings": ConfigKey("tie_word_embeddings", True),
    "attention_bias": ConfigKey("attention_bias", False),
    "logit_cap": ConfigKey("final_logit_softcapping", None),
}
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
IMPLIED = {"norm": "rms_offset", "norm_position": "sandwich"}
# The published files have the last two, which transformers does not read.
OTHER_KEYS = ("query_pre_attn_scalar", "sliding_window", "layer_types", "hidden_act", "sliding_window_size")
NAMING = replace(
    llama.NAMING,
    renames=(
        (r"\.mixer_out_norm\.", ".post_attention_layernorm."),
        (r"\.ffn_norm\.", ".pre_feedforward_layernorm."),
        (r"\.ffn_out_norm\.", ".post_feedforward_layernorm."),
        *llama.NAMING.renames,
    ),
    module_order=(*llama.NAMING.module_order, "pre_feedforward", "post_feedforward"),
)


def can_describe(spec: ModelSpec) -> bool:
    return has_only_attention(spec) and heads_divide_width(spec)


def write_layers(spec: ModelSpec, config: Config) -> Config:
    """transformers takes only a whole number for the scores' scale."""
    scalar = round(max(spec.attentions[0].score_scale, _LEAST_SCALE) ** -2)
    return write_window_types(spec, config) | {"query_pre_attn_scalar": scalar}


def read_layers(config: Config, keys: Keys, types: list[str]) -> Keys:
    scales = {
        "embedding_scale": positive_number(config, "hidden_size") ** 0.5,
        "attention_scale": positive_number(config, "query_pre_attn_scalar") ** -0.5,
    }
    return with_windows(keys | scales, types, config["sliding_window"])


FAMILY = Family(
    model_type="gemma2",
    architecture="Gemma2ForCausalLM",
    keys=KEYS | {"attention_cap": ConfigKey("attn_logit_softcapping", None)},
    defaults={
        **DEFAULTS,
        "vocab_size": 256_000,
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    implied=IMPLIED,
    other_keys=OTHER_KEYS,
    naming=NAMING,
    can_describe=can_describe,
    write_rest=write_layers,
    read_rest=lambda config, keys: read_layers(config, keys, periodic_types(config, 2)),
)
