"""SmolLM3: a Llama without positions in some layers, usually every fourth, and perhaps with windows."""

from lehr.config import ModelSpec
from lehr.errors import Refusal
from lehr.formats.families import llama, qwen2
from lehr.formats.families.family import Config, ConfigKey, Family, Keys
from lehr.formats.families.patterns import (
    FULL,
    SLIDING,
    layer_count,
    layer_types_in,
    period_in,
    with_layer_keys,
    with_windows,
)


def _can_describe(spec: ModelSpec) -> bool:
    """transformers wants heads that suit RoPE, even if no layer has it."""
    return llama.may_be_a_variant(spec) and not any(mixer.head_dim % 2 for mixer in spec.attentions)


def _write_layers(spec: ModelSpec, config: Config) -> Config:
    has_rope = [int(mixer.rope_base is not None) for mixer in spec.attentions]
    return qwen2.write_windows(spec, config) | {"no_rope_layers": has_rope}


def _layers_with_rope(config: Config) -> list[bool]:
    """Despite its name, `no_rope_layers` has a 1 for a layer with RoPE. It may be longer than the model."""
    layers = layer_count(config, "num_hidden_layers")
    flags = config.get("no_rope_layers")
    if flags is None:
        period = period_in(config, "no_rope_layer_interval")
        return [number % period > 0 for number in range(1, layers + 1)]
    if not isinstance(flags, list) or len(flags) < layers or any(flag not in (0, 1) for flag in flags):
        raise Refusal("`no_rope_layers` must have 0 or 1 for each layer.")
    return [bool(flag) for flag in flags[:layers]]


def _read_layers(config: Config, keys: Keys) -> Keys:
    with_rope = _layers_with_rope(config)
    window = config.get("sliding_window") if config.get("use_sliding_window") else None
    usual_types = [SLIDING if window and not has_rope else FULL for has_rope in with_rope]
    types = layer_types_in(config, usual_types, (FULL, SLIDING) if window else (FULL,))
    rope: Keys = {key: keys[key] for key in ("rope_base", "rope_scaling") if key in keys}
    layers = [rope if has_rope else {"positions": "none"} for has_rope in with_rope]
    return with_layer_keys(with_windows(keys, types, window), layers, moved=rope) | {"family": "smollm3"}


FAMILY = Family(
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    keys={
        **llama.ROTARY_KEYS,
        **llama.BIAS_KEYS,
        "kv_heads": ConfigKey("num_key_value_heads", 4),
        "tie_embeddings": ConfigKey("tie_word_embeddings", True),
        "rope_base": ConfigKey("rope_theta", 2e6),
    },
    defaults={"max_position_embeddings": 32_768, "no_rope_layer_interval": 4},
    other_keys=(*qwen2.WINDOW_KEYS, "no_rope_layers", "no_rope_layer_interval"),
    naming=llama.NAMING,
    can_describe=_can_describe,
    write_rest=_write_layers,
    read_rest=_read_layers,
)
