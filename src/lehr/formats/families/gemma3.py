"""Gemma 3's text model: a Gemma 2 with norms on queries and keys, and another RoPE within its windows."""

from lehr.config import ModelSpec
from lehr.formats.families import gemma2, layer_ropes, multimodal
from lehr.formats.families.family import Config, Family, Keys
from lehr.formats.families.patterns import SLIDING, period_in, periodic_types


def _read_text_config(config: Config) -> Config | None:
    """In transformers, the multimodal model has a head of its own, which has no cap."""
    inner = multimodal.text_config(config, "gemma3_text", usual_type="gemma3_text")
    return None if inner is None else inner | {"final_logit_softcapping": None}


def _write_layers(spec: ModelSpec, config: Config) -> Config:
    config = layer_ropes.write(spec, gemma2.write_layers(spec, config))
    return config | {"rope_local_base_freq": config["rope_parameters"][SLIDING]["rope_theta"]}


def _read_layers(config: Config, keys: Keys) -> Keys:
    types = periodic_types(config, period_in(config, "sliding_window_pattern"))
    keys = gemma2.read_layers(config, keys, types)
    return layer_ropes.read(config, keys, types, config["rope_local_base_freq"])


FAMILY = Family(
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    multimodal_type="gemma3",
    read_text_config=_read_text_config,
    keys=gemma2.KEYS,
    defaults={
        **gemma2.DEFAULTS,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    implied=gemma2.IMPLIED | {"qk_norm": True},
    fixed={"attn_logit_softcapping": None},  # transformers has the key, and would not apply it
    other_keys=(*gemma2.OTHER_KEYS, "sliding_window_pattern", "rope_local_base_freq"),
    naming=multimodal.with_images(gemma2.NAMING),
    can_describe=gemma2.can_describe,
    write_rest=_write_layers,
    read_rest=_read_layers,
    rope_settings=layer_ropes.full_settings,
)
