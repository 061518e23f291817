"""What a family says about itself, and how a config.json is written and read by that.

Throughout, `config` is transformers' config.json and `keys` are those of the run file's `model`.
"""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from lehr.config import ModelSpec
from lehr.config.document import Document, Origin
from lehr.config.model import Model
from lehr.config.schema import build
from lehr.errors import Refusal
from lehr.formats import quantization
from lehr.formats.families import rope
from lehr.formats.families.harmless import is_harmless
from lehr.formats.names import Naming
from lehr.spec.model import MODEL_WIDE

Config = dict[str, Any]
Keys = dict[str, Any]

REQUIRED = object()
_ACTIVATIONS_IN = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_ACTIVATIONS_OUT = {"gelu_tanh": "gelu_pytorch_tanh"}
_NULLABLE = ("kv_heads", "head_dim", "window", "tie_embeddings")  # null is not the family's default for these
# Settings that a model of any family may state, each with the only value that lehr computes.
_USUAL = {
    "is_causal": True,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "pruned_heads": {},
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "use_mrope": False,
    "use_sliding_window": False,
    "attention_bias": False,
    "mlp_bias": False,
    "bias": False,
    "lm_head_bias": False,
    "use_bidirectional_attention": False,
    "hidden_dropout": 0,
}


class ConfigKey(NamedTuple):
    name: str
    default: Any = REQUIRED  # None leaves the choice to lehr


class Prefix(NamedTuple):
    """A file that has a name starting with one of `signs` has `stored` in place of `usual` in all."""

    usual: str
    stored: str
    signs: tuple[str, ...]


# Of a text model that was saved out of a multimodal one.
TEXT_MODEL_PREFIX = Prefix("model.", "model.language_model.", signs=("model.language_model.",))


@dataclass(frozen=True)
class FamilyNaming(Naming):
    """With what else a Hugging Face folder may hold, and how the Trainer lists the parameters."""

    other_prefixes: tuple[Prefix, ...] = (TEXT_MODEL_PREFIX,)
    derived: str = r"inv_freq$"  # buffers that follow from the config
    left_out: str | None = None  # parts besides the text model, which are passed over with a notice
    # The order in which a layer's modules hold their parameters, which numbers the optimizer's state.
    module_order: tuple[str, ...] = ()
    undecayed: str = r"bias|layernorm|[._]norm\."  # those in the Trainer's second parameter group

    def as_stored(self, names: Collection[str]) -> "FamilyNaming":
        """For the files that hold these tensors."""
        found = (each for each in self.other_prefixes if any(name.startswith(each.signs) for name in names))
        renames = [(f"^{re.escape(prefix.usual)}", prefix.stored) for prefix in found]
        return replace(self, renames=(*self.renames, *renames))


def has_only_attention(spec: ModelSpec) -> bool:
    return set(spec.layer_kinds) == {"attention"}


def heads_divide_width(spec: ModelSpec) -> bool:
    """transformers wants that of some families, whatever the size of a head."""
    return not any(spec.hidden_size % mixer.heads for mixer in spec.attentions)


def _with_inner_keys(config: Config) -> Config:
    inner = config.get("text_config")
    return config | (inner if isinstance(inner, dict) else {})


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    architecture: str
    multimodal_type: str | None = None  # of the models that have this one as their `text_config`
    # From such a model's config, that of its text model. None if that is of another family.
    read_text_config: Callable[[Config], Config | None] = _with_inner_keys
    keys: Mapping[str, ConfigKey]  # by lehr's key
    defaults: Config = field(default_factory=dict)  # transformers' own, for what a file may leave out
    implied: Keys = field(default_factory=dict)  # what it always has
    fixed: Config = field(default_factory=dict)  # its settings that lehr has in one form only
    other_keys: tuple[str, ...] = ()  # that `read_rest` reads, or that have no bearing on its logits
    naming: FamilyNaming
    # Whether to try at all. Reading back finds every other obstacle.
    can_describe: Callable[[ModelSpec], bool] = has_only_attention
    # What `keys` cannot say. Each gets the result so far, and returns the whole.
    write_rest: Callable[[ModelSpec, Config], Config] = lambda spec, config: config
    read_rest: Callable[[Config, Keys], Keys] = lambda config, keys: keys
    rope_settings: Callable[[Config], Config] = rope.settings_in

    def config_in(self, file: Config) -> Config | None:
        """With its defaults, if the file describes a model of this family, alone or in a multimodal one."""
        if file.get("model_type") == self.model_type:
            return self.defaults | file
        is_multimodal = self.multimodal_type and file.get("model_type") == self.multimodal_type
        if is_multimodal and (config := self.read_text_config(file)) is not None:
            return self.defaults | config | {"model_type": self.model_type}
        return None

    def write(self, spec: ModelSpec, context_length: int) -> Config:
        """What this family lacks is lost, which only reading back shows."""
        keys = _keys_of_model(spec)
        config: Config = {"architectures": [self.architecture], "model_type": self.model_type}
        config |= {theirs.name: keys[ours] for ours, theirs in self.keys.items() if ours in keys}
        config |= self.fixed
        if "rope_base" in self.keys:
            config |= rope.write(keys["rope_base"], keys.get("rope_scaling"))
        if not spec.position_table:
            config["max_position_embeddings"] = context_length
        return self.write_rest(spec, config) | {"dtype": "float32", "torch_dtype": "float32"}

    def read(self, config: Config, path: Path) -> ModelSpec:
        config = self.defaults | config
        try:
            keys = self.read_rest(config, self._read_keys(config))
        except Refusal as refusal:
            raise Refusal(f"{path}: {refusal}") from None
        except ArithmeticError:
            raise Refusal(f"{path} has a number that is too large. Restore the file.") from None
        return build_spec(keys, path)

    def _read_keys(self, config: Config) -> Keys:
        rope_settings = self.rope_settings(config)
        if unsupported := self._unsupported(config, rope_settings):
            raise lacking(unsupported)
        if unknown := self._unknown(config, rope_settings):
            raise Refusal(
                f"lehr does not know `{'`, `'.join(unknown):.300}` in a `{self.model_type}` model, and might "
                "compute another. If that has no bearing on the logits, remove it from a copy of the file."
            )
        keys = dict(self.implied)
        given = config | rope_settings
        for ours, theirs in self.keys.items():
            if theirs.default is REQUIRED and given.get(theirs.name) is None:
                raise Refusal(f"`{theirs.name}` is missing. Restore the file.")
            keys[ours] = given.get(theirs.name, theirs.default)
            if keys[ours] is None and ours not in _NULLABLE:  # or lehr's default would stand in
                keys[ours] = theirs.default
        if "activation" in keys:
            keys["activation"] = _ACTIVATIONS_IN.get(str(keys["activation"]), keys["activation"])
        return keys | rope.read_scaling(rope_settings)

    def _unsupported(self, config: Config, rope_settings: Config) -> str | None:
        for name, only in self.fixed.items():
            if config.get(name, only) != only:
                return f"{name}: {config[name]}"
        if unusual := self._unusual(config | rope_settings):
            return "{}: {}".format(*next(iter(unusual.items())))
        if rope.kind_of(rope_settings) not in rope.KINDS:
            return f"rope scaling: {rope.kind_of(rope_settings)}"
        settings = config.get(quantization.SETTINGS)
        return None if settings is None else quantization.method_of(settings)

    def unread(self, config: Config) -> list[str]:
        """The keys that it has no place for, and that may ask for something."""
        try:
            rope_settings = self.rope_settings(config)
        except Refusal:  # they are in a form that only transformers may follow
            rope_settings = {}
        return [*self._unusual(config | rope_settings), *self._unknown(config, rope_settings)]

    @property
    def _known(self) -> set[str]:
        return {*(theirs.name for theirs in self.keys.values()), *self.fixed, *self.other_keys}

    def _unusual(self, given: Config) -> Config:
        names = (name for name, only in _USUAL.items() if given.get(name) not in (None, only))
        return {name: given[name] for name in names if name not in self._known}

    def _unknown(self, config: Config, rope_settings: Config) -> list[str]:
        """A key that is null counts as left out."""
        known = {*self._known, *_USUAL, *rope.KEYS}
        stated = (key for key, value in config.items() if value is not None)
        unknown = [key for key in stated if not (key in known or is_harmless(key))]
        return unknown + rope.unknown_in(rope_settings, self.other_keys)


def lacking(setting: str) -> Refusal:
    return Refusal(f"lehr's model does not have `{setting}`. Choose a model without it.")


def positive_number(config: Config, name: str) -> float:
    """For a setting that is computed with before the model's keys are checked."""
    value = config.get(name)
    if type(value) not in (int, float) or not 0 < config[name] < math.inf:
        raise Refusal(f"`{name}` is not a number above 0. Restore the file.")
    return config[name]


def build_spec(keys: Any, path: Path) -> ModelSpec:
    return build_in(path, Model, keys).spec()


def build_in(path: Path, hint: Any, value: Any, key: tuple[str, ...] = ()) -> Any:
    """As a run file's value is checked. A refusal names `path` as its place."""
    return build(hint, value, key, Document(origins={(): Origin(str(path), path.parent)}))


def _keys_of_model(spec: ModelSpec) -> Keys:
    """One value for each key, as transformers spells it: that of the first layer that makes use of it."""
    keys: Keys = {"rope_base": spec.rope_base, "activation": "silu"}
    for block in reversed(spec.cycle):
        keys |= {key: value for key, value in block.stated().items() if value or key not in keys}
    keys |= {key: getattr(spec, key) for key in ("vocab_size", "hidden_size", "layers", *MODEL_WIDE)}
    keys["activation"] = _ACTIVATIONS_OUT.get(keys["activation"], keys["activation"])
    keys["ffn_size"] = keys.get("ffn_size") or 1
    return keys | {key: keys.get(key) or None for key in ("window", "attention_cap", "logit_cap")}
