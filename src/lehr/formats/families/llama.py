"""Llama, whose keys and names most other families start from."""

from lehr.config import ModelSpec
from lehr.errors import Refusal
from lehr.formats.families.family import (
    Config,
    ConfigKey,
    Family,
    FamilyNaming,
    Keys,
    has_only_attention,
    heads_divide_width,
)
from lehr.formats.families.patterns import FULL, layer_count, layer_types_in
from lehr.formats.names import Renames

SIZE_KEYS = {
    "vocab_size": ConfigKey("vocab_size"),
    "hidden_size": ConfigKey("hidden_size"),
    "layers": ConfigKey("num_hidden_layers"),
}
DENSE_KEYS = SIZE_KEYS | {
    "heads": ConfigKey("num_attention_heads"),
    "kv_heads": ConfigKey("num_key_value_heads", None),
    "ffn_size": ConfigKey("intermediate_size"),
    "activation": ConfigKey("hidden_act", "silu"),
    "tie_embeddings": ConfigKey("tie_word_embeddings", False),
    "norm_eps": ConfigKey("rms_norm_eps", 1e-6),
    "attention_dropout": ConfigKey("attention_dropout", 0.0),
}
ROTARY_KEYS = DENSE_KEYS | {
    "head_dim": ConfigKey("head_dim", None),
    "rope_base": ConfigKey("rope_theta", None),
}

BIAS_KEYS = {"attention_bias": ConfigKey("attention_bias", False), "ffn_bias": ConfigKey("mlp_bias", False)}

ATTENTION_RENAMES: Renames = (
    (r"\.mixer\.([qk]_norm)\.", r".self_attn.\1."),
    (r"\.mixer\.([qkvo])(ut)?\.", r".self_attn.\1_proj."),
)
NAMING = FamilyNaming(
    mixer_renames={"attention": ATTENTION_RENAMES},
    renames=(
        (r"^embedding\.", "model.embed_tokens."),
        (r"^norm\.", "model.norm."),
        (r"^head\.", "lm_head."),
        (r"^blocks\.", "model.layers."),
        (r"\.mixer_norm\.", ".input_layernorm."),
        (r"\.ffn_norm\.", ".post_attention_layernorm."),
        (r"\.ffn\.(\w+)\.", r".mlp.\1_proj."),
    ),
    module_order=("self_attn", "mlp", "input_layernorm", "post_attention_layernorm"),
)


def _can_describe(spec: ModelSpec) -> bool:
    return has_only_attention(spec) and heads_divide_width(spec) and spec.family != "mistral"


def may_be_a_variant(spec: ModelSpec) -> bool:
    """For the families that can also be a plain Llama. A model that asks to be one is none of them."""
    return has_only_attention(spec) and spec.family != "llama"


def _check_has_no_window(config: Config, keys: Keys) -> Keys:
    """Converters leave these keys behind. transformers follows them when it generates, and else not."""
    layer_types_in(config, [FULL] * layer_count(config, "num_hidden_layers"), [FULL])
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    context = config.get("max_position_embeddings")
    spans_context = type(window) is type(context) is int and window >= context
    if window is not None and not spans_context:
        raise Refusal(f"a Llama has no `sliding_window: {window}`. Remove it, or set `model_type: mistral`.")
    return keys


FAMILY = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    keys=ROTARY_KEYS | BIAS_KEYS,
    other_keys=("layer_types", "sliding_window", "max_window_layers"),
    naming=NAMING,
    can_describe=_can_describe,
    read_rest=_check_has_no_window,
)
