"""Granite: a Llama with a factor on its embedding, its scores, its layers' outputs and its logits."""

from lehr.config import ModelSpec
from lehr.formats.families import llama
from lehr.formats.families.family import Config, ConfigKey, Family, Keys, positive_number


def _reciprocal(value: float) -> float:
    """In few digits where those give `value` back, as 1 / (1 / 0.9) is not 0.9."""
    short = float(f"{1 / value:.12g}")
    return short if 1 / short == value else 1 / value


def _write_scales(spec: ModelSpec, config: Config) -> Config:
    return config | {
        "attention_multiplier": spec.attentions[0].score_scale,
        "logits_scaling": _reciprocal(spec.logit_scale),
    }


def _read_scales(config: Config, keys: Keys) -> Keys:
    return keys | {"logit_scale": _reciprocal(positive_number(config, "logits_scaling")), "family": "granite"}


FAMILY = Family(
    model_type="granite",
    architecture="GraniteForCausalLM",
    keys={
        **llama.ROTARY_KEYS,
        **llama.BIAS_KEYS,
        "embedding_scale": ConfigKey("embedding_multiplier", 1.0),
        "attention_scale": ConfigKey("attention_multiplier", 1.0),
        "residual_scale": ConfigKey("residual_multiplier", 1.0),
    },
    defaults={"logits_scaling": 1.0},
    other_keys=("logits_scaling",),
    naming=llama.NAMING,
    can_describe=llama.may_be_a_variant,
    write_rest=_write_scales,
    read_rest=_read_scales,
)
