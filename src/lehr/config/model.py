"""A model's architecture as the user asks for it. `Model.spec` completes it."""

import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from lehr.config.block_keys import BLOCK_KEYS, Block, Size, SizeOrZero, block_spec, keys_of, stated_keys
from lehr.config.presets import HERMES_PRESETS, PRESETS, find_preset
from lehr.errors import Refusal
from lehr.spec.block import BlockSpec
from lehr.spec.model import LABELS, MODEL_WIDE, ModelSpec
from lehr.spec.norm import NormKind, NormSpec
from lehr.spec.parameters import Parameter, Role
from lehr.values import BelowOne, Positive, Reference, number, whole_number

__all__ = ["PRESETS", "Depth", "Model", "ModelSpec", "Parameter", "Role", "Size"]

MAX_LAYERS = 4096
MAX_PARAMETERS = 10**13

Depth = Annotated[int, whole_number(1, MAX_LAYERS)]
Factor = Annotated[float, number("a number", lambda value: True)]

DROPOUTS = ("embedding_dropout", "attention_dropout", "ffn_dropout", "dropout")
_LLAMA_KEYS = ("heads", "kv_heads", "head_dim", "ffn_size", "qk_norm", "rope_base", "norm_eps")


@dataclass(frozen=True)
class _Outline:
    base: Reference | None = None  # a preset, a file that describes a model, or weights to start from
    vocab_size: Size | None = None  # by default the tokenizer's
    hidden_size: Size | None = None  # the width
    layers: Depth | None = None  # the number of blocks


@dataclass(frozen=True)
class Model(Block, _Outline):
    """The run file's `model`. Its block keys hold for every layer, unless an entry of `pattern` has its own.

    Keys that are set win over those of `base`.
    """

    shorthand: ClassVar[str] = "base"

    tie_embeddings: bool | None = None  # the head is the embedding
    embedding_scale: Factor | None = None  # a factor on the embedding
    embedding_dropout: BelowOne | None = None  # after the embedding
    position_table: SizeOrZero | None = None  # rows of learned positions
    final_norm: NormKind | None = None  # by default the first block's
    final_norm_eps: Positive | None = None  # likewise
    head_bias: bool | None = None  # a bias on the logits
    context_length: Size | None = None  # the longest seq_len allowed
    name: str | None = None  # for hermes's config.json
    description: str | None = None  # likewise
    family: Literal["llama", "mistral"] | None = None  # the architecture of an export, where several fit
    pattern: tuple[Block, ...] | None = None  # blocks, repeated over the layers

    def __post_init__(self) -> None:
        name = self.pretrained or ""
        if re.fullmatch(r"[\d.]+[mb]|hermes/[^/\\]{,99}", name, re.IGNORECASE) and not Path(name).exists():
            choices = HERMES_PRESETS if "/" in name else PRESETS
            raise Refusal(f"there is no preset `{self.base}`. Choose from: {', '.join(choices)}.")
        if self.pattern == ():
            raise Refusal("give at least one block, or leave the key out.", "pattern")
        if self.has_size and not self.pretrained:
            self.spec(vocab_size=1)  # sizes that do not fit are refused here, where the line is known

    @property
    def pretrained(self) -> str | None:
        return None if self.base is None or find_preset(self.base) else self.base

    @property
    def has_size(self) -> bool:
        sizes = (self.hidden_size, self.layers, self.heads, self.kv_heads, self.head_dim, self.ffn_size)
        return self.base is not None or any(sizes)

    @property
    def given(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "base"}
        return {name: value for name, value in values.items() if value is not None}

    def over(self, base: "Model") -> "Model":
        """These keys in place of the base's, in each of its blocks too. `base` has its sizes."""
        theirs: list[dict[str, Any]] = [
            {"mixer": "attention"} | base.block_keys | block.block_keys for block in base.pattern or [Block()]
        ]
        pairs: list[tuple[dict, dict]] = [(keys, {}) for keys in theirs[: self.layers]]
        if self.pattern:  # each block takes after the base's in its place, or else the next of its kind
            pairs = []
            for place, block in enumerate(self.pattern):
                following = theirs[place % len(theirs) :] + theirs
                alike = (keys for keys in following if keys["mixer"] == (block.mixer or self.mixer))
                pairs.append((next(alike, following[0]), block.block_keys))
        pattern, shared = [], self.block_keys
        for inherited, own in pairs:
            read = keys_of(block_spec(inherited | shared | own, self.hidden_size or base.hidden_size or 1))
            kept = {key: value for key, value in inherited.items() if key in read and key not in shared}
            pattern.append(Block(**kept | own))
        changes: dict[str, Any] = dict.fromkeys(BLOCK_KEYS) | self.given | {"pattern": tuple(pattern)}
        return replace(base, **changes)

    def spec(self, vocab_size: int | None = None) -> ModelSpec:
        """Fills in what is left open. `vocab_size` is the tokenizer's, where there is one."""
        values = {"vocab_size": 32_000} | (find_preset(self.base or "") or {})
        values |= ({"vocab_size": vocab_size} if vocab_size else {}) | self.given
        for name in ("hidden_size", "layers"):
            if name not in values:
                raise Refusal(f"`{name}` is missing. Add it, or start from a preset with `base: 100m`.")
        blocks = self._blocks(values)
        first = blocks[0].norm
        spec = ModelSpec.of(
            blocks,
            NormSpec(self.final_norm or first.kind, self.final_norm_eps or first.eps),
            **{key: values[key] for key in ("vocab_size", "hidden_size", *MODEL_WIDE) if key in values},
        )
        if (count := spec.parameter_count) > MAX_PARAMETERS:
            raise Refusal(f"{count:,} parameters are past the limit of {MAX_PARAMETERS:,}. Check the sizes.")
        return spec

    def _blocks(self, values: dict[str, Any]) -> list[BlockSpec]:
        """A key that no layer reads is refused."""
        width, layers = values["hidden_size"], values["layers"]
        entries = [block.block_keys for block in self.pattern or ()] or values.get("pattern", [{}])
        if self.pattern and len(entries) > layers:
            raise Refusal(f"has {len(entries)} blocks for {layers} layers. Shorten it.", "pattern")
        shared, idle, cycle = {key: values[key] for key in BLOCK_KEYS if key in values}, self.block_keys, []
        for index, own in enumerate(entries):
            cycle.append(block := block_spec(shared | own, width))
            read = keys_of(block)
            try:
                block.mixer.check(width)
                for key in (key for key in own if key not in read):
                    raise Refusal("has no effect in this block. Remove it.", key)
            except Refusal as refusal:
                place = f"pattern.{index}." if refusal.key in own else ""
                raise Refusal(str(refusal), f"{place}{refusal.key}") from None
            idle = {key: value for key, value in idle.items() if key in own or key not in read}
        for key in idle if not self.pretrained else ():
            raise Refusal("has no effect, as no layer reads it. Remove it, or set it in `pattern`.", key)
        return [cycle[layer % len(cycle)] for layer in range(layers)]

    @classmethod
    def of(cls, spec: ModelSpec, base: str | None = None) -> "Model":
        """Every key that decides a block. Of the other keys, those that differ from a Llama's."""
        keys = {key: getattr(spec, key) for key in ("vocab_size", "hidden_size", "layers", "tie_embeddings")}
        keys |= {key: value for key in MODEL_WIDE if (value := getattr(spec, key)) != getattr(ModelSpec, key)}
        if spec.final_norm:
            keys |= {"final_norm": spec.final_norm.kind, "final_norm_eps": spec.final_norm.eps}
        if len(spec.pattern) > 1:
            return cls(base, **keys, pattern=tuple(Block(**stated_keys(block)) for block in spec.pattern))
        block = stated_keys(spec.cycle[0])
        return cls(base, **keys, **block if spec.pattern else {key: block[key] for key in _LLAMA_KEYS})


def differences(left: ModelSpec, right: ModelSpec) -> dict[str, tuple[str, str]]:
    """By the run file's keys, with the two values as it would have them in the first layer that differs."""

    def outline(spec: ModelSpec) -> dict[str, Any]:
        keys = ("vocab_size", "hidden_size", "layers", *MODEL_WIDE)
        return {key: getattr(spec, key) for key in keys if key not in LABELS}

    pairs = [(outline(left), outline(right))]
    pairs += [(keys_of(one), keys_of(other)) for one, other in zip(left.blocks, right.blocks, strict=False)]
    if left.final_norm or right.final_norm:
        one, other = (
            {"final_norm": s.output_norm.kind, "final_norm_eps": s.output_norm.eps} for s in (left, right)
        )
        pairs.append((one, other))
    found: dict[str, tuple[str, str]] = {}
    for one, other in pairs:
        for key in (key for key in one if one[key] != other.get(key, one[key])):
            found.setdefault(key, (str(one[key]).lower(), str(other[key]).lower()))
    return found
