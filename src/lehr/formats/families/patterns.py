"""For the families whose layers differ from one another."""

from collections.abc import Collection, Mapping

from lehr.config.model import MAX_LAYERS
from lehr.errors import Refusal
from lehr.formats.families.family import Config, Keys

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


def with_mixers(keys: Keys, mixers: list[str], mixer_keys: Mapping[str, Collection[str]]) -> Keys:
    """Each mixer's keys move into its layers, as a key that no layer reads would be refused."""
    shared = dict(keys)
    blocks = {}
    for mixer, own in mixer_keys.items():
        blocks[mixer] = {"mixer": mixer} | {key: keys[key] for key in own if key in keys}
        shared = {key: value for key, value in shared.items() if key not in own}
    return shared | {"pattern": [blocks[mixer] for mixer in mixers]}
