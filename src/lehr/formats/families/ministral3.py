"""Ministral 3 and Devstral 2: a Mistral with YaRN, whose queries grow with each original context passed."""

from lehr.config import ModelSpec
from lehr.formats.families import llama, mistral, multimodal, rope
from lehr.formats.families.family import Config, ConfigKey, Family, Keys, lacking

_GROWTH = "llama_4_scaling_beta"
_USUAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    rope.ORIGINAL_CONTEXT: 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _GROWTH: 0.1,
}


def _read_text_config(config: Config) -> Config | None:
    return multimodal.text_config(config, "ministral3", usual_type="mistral")


def _rope_settings(config: Config) -> Config:
    is_stated = config.get("rope_parameters") is not None
    return rope.settings_in(config if is_stated else config | {"rope_parameters": _USUAL_ROPE})


def _write_growth(spec: ModelSpec, config: Config) -> Config:
    """transformers needs both keys, whatever the kind of RoPE."""
    growth = {_GROWTH: spec.attentions[0].rope_scaling.query_growth or 0.0}
    original = {rope.ORIGINAL_CONTEXT: spec.position_table or config["max_position_embeddings"]}
    config.pop("rope_scaling", None)  # no version of transformers 4 has this model
    return config | {"rope_parameters": original | config["rope_parameters"] | growth}


def _read_growth(config: Config, keys: Keys) -> Keys:
    settings = _rope_settings(config)
    keys = keys | {"family": "ministral3"}
    if not settings.get(_GROWTH):
        return keys
    if rope.kind_of(settings) != "yarn":
        raise lacking(f"{_GROWTH}` without `rope_type: yarn")
    return keys | {"rope_scaling": keys["rope_scaling"] | {"query_growth": settings[_GROWTH]}}


FAMILY = Family(
    model_type="ministral3",
    architecture="Ministral3ForCausalLM",
    multimodal_type="mistral3",
    read_text_config=_read_text_config,
    keys={
        **llama.ROTARY_KEYS,
        "kv_heads": ConfigKey("num_key_value_heads", 8),
        "head_dim": ConfigKey("head_dim", 128),
        "norm_eps": ConfigKey("rms_norm_eps", 1e-5),
        "window": ConfigKey("sliding_window", None),
    },
    defaults={"max_position_embeddings": 262_144},
    other_keys=(_GROWTH, "max_position_embeddings"),  # both among RoPE's settings
    naming=mistral.FAMILY.naming,
    can_describe=llama.may_be_a_variant,
    write_rest=_write_growth,
    read_rest=_read_growth,
    rope_settings=_rope_settings,
)
