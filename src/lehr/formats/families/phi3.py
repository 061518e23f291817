"""Phi-3 and Phi-4: a Mistral with fused matrices, whose RoPE may turn a part of each head and be LongRoPE."""

from dataclasses import replace

from lehr.config import ModelSpec
from lehr.errors import Refusal
from lehr.formats.families import llama, rope
from lehr.formats.families.family import Config, ConfigKey, Family
from lehr.formats.families.rope import ORIGINAL_CONTEXT

_OLD_NAMES_OF_LONGROPE = ("su", "yarn")

_NAMING = replace(
    llama.NAMING,
    renames=(
        *llama.NAMING.renames,
        (r"\.[qkv]_proj\.", ".qkv_proj."),
        (r"\.(gate|up)_proj\.", ".gate_up_proj."),
    ),
    module_order=("o_proj", *llama.NAMING.module_order),
)


def _can_describe(spec: ModelSpec) -> bool:
    """transformers counts LongRoPE's factors as if the heads filled the width."""
    stretched = (mixer for mixer in spec.attentions if mixer.rope_scaling.kind == "longrope")
    heads_fill_width = all(mixer.head_dim == spec.hidden_size // mixer.heads for mixer in stretched)
    return llama.may_be_a_variant(spec) and heads_fill_width


def _rope_settings(config: Config) -> Config:
    for name in ("rope_scaling", "rope_parameters"):
        stated = config.get(name)
        if isinstance(stated, dict) and rope.kind_of(stated) in _OLD_NAMES_OF_LONGROPE:
            config = config | {name: stated | {"rope_type": "longrope"}}
    settings = rope.settings_in(config)
    if rope.kind_of(settings) not in ("default", "longrope"):
        raise Refusal(f"a Phi has no `rope scaling: {rope.kind_of(settings)}`. Restore the file.")
    return settings


def _write_rope(spec: ModelSpec, config: Config) -> Config:
    """transformers 4 takes only the published spelling, in which the lengths give the factor."""
    settings = config["rope_parameters"]
    context = spec.position_table or config["max_position_embeddings"]
    if settings["rope_type"] != "longrope":
        return config | {ORIGINAL_CONTEXT: context}  # past that, transformers drops its cache once
    original = settings[ORIGINAL_CONTEXT]
    config = config | {ORIGINAL_CONTEXT: original}
    if settings["factor"] != context / original or "attention_factor" in settings:
        return config
    factors = {key: settings[key] for key in ("short_factor", "long_factor")}
    return config | {"rope_scaling": {"type": "longrope"} | factors}


FAMILY = Family(
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    keys={
        **llama.ROTARY_KEYS,
        "norm_eps": ConfigKey("rms_norm_eps", 1e-5),
        "window": ConfigKey("sliding_window", None),
        "rope_share": ConfigKey("partial_rotary_factor", 1.0),
        "dropout": ConfigKey("resid_pdrop", 0.0),
    },
    defaults={"max_position_embeddings": 4096, ORIGINAL_CONTEXT: 4096},
    implied={"family": "phi3"},  # Phi-4 computes what a Llama does, and Phi-3-mini what a Mistral does
    other_keys=("embd_pdrop", "full_attn_mod", "interpolate_factor"),  # transformers reads none of them
    naming=_NAMING,
    can_describe=_can_describe,
    write_rest=_write_rope,
    rope_settings=_rope_settings,
)
