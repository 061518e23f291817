"""Mistral: a Llama without biases, and with one sliding window for all layers."""

from lehr.config import ModelSpec
from lehr.formats.families import llama
from lehr.formats.families.family import Config, ConfigKey, Family, Keys, has_only_attention


def _can_describe(spec: ModelSpec) -> bool:
    return has_only_attention(spec) and spec.family in (None, "mistral")


def _keep_family(config: Config, keys: Keys) -> Keys:
    """Without a window, it would be exported as a Llama."""
    return keys if keys["window"] else keys | {"family": "mistral"}


FAMILY = Family(
    model_type="mistral",
    architecture="MistralForCausalLM",
    keys=llama.ROTARY_KEYS | {"window": ConfigKey("sliding_window", 4096)},
    naming=llama.NAMING,
    can_describe=_can_describe,
    read_rest=_keep_family,
)
