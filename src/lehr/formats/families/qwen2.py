"""Qwen2: a Llama with biases on queries, keys and values, and a sliding window in any of its layers."""

from lehr.config import ModelSpec
from lehr.formats.families import llama
from lehr.formats.families.family import Config, Family, Keys
from lehr.formats.families.patterns import layer_count

_SLIDING = "sliding_attention"
_FULL = "full_attention"


def write_windows(spec: ModelSpec, config: Config) -> Config:
    windows = [mixer.window for mixer in spec.attentions]
    if not any(windows):
        return config
    return config | {
        "use_sliding_window": True,
        "sliding_window": next(filter(None, windows)),
        "layer_types": [_SLIDING if window else _FULL for window in windows],
    }


def read_windows(config: Config, keys: Keys) -> Keys:
    if not config.get("use_sliding_window"):
        return keys
    layers = layer_count(config, "num_hidden_layers")
    first_sliding = layer_count(config, "max_window_layers", 28)
    usual_types = [_SLIDING if layer >= first_sliding else _FULL for layer in range(layers)]
    types = config.get("layer_types") or usual_types
    window = config.get("sliding_window", 4096) or 0
    return keys | {"pattern": [{"window": window if kind == _SLIDING else 0} for kind in types]}


FAMILY = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    keys=llama.ROTARY_KEYS,
    implied={"attention_bias": True, "attention_out_bias": False},
    naming=llama.NAMING,
    write_rest=write_windows,
    read_rest=read_windows,
)
