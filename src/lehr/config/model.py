"""A model's architecture as the user asks for it. `Model.spec` completes it."""

from dataclasses import KW_ONLY, dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from lehr.config.block_keys import BLOCK_KEYS, Block, Size, SizeOrZero, stated_keys
from lehr.config.presets import PRESETS, find_preset, presets_like
from lehr.errors import Refusal, suggest
from lehr.spec.block import MIXERS, BlockSpec
from lehr.spec.custom import CustomMixerSpec, frozen_options
from lehr.spec.experts import ExpertsSpec
from lehr.spec.general import names_transformers
from lehr.spec.model import LABELS, MODEL_WIDE, ModelSpec
from lehr.spec.module import ModuleSpec
from lehr.spec.norm import NormKind, NormSpec
from lehr.spec.parameters import Parameter, Role
from lehr.values import BelowOne, CodeName, Factor, NonNegative, Option, Positive, Reference, whole_number

__all__ = ["PRESETS", "Depth", "Model", "ModelSpec", "Parameter", "Role", "Size"]

MAX_LAYERS = 4096
MAX_PARAMETERS = 10**13
USUAL_VOCABULARY = 32_000

Depth = Annotated[int, whole_number(1, MAX_LAYERS)]
# Those of transformers' architectures that can compute the same as another.
FamilyName = Literal[
    "llama", "mistral", "ministral", "ministral3", "phi3", "olmo3", "granite", "smollm3",
    "mixtral", "qwen2_moe", "glm4_moe", "mimo_v2_flash", "hy_v3", "granitemoeshared",
]  # fmt: skip

DROPOUTS = ("embedding_dropout", "attention_dropout", "ffn_dropout", "dropout")
TRAINING_KEYS = ("balance_rate", "balance_weight", *DROPOUTS)  # they change no logit outside training
_LLAMA_KEYS = ("heads", "kv_heads", "head_dim", "ffn_size", "qk_norm", "rope_base", "norm_eps")
_MODULE_KEYS = ("module", "module_options", "vocab_size", "context_length", "name", "description")


@dataclass(frozen=True)
class _Outline:
    # A preset, a file that describes a model, or trained weights: a folder, or a hub's `name@revision`.
    base: Reference | None = None
    vocab_size: Size | None = None  # the rows of the embedding; by default the tokenizer's size
    hidden_size: Size | None = None  # the model's width
    layers: Depth | None = None  # the number of blocks


@dataclass(frozen=True)
class Model(Block, _Outline):
    """The run file's `model`. Its block keys hold for every layer, unless an entry of `pattern` has its own.

    Keys that are set win over those of `base`.
    """

    shorthand: ClassVar[str] = "base"

    tie_embeddings: bool | None = None  # whether the output head is the embedding
    embedding_scale: Factor | None = None  # a factor on the embedding's output
    embedding_dropout: BelowOne | None = None  # dropout after the embedding
    position_table: SizeOrZero | None = None  # rows of learned position embeddings, as in GPT-2
    final_norm: NormKind | None = None  # the kind of the norm before the head; by default the first block's
    final_norm_eps: Positive | None = None  # the epsilon of that norm before the head; by default `norm_eps`
    head_bias: bool | None = None  # a bias on the logits
    context_length: Size | None = None  # the longest seq_len that the model allows
    name: str | None = None  # a label of the model, for exports that have a place for it
    description: str | None = None  # a sentence about the model, for exports that have a place for it
    family: FamilyName | None = None  # the architecture of an export, where several fit
    pattern: tuple[Block, ...] | None = None  # blocks that are repeated over the layers, as in a hybrid
    _: KW_ONLY
    module: Annotated[str, CodeName()] | None = None  # a whole `nn.Module`, in place of lehr's own model
    module_options: dict[str, Option] | None = None  # further arguments for the plugin in `module`
    logit_scale: Positive | None = None  # a factor on the logits
    logit_cap: NonNegative | None = None  # a soft cap (tanh) on the logits, after `logit_scale`; 0 for none
    bigram_table: SizeOrZero | None = None  # rows of hashed embeddings of each token with the one before it

    def __post_init__(self) -> None:
        choices = presets_like(self.pretrained or "")
        if choices and not Path(self.pretrained or "").exists():
            raise Refusal(f"there is no preset `{self.base}`. Choose from: {', '.join(choices)}.")
        if self.pattern == ():
            raise Refusal("give at least one block, or leave the key out.", "pattern")
        if self.module:
            self._check_module()
        elif self.module_options and not self.pretrained:
            raise Refusal("has no effect without `module`. Remove it.", "module_options")
        elif self.has_size and not self.pretrained:
            self.spec(vocab_size=1)  # sizes that do not fit are refused here, where the line is known

    def _check_module(self) -> None:
        if self.base and not self.pretrained:
            raise Refusal("a preset has no effect on a plugin's model. Remove it.", "base")
        for key in self.given:
            if key in _MODULE_KEYS:
                continue
            if names_transformers(self.module, self.module_options):
                problem = "has no effect on a model that transformers computes."
                raise Refusal(f"{problem} Remove it, or change a copy of the model's config.json.", key)
            raise Refusal("has no effect on a plugin's model. Move it to `module_options`.", key)

    @property
    def pretrained(self) -> str | None:
        return None if self.base is None or find_preset(self.base) else self.base

    @property
    def has_size(self) -> bool:
        sizes = (self.hidden_size, self.layers, self.heads, self.kv_heads, self.head_dim, self.ffn_size)
        return self.base is not None or self.module is not None or any(sizes)

    @property
    def given(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "base"}
        return {name: value for name, value in values.items() if value is not None}

    def over(self, base: "Model") -> "Model":
        """These keys in place of the base's, in each of its blocks too. `base` has its sizes."""
        if self.module or base.module:
            return replace(base, **self.given)
        width = self.hidden_size or base.hidden_size or 1
        shared = self.block_keys
        pattern = []
        for inherited, own in self._paired_blocks(base):
            read = BlockSpec.from_keys(inherited | shared | own, width).stated()
            kept = {key: value for key, value in inherited.items() if key in read and key not in shared}
            pattern.append(Block(**kept | own))
        changes: dict[str, Any] = dict.fromkeys(BLOCK_KEYS) | self.given | {"pattern": tuple(pattern)}
        return replace(base, **changes)

    def _paired_blocks(self, base: "Model") -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """Each block's inherited keys and its own. It takes after the base's next block of its kind."""
        usual = {"mixer": "attention"} | base.block_keys
        theirs = [usual | block.block_keys for block in base.pattern or [Block()]]
        if not self.pattern:
            return [(keys, {}) for keys in theirs[: self.layers]]
        pairs = []
        for place, block in enumerate(self.pattern):
            following = theirs[place % len(theirs) :] + theirs
            alike = (keys for keys in following if keys["mixer"] == (block.mixer or self.mixer))
            pairs.append((next(alike, following[0]), block.block_keys))
        return pairs

    def spec(self, vocab_size: int | None = None) -> ModelSpec:
        """Fills in what is left open. `vocab_size` is the tokenizer's, where there is one."""
        values = {"vocab_size": USUAL_VOCABULARY} | (find_preset(self.base or "") or {})
        if vocab_size:
            values["vocab_size"] = vocab_size
        values |= self.given
        if self.module:
            module = CustomMixerSpec(self.module, frozen_options(self.module_options))
            labels = {key: values[key] for key in LABELS if key in values}
            return ModuleSpec.around(module, values["vocab_size"], width=0, **labels)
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
        if spec.is_described and spec.parameter_count > MAX_PARAMETERS:
            count = spec.parameter_count
            raise Refusal(f"{count:,} parameters are past the limit of {MAX_PARAMETERS:,}. Check the sizes.")
        return spec

    def _blocks(self, values: dict[str, Any]) -> list[BlockSpec]:
        """A key that no layer reads is refused."""
        layers = values["layers"]
        entries = [block.block_keys for block in self.pattern or ()] or values.get("pattern", [{}])
        if self.pattern and len(entries) > layers:
            raise Refusal(f"has {len(entries)} blocks for {layers} layers. Shorten it.", "pattern")
        shared = {key: values[key] for key in BLOCK_KEYS if key in values}
        cycle = [
            _checked_block(shared, own, index, values["hidden_size"]) for index, own in enumerate(entries)
        ]
        read = {key for own, block in zip(entries, cycle, strict=True) for key in block.stated().keys() - own}
        if any(isinstance(block.ffn, ExpertsSpec) for block in cycle):
            read.add("ffn_size")  # the default of `expert_size` follows from it
        idle = [key for key in self.block_keys if key not in read]
        if idle and not self.pretrained:
            for index, block in enumerate(cycle):
                _doubt_mixer(
                    block, idle[0], f"pattern.{index}.mixer" if "mixer" in entries[index] else "mixer"
                )
            raise Refusal("has no effect, as no layer reads it. Remove it, or set it in `pattern`.", idle[0])
        return [cycle[layer % len(cycle)] for layer in range(layers)]

    @classmethod
    def of(cls, spec: ModelSpec, base: str | None = None) -> "Model":
        """Every key that decides a block. Of the other keys, those that differ from a Llama's."""
        if isinstance(spec, ModuleSpec):
            options = dict(spec.module.options) or None
            labels = {key: getattr(spec, key) for key in LABELS}
            return cls(base, spec.vocab_size, module=spec.module.name, module_options=options, **labels)
        keys = {key: getattr(spec, key) for key in ("vocab_size", "hidden_size", "layers", "tie_embeddings")}
        keys |= {
            key: getattr(spec, key) for key in MODEL_WIDE if getattr(spec, key) != getattr(ModelSpec, key)
        }
        if spec.final_norm:
            keys |= {"final_norm": spec.final_norm.kind, "final_norm_eps": spec.final_norm.eps}
        if len(spec.pattern) > 1:
            return cls(base, **keys, pattern=tuple(Block(**stated_keys(block)) for block in spec.pattern))
        block = stated_keys(spec.cycle[0])
        if not spec.pattern:
            block = {key: block[key] for key in _LLAMA_KEYS}
        return cls(base, **keys, **block)


def _checked_block(shared: dict[str, Any], own: dict[str, Any], index: int, width: int) -> BlockSpec:
    """`own` has the keys of entry `index` of the pattern."""
    block = BlockSpec.from_keys(shared | own, width)
    try:
        for layer in block.layers.values():
            layer.check(width)
    except Refusal as refusal:
        place = f"pattern.{index}." if refusal.key in own else ""
        raise Refusal(str(refusal), f"{place}{refusal.key}") from None
    idle = [key for key in own if key not in block.stated()]
    if idle:
        _doubt_mixer(block, idle[0], f"pattern.{index}.mixer" if "mixer" in own else "mixer")
        raise Refusal("has no effect in this block. Remove it.", f"pattern.{index}.{idle[0]}")
    return block


def _doubt_mixer(block: BlockSpec, idle: str, key: str) -> None:
    """A misspelt mixer is taken for a plugin's, which reads none of the keys that were meant for it."""
    kind = block.mixer.kind
    if kind not in MIXERS:
        way_out = f"If it is a plugin's, remove `{idle}`, which no layer reads."
        raise Refusal(f"`{kind}` is not lehr's own. {suggest(kind, MIXERS)} {way_out}", key)


def differences(left: ModelSpec, right: ModelSpec) -> dict[str, tuple[str, str]]:
    """By the run file's keys, with the two values as it would have them in the first layer that differs."""

    def outline(spec: ModelSpec) -> dict[str, Any]:
        keys = ("vocab_size", "hidden_size", "layers", *MODEL_WIDE)
        return {key: getattr(spec, key) for key in keys if key not in LABELS}

    def final_norm(spec: ModelSpec) -> dict[str, Any]:
        return {"final_norm": spec.output_norm.kind, "final_norm_eps": spec.output_norm.eps}

    pairs = [(outline(left), outline(right))]
    pairs += [(one.stated(), other.stated()) for one, other in zip(left.blocks, right.blocks, strict=False)]
    if left.final_norm or right.final_norm:
        pairs.append((final_norm(left), final_norm(right)))
    found: dict[str, tuple[str, str]] = {}
    for one, other in pairs:
        for key in one:
            if key in other and one[key] != other[key]:
                found.setdefault(key, (str(one[key]).lower(), str(other[key]).lower()))
    return found
