"""OLMo 2: a norm on each layer's output in place of its input, and one across all heads' queries and keys."""

from dataclasses import replace

from lehr.formats.families import llama
from lehr.formats.families.family import ConfigKey, Family

QK_NORM = {"qk_norm": True, "qk_norm_across_heads": True}

FAMILY = Family(
    model_type="olmo2",
    architecture="Olmo2ForCausalLM",
    keys={
        **llama.ROTARY_KEYS,
        "norm_eps": ConfigKey("rms_norm_eps", 1e-5),
        "attention_bias": ConfigKey("attention_bias", False),
    },
    implied=QK_NORM | {"norm_position": "output"},
    naming=replace(
        llama.NAMING,
        renames=(
            (r"\.mixer_out_norm\.", ".post_attention_layernorm."),
            (r"\.ffn_out_norm\.", ".post_feedforward_layernorm."),
            *llama.NAMING.renames,
        ),
        module_order=(*llama.NAMING.module_order, "post_feedforward"),
    ),
)
