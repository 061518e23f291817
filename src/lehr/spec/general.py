"""A model that transformers computes, as lehr has no family for it: the general path.

In a run it is the module `transformers`, whose one option is its config.json. So a checkpoint has all that
is needed to build it again. `lehr.model.general` builds it, and finds out the rest.
"""

import json
from dataclasses import dataclass
from typing import Any, Literal

from lehr.spec.custom import CustomMixerSpec
from lehr.spec.layer import Workload
from lehr.spec.model import ModelSpec
from lehr.spec.module import ModuleSpec
from lehr.spec.parameters import Parameters

TRANSFORMERS = "transformers"

Config = dict[str, Any]
# How generation calls the model: on all the text so far, or with its own cache and with or without positions.
Caching = Literal["none", "own", "own with positions"]


def names_transformers(module: str | None, options: dict[str, Any] | None) -> bool:
    return module == TRANSFORMERS and "config" in (options or {})


def is_general(spec: ModelSpec) -> bool:
    """Also before it is described."""
    return isinstance(spec, ModuleSpec) and names_transformers(spec.module.name, dict(spec.module.options))


def undescribed(config: Config, vocab_size: int) -> ModuleSpec:
    """The size of the vocabulary is kept apart, as a run may add to it."""
    config = json.loads(json.dumps(config))
    _text_part(config).pop("vocab_size", None)
    text = json.dumps(config, sort_keys=True)
    return ModuleSpec.around(CustomMixerSpec(TRANSFORMERS, (("config", text),)), vocab_size, width=0)


def config_of(spec: ModuleSpec) -> Config:
    config = json.loads(dict(spec.module.options)["config"])
    _text_part(config)["vocab_size"] = spec.vocab_size
    return config


def _text_part(config: Config) -> Config:
    return config.get("text_config") or config


@dataclass(frozen=True)
class GeneralLayerSpec(CustomMixerSpec):
    """One of its blocks, for lehr's estimates."""

    attended: int = 0  # the channels of its attention
    score_heads: int = 0  # the heads whose scores are kept whole, as eager attention keeps them
    scan_bytes: int = 0  # that a recurrent layer keeps of each token

    def stated(self) -> dict[str, Any]:
        return {}

    def flops_per_token(self, width: int, seq_len: int) -> int:
        return 6 * self.attended * seq_len

    def activation_bytes(self, width: int, workload: Workload) -> float:
        scores = 8 * self.score_heads * workload.seq_len
        return super().activation_bytes(width, workload) + scores + self.scan_bytes


@dataclass(frozen=True, kw_only=True)
class GeneralSpec(ModuleSpec):
    """With what its trials have shown."""

    architecture: str  # the name of its class
    block_names: tuple[str, ...]
    fuses_head: bool  # its logits are its head's, with `logit_scale` and `logit_cap`
    packs: bool  # positions that start anew keep the documents of a row apart
    caching: Caching
    steady_positions: int  # beyond which its RoPE follows the longest row of a call, or 0
    drops_layers: bool  # at random, in training
    notices: tuple[str, ...]  # for whoever trains it

    def layer_of(self, name: str) -> int:
        blocks = (layer for layer, block in enumerate(self.block_names) if name.startswith(f"{block}."))
        return next(blocks, -1)


def in_block(parameters: Parameters, block: str) -> Parameters:
    prefix = f"{block}."
    return {name.removeprefix(prefix): part for name, part in parameters.items() if name.startswith(prefix)}
