"""Ministral: a Mistral whose window is in only some of its layers."""

from lehr.config import ModelSpec
from lehr.formats.families import llama, mistral
from lehr.formats.families.family import Config, Family
from lehr.formats.families.patterns import write_window_types


def _write_layers(spec: ModelSpec, config: Config) -> Config:
    del config["sliding_window"]  # transformers takes no null for it
    return write_window_types(spec, config)


FAMILY = Family(
    model_type="ministral",
    architecture="MinistralForCausalLM",
    keys=mistral.FAMILY.keys,
    other_keys=mistral.FAMILY.other_keys,
    naming=llama.NAMING,
    can_describe=llama.may_be_a_variant,
    write_rest=_write_layers,
    read_rest=lambda config, keys: mistral.read_windows(config, keys) | {"family": "ministral"},
)
