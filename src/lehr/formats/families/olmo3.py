"""OLMo 3: an OLMo 2 with a window in three layers of four. Only the others' RoPE is usually scaled."""

from lehr.config import ModelSpec
from lehr.errors import Refusal
from lehr.formats.families import layer_ropes, olmo2
from lehr.formats.families.family import Config, Family, Keys
from lehr.formats.families.patterns import SLIDING, periodic_types, with_windows, write_window_types

_USUAL_BASE = 500_000.0


def _write_layers(spec: ModelSpec, config: Config) -> Config:
    return layer_ropes.write(spec, write_window_types(spec, config))


def _read_layers(config: Config, keys: Keys) -> Keys:
    """Without a window and with one RoPE it computes what an OLMo 2 does, so it names its family."""
    types = periodic_types(config, 4)
    if SLIDING in types and config["rope_theta"] != _USUAL_BASE and not config.get("rope_parameters"):
        raise Refusal(
            f"`rope_theta: {config['rope_theta']}` holds for the layers with a window in transformers 4, and "
            "not in 5. State `rope_parameters` for each layer type."
        )
    keys = with_windows(keys, types, config["sliding_window"])
    return layer_ropes.read(config, keys, types, _USUAL_BASE) | {"family": "olmo3"}


FAMILY = Family(
    model_type="olmo3",
    architecture="Olmo3ForCausalLM",
    keys=olmo2.FAMILY.keys,
    defaults={"max_position_embeddings": 2048, "sliding_window": 4096, "rope_theta": _USUAL_BASE},
    implied=olmo2.FAMILY.implied,
    other_keys=("sliding_window", "layer_types"),
    naming=olmo2.FAMILY.naming,
    write_rest=_write_layers,
    read_rest=_read_layers,
    rope_settings=layer_ropes.full_settings,
)
