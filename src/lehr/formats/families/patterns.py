"""For the families whose layers differ from one another."""

from collections.abc import Collection, Mapping

from lehr.config import ModelSpec
from lehr.config.model import MAX_LAYERS
from lehr.errors import Refusal
from lehr.formats.families.family import Config, Keys

SLIDING = "sliding_attention"
FULL = "full_attention"
ATTENTION_KEYS = (
    "heads",
    "kv_heads",
    "head_dim",
    "qk_norm",
    "positions",
    "rope_base",
    "rope_scaling",
    "rope_share",
    "attention_bias",
    "attention_dropout",
    "attention_gate",
)


def layer_count(config: Config, name: str, default: int | None = None) -> int:
    value = config.get(name, default)
    if type(value) is not int or not 0 <= value <= MAX_LAYERS + 1:
        raise Refusal(f"`{name}` is not a number of layers. Restore the file.")
    return value


def layer_types_in(config: Config, usual: list[str], allowed: Collection[str]) -> list[str]:
    """`usual` has one for each layer."""
    types = config.get("layer_types") or usual
    has_one_each = isinstance(types, list) and len(types) == len(usual)
    if not has_one_each or any(not isinstance(kind, str) or kind not in allowed for kind in types):
        raise Refusal(f"`layer_types` must have {' or '.join(allowed)} for each layer.")
    return types


def periodic_types(config: Config, period: int) -> list[str]:
    """Unless the file lists them, every `period`-th layer sees the whole row."""
    numbers = range(1, layer_count(config, "num_hidden_layers") + 1)
    usual = [SLIDING if number % period else FULL for number in numbers]
    return layer_types_in(config, usual, (FULL, SLIDING))


def period_in(config: Config, name: str) -> int:
    if type(config.get(name)) is not int or config[name] < 1:
        raise Refusal(f"`{name}` is not a number of layers. Restore the file.")
    return config[name]


def window_types(spec: ModelSpec) -> list[str]:
    return [SLIDING if mixer.window else FULL for mixer in spec.attentions]


def with_windows(keys: Keys, types: list[str], window: int | None) -> Keys:
    return keys | {"pattern": [{"window": (window or 0) if kind == SLIDING else 0} for kind in types]}


def write_window_types(spec: ModelSpec, config: Config) -> Config:
    """transformers makes the mask of a window even where no layer has one, so that takes its default."""
    windows = [mixer.window for mixer in spec.attentions if mixer.window]
    return config | {"layer_types": window_types(spec)} | ({"sliding_window": windows[0]} if windows else {})


def with_layer_keys(keys: Keys, layers: list[Keys], moved: Collection[str]) -> Keys:
    """Adds to each entry of the pattern. The `moved` keys go from the model, as no layer would read them."""
    pattern = [entry | own for entry, own in zip(keys["pattern"], layers, strict=True)]
    return {key: value for key, value in keys.items() if key not in moved} | {"pattern": pattern}


def with_mixers(keys: Keys, mixers: list[str], mixer_keys: Mapping[str, Collection[str]]) -> Keys:
    """Each mixer's keys move into its layers, as a key that no layer reads would be refused."""
    shared = dict(keys)
    blocks = {}
    for mixer, own in mixer_keys.items():
        blocks[mixer] = {"mixer": mixer} | {key: keys[key] for key in own if key in keys}
        shared = {key: value for key, value in shared.items() if key not in own}
    return shared | {"pattern": [blocks[mixer] for mixer in mixers]}
