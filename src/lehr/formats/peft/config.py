"""PEFT's adapter_config.json. Each of its keys is followed, has no bearing on the logits, or is refused."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lehr.errors import Refusal
from lehr.files import read_json

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"
ALL_LINEAR = "all-linear"
MERGE = "Merge it with peft's `merge_and_unload`, and name that model."

# They say how it was begun or trained, or what its tensors show as well.
_HARMLESS = """
    peft_version auto_mapping inference_mode fan_in_fan_out bias runtime_config
    megatron_core qalora_group_size loftq_config eva_config corda_config astra_config velora_config
    merge_weights modules_to_tie target_modules_to_tie
"""
_FOLLOWED = """
    peft_type task_type base_model_name_or_path revision r lora_alpha use_rslora rank_pattern alpha_pattern
    target_modules exclude_modules layers_to_transform layers_pattern target_parameters modules_to_save
    trainable_token_indices ensure_weight_tying init_lora_weights lora_dropout
"""
_KNOWN = frozenset((_HARMLESS + _FOLLOWED).split())
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "lora_bias": "a bias in its adapters",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "megatron_config": "Megatron's layers",
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # they leave the base as it is

Names = str | tuple[str, ...]  # a regular expression, or the ends of modules' names


@dataclass(frozen=True)
class PeftConfig:
    path: Path
    base: str | None
    revision: str | None
    rank: int
    alpha: float
    is_rank_stabilised: bool
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]
    targets: Names
    excluded: Names
    layers: tuple[int, ...]
    layer_lists: tuple[str, ...]  # the names of the lists in which `layers` count
    target_parameters: tuple[str, ...]
    saved_modules: tuple[str, ...]
    tokens: tuple[int, ...] | Mapping[str, tuple[int, ...]]  # trained rows: of the embedding, or by module
    keeps_tie: bool
    dropout: float

    def rank_of(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.rank)

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        alpha = _first_match(self.alpha_pattern, module, self.alpha)
        return alpha / (math.sqrt(rank) if self.is_rank_stabilised else rank)

    def is_saved(self, module: str) -> bool:
        """Whether it has, or lies in, a trained copy of the base's module."""
        return any(f".{saved}." in f".{module}." for saved in self.saved_modules)

    def is_targeted(self, module: str) -> bool | None:
        """None where peft decides by the model's type or the module's."""
        if is_among(module, self.excluded) or self.is_saved(module):
            return False
        if self.targets == ALL_LINEAR or not (self.targets or self.target_parameters):
            return None
        if isinstance(self.targets, str) or module in self.targets or not self.layers:
            return is_among(module, self.targets)
        layer = re.search(rf"(?:^|\.)(?:{'|'.join(self.layer_lists) or '[^.]*'})\.(\d+)\.", module)
        return is_among(module, self.targets) and layer is not None and int(layer[1]) in self.layers

    def tokens_of(self, module: str) -> tuple[int, ...]:
        if isinstance(self.tokens, tuple):
            return self.tokens
        return next((rows for name, rows in self.tokens.items() if is_among(module, (name,))), ())


def is_among(name: str, names: Names) -> bool:
    if isinstance(names, str):
        return re.fullmatch(names, name) is not None
    return any(f".{name}".endswith(f".{end}") for end in names)


def _first_match(pattern: Mapping[str, Any], module: str, default: Any) -> Any:
    return next((value for key, value in pattern.items() if re.fullmatch(_ending(key), module)), default)


def _ending(pattern: str) -> str:
    return rf"(.*\.)?({pattern})"


def read_peft_config(path: Path) -> PeftConfig:
    """What is null counts as left out."""
    given = {key: value for key, value in read_json(path).items() if value is not None}
    try:
        _refuse_other_methods(given)
        return _parsed(path, given)
    except Refusal as refusal:
        raise Refusal(f"{path}: {refusal}") from None


def _refuse_other_methods(given: dict[str, Any]) -> None:
    if "peft_type" not in given:
        raise Refusal("`peft_type` is missing. Restore the file.")
    if given["peft_type"] != "LORA":
        raise Refusal(f"`peft_type` is {_shown(given['peft_type'])}, and lehr reads only LORA. {MERGE}")
    if given.get("task_type", "CAUSAL_LM") != "CAUSAL_LM":
        raise Refusal(f"`task_type` is {_shown(given['task_type'])}. Choose an adapter for CAUSAL_LM.")
    if (start := given.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise Refusal(f"`init_lora_weights: {start}` changed the base under this adapter. {MERGE}")
    for key, value in given.items():
        if value and key in _VARIANTS:
            raise Refusal(f"`{key}` asks for {_VARIANTS[key]}, which lehr does not compute. {MERGE}")
        if value and key not in _KNOWN and not key.startswith("unsloth"):
            raise Refusal(
                f"lehr does not know `{key:.80}`, and might compute another model. "
                f"If it has no bearing on the logits, remove it. Or: {MERGE}"
            )


def _parsed(path: Path, given: dict[str, Any]) -> PeftConfig:
    def read(key: str, parse: Any, default: Any) -> Any:
        try:
            return parse(given[key]) if key in given else default
        except (TypeError, ValueError, AttributeError, OverflowError, re.error):
            raise Refusal(
                f"`{key}: {_shown(given[key])}` is not as peft writes it. Restore the file."
            ) from None

    return PeftConfig(
        path,
        base=read("base_model_name_or_path", _text, None),
        revision=read("revision", _text, None),
        rank=read("r", _rank, 8),
        alpha=read("lora_alpha", _number, 8),
        is_rank_stabilised=read("use_rslora", _flag, False),
        rank_pattern=read("rank_pattern", lambda value: _by_pattern(value, _rank), {}),
        alpha_pattern=read("alpha_pattern", lambda value: _by_pattern(value, _number), {}),
        targets=read("target_modules", _names, ()),
        excluded=read("exclude_modules", _names, ()),
        layers=read("layers_to_transform", lambda value: _several(value, _index), ()),
        layer_lists=read("layers_pattern", lambda value: _several(value or [], _expression), ()),
        target_parameters=read("target_parameters", lambda value: _several(value, _text), ()),
        saved_modules=read("modules_to_save", lambda value: _several(value, _text), ()),
        tokens=read("trainable_token_indices", _tokens, ()),
        keeps_tie=read("ensure_weight_tying", _flag, False),
        dropout=read("lora_dropout", float, 0.0),
    )


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:80]


def _checked(value: Any, is_right: bool) -> Any:
    if not is_right:
        raise ValueError
    return value


def _text(value: Any) -> str:
    return _checked(value, isinstance(value, str))


def _flag(value: Any) -> bool:
    return _checked(value, isinstance(value, bool))


def _index(value: Any) -> int:
    return _checked(value, type(value) is int and value >= 0)


def _rank(value: Any) -> int:
    return _checked(value, _index(value) > 0)


def _number(value: Any) -> float:
    return _checked(value, type(value) in (int, float) and 0 < float(value) < math.inf)


def _expression(value: Any) -> str:
    re.compile(_ending(_text(value)))
    return value


def _several(value: Any, parse: Any) -> tuple[Any, ...]:
    return tuple(map(parse, value if isinstance(value, list) else [value]))


def _names(value: Any) -> Names:
    return re.compile(value).pattern if isinstance(value, str) else _several(value, _text)


def _by_pattern(value: Any, parse: Any) -> dict[str, Any]:
    return {_expression(key): parse(item) for key, item in value.items()}


def _tokens(value: Any) -> tuple[int, ...] | dict[str, tuple[int, ...]]:
    if isinstance(value, dict):
        return {module: _several(rows, _index) for module, rows in value.items()}
    return _several(value, _index)
