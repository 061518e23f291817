"""Mistral: a Llama without biases, and with one sliding window for all layers."""

from lehr.formats.families import llama, multimodal
from lehr.formats.families.family import Config, ConfigKey, Family, Keys
from lehr.formats.families.patterns import FULL, SLIDING, layer_count, layer_types_in, with_windows


def read_windows(config: Config, keys: Keys) -> Keys:
    """Where a layer has none, `family` keeps it from being exported as another architecture."""
    types = layer_types_in(config, [SLIDING] * layer_count(config, "num_hidden_layers"), (FULL, SLIDING))
    if not keys["window"] or SLIDING not in types:
        return keys | {"window": None, "family": "mistral"}
    if FULL in types:
        return with_windows(keys, types, keys["window"]) | {"window": None, "family": "mistral"}
    return keys


def _read_text_config(config: Config) -> Config | None:
    return multimodal.text_config(config, "mistral", usual_type="mistral")


FAMILY = Family(
    model_type="mistral",
    architecture="MistralForCausalLM",
    multimodal_type="mistral3",
    read_text_config=_read_text_config,
    keys=llama.ROTARY_KEYS | {"window": ConfigKey("sliding_window", 4096)},
    other_keys=("layer_types",),
    naming=multimodal.with_images(llama.NAMING),
    can_describe=llama.may_be_a_variant,
    read_rest=read_windows,
)
