"""The run file as one tree of frozen dataclasses. None means that lehr chooses; see `lehr.resolve`."""

import codecs
import dataclasses
import re
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal, cast

from lehr.config.document import Document
from lehr.config.model import Model
from lehr.config.schedule import Schedule
from lehr.config.values import (
    BelowOne,
    Count,
    Duration,
    FilePath,
    Interval,
    MicroBatch,
    Name,
    Natural,
    NonNegative,
    Positive,
    Reference,
    Steps,
    exact,
    whole_number,
)
from lehr.errors import Refusal, suggest

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "hermes"]
OptimizerName = Literal["muon", "adamw"]
SeqLen = Annotated[int, whole_number(1, 2**24)]
HOLDOUT_BUCKETS = 10_000
MIN_TRAINED_VOCABULARY = 266  # the bytes and the special tokens
_MUON_KEYS = ("momentum", "momentum_warmup", "muon_scaling")
SAMPLE_FIELDS = (
    "instruction",
    "input",
    "output",
    "prompt",
    "completion",
    "messages",
    "conversations",
    "system",
    "tools",
)


class _Usual(str):
    """A default that can be told from the same word written out."""


@dataclass(frozen=True)
class Tokenizer:
    shorthand: ClassVar[str] = "path"

    path: Reference | None = None  # a tokenizer.json, a Hugging Face folder or hub id, or `bytes`
    train: Annotated[int, whole_number(MIN_TRAINED_VOCABULARY, 2**22)] | None = (
        None  # ids of a BPE trained on the sources
    )
    eos: str | None = None
    bos: str | None = None
    add: tuple[str, ...] = ()  # new tokens

    def __post_init__(self) -> None:
        if self.path and self.train:
            raise Refusal("give either a tokenizer or `train`, not both.", "train")


@dataclass(frozen=True)
class Source:
    shorthand: ClassVar[str] = "path"

    path: tuple[FilePath, ...] | None = None  # files, folders and globs
    hub: str | None = None  # or a data set on the Hugging Face hub, with the next three keys
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    format: Format | None = None  # by default each file's suffix decides
    field: str = "text"
    encoding: str = "utf-8"
    strip: bool = False  # drop white space around each text; a record left with none is a bad record
    bad_records: Literal["refuse", "skip"] = "refuse"
    shuffle: bool = True
    repeat: bool = True  # whether the plan may take more than one pass
    shuffle_window: Count | None = None  # chunks move only within groups of this many
    tokens_per_pass: Count | None = None  # a pass ends here, and leaves out the rest of its order
    kind: Literal["text", "samples"] | None = None  # by default the first records' fields decide
    fields: dict[str, str] = dataclasses.field(default_factory=dict)  # a sample's field → its name here

    def __post_init__(self) -> None:
        if bool(self.path) == bool(self.hub):
            raise Refusal("a source needs either `path` or `hub`.")
        for name in ("config", "split", "revision"):
            if getattr(self, name) and not self.hub:
                raise Refusal("has no effect without `hub`. Remove it.", name)
        if self.shuffle_window and not self.shuffle:
            raise Refusal("has no effect with `shuffle: false`. Remove it.", "shuffle_window")
        for name in (name for name in self.fields if name not in SAMPLE_FIELDS):
            raise Refusal(f"a sample has no such field. {suggest(name, SAMPLE_FIELDS)}", f"fields.{name}")
        if self.fields and self.kind == "text":
            raise Refusal("has no effect on text, whose field is named with `field`. Remove it.", "fields")
        for name in ("field", "strip", "shuffle_window", "tokens_per_pass") if self.has_samples else ():
            if getattr(self, name) != getattr(Source, name):
                raise Refusal("has no effect on samples. Remove it.", name)
        try:
            "".encode(codecs.lookup(self.encoding).name)
        except LookupError:
            raise Refusal("unknown encoding. Try utf-8, utf-16 or cp1252.", "encoding") from None

    @property
    def has_samples(self) -> bool:
        return self.kind == "samples" or bool(self.fields)


@dataclass(frozen=True)
class Chat:
    """How samples become rows."""

    shorthand: ClassVar[str] = "template"

    template: Literal["own", "roles", "chatml", "bare", "human"] | None = None
    template_file: FilePath | None = None  # in Jinja
    loss: Literal["answers", "all"] = "answers"
    overlong: Literal["truncate", "drop", "refuse"] = "truncate"

    def __post_init__(self) -> None:
        if self.template and self.template_file:
            raise Refusal("give either `template` or `template_file`, not both.", "template_file")


@dataclass(frozen=True)
class Lora:
    shorthand: ClassVar[str] = "rank"

    rank: Annotated[int, whole_number(1, 4096)] = 16
    alpha: Positive | None = None  # twice the rank
    targets: tuple[str, ...] = ()  # patterns of the matrices that get an adapter; by default the blocks'
    train: tuple[str, ...] | None = None  # patterns of parameters that are trained whole

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0


@dataclass(frozen=True)
class Export:
    shorthand: ClassVar[str] = "dtype"

    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    shard_bytes: Count = 5_000_000_000


@dataclass(frozen=True)
class Rule:
    """Settings for the parameters whose names match a glob. Later rules win."""

    match: str  # alternatives are separated by |
    name: OptimizerName | None = None
    multiple: NonNegative | None = None
    weight_decay: NonNegative | None = None
    join: bool | None = None  # Muon takes those of one mixer or feed-forward part as one matrix
    transpose: bool | None = None  # Muon's scaling takes a matrix's outputs for its inputs


@dataclass(frozen=True)
class Optimizer:
    shorthand: ClassVar[str] = "name"

    name: OptimizerName = cast(OptimizerName, _Usual("muon"))  # noqa: RUF009, a str
    weight_decay: NonNegative | None = None  # of matrices; norm gains never decay
    clip: NonNegative = 1.0  # the largest global gradient norm; 0 for none
    betas: tuple[BelowOne, ...] | None = None
    eps: Positive = 1e-8
    momentum: BelowOne | None = None  # Muon's
    momentum_warmup: Natural | None = None  # steps over which it rises from two thirds of its value
    muon_scaling: Literal["aspect", "match_adamw", "none"] | None = None
    multiples: dict[str, NonNegative] = field(default_factory=dict)  # of the base rate, by role
    rules: tuple[Rule, ...] = ()

    def __post_init__(self) -> None:
        if self.betas is not None and len(self.betas) != 2:
            raise Refusal("expected two numbers, like [0.9, 0.95].", "betas")
        for name in _MUON_KEYS:
            if getattr(self, name) is not None and not self.uses_muon:
                raise Refusal("has no effect without Muon. Remove it.", name)

    @property
    def is_left_open(self) -> bool:
        """Whether nothing says which optimizer it is."""
        for_muon = (rule.join is not None or rule.transpose is not None for rule in self.rules)
        return isinstance(self.name, _Usual) and not any(
            [*for_muon, *(getattr(self, key) is not None for key in _MUON_KEYS)]
        )

    @property
    def uses_muon(self) -> bool:
        return "muon" in (self.name, *(rule.name for rule in self.rules))


@dataclass(frozen=True)
class Phase:
    name: Name | None = None
    tokens: Count | None = None  # the budget is the smallest of tokens, steps and epochs
    steps: Count | None = None
    epochs: Positive | None = None
    seq_len: SeqLen | None = None
    tokens_per_step: Count | None = None
    mix: dict[str, NonNegative] | None = None  # shares of tokens; by default the sources' sizes
    lr: Schedule | None = None
    reset_optimizer: bool = False

    @property
    def has_budget(self) -> bool:
        return any((self.tokens, self.steps, self.epochs))


@dataclass(frozen=True)
class Evaluation:
    shorthand: ClassVar[str] = "enabled"

    enabled: bool = True
    every: Count | None = None
    tokens: Count | None = None
    holdout: BelowOne | None = None
    sources: dict[str, Source] = field(default_factory=dict)
    mix: dict[str, NonNegative] | None = None  # weights in the overall loss; by default the first phase's
    choices: dict[str, Source] = field(default_factory=dict)  # files of multiple-choice questions

    def __post_init__(self) -> None:
        if self.holdout is not None and self.sources and self.enabled:
            raise Refusal("give either `holdout` or `sources`, not both.", "holdout")
        for name in (name for name, source in self.choices.items() if source.hub):
            raise Refusal(
                "questions are read from files. Download them, and give their `path`.", f"choices.{name}"
            )
        buckets = exact(self.holdout or 0.0) * HOLDOUT_BUCKETS
        if self.holdout is not None and (buckets.denominator != 1 or not (buckets or not self.enabled)):
            raise Refusal("expected a multiple of 0.01% above 0. For none, write `eval: off`.", "holdout")

    @property
    def holdout_buckets(self) -> int:
        """Documents whose hash bucket is below this are held out."""
        usual = 0.01 if self.enabled and not self.sources else 0.0
        return int(exact(self.holdout or usual) * HOLDOUT_BUCKETS)


@dataclass(frozen=True)
class Checkpointing:
    every: Interval = Duration(600)  # noqa: RUF009, frozen
    keep: Count = 3
    background: bool = True  # training goes on while a copy of the state is written


@dataclass(frozen=True)
class Guard:
    skip_spikes: bool = False  # non-finite steps are always skipped
    patience: Count = 10  # skipped steps in a row that end the run


@dataclass(frozen=True)
class Reporting:
    tensorboard: bool = True
    wandb: str | None = None  # a Weights & Biases project


@dataclass(frozen=True)
class Parallel:
    """Devices along each axis. A run file for several is refused, and never trained some other way."""

    replicate: Count | None = None
    shard: Count | None = None
    tensor: Count | None = None
    pipeline: Count | None = None
    context: Count | None = None

    def __post_init__(self) -> None:
        for axis, devices in vars(self).items():
            if devices not in (None, 1):
                raise Refusal("lehr trains on one device. Set this to 1, or remove it.", axis)


@dataclass(frozen=True)
class Kernels:
    """Which implementation computes what. `portable` runs everywhere."""

    scan: Literal["portable", "triton"] | None = None
    attention: Literal["portable", "flash", "cudnn"] | None = None
    masked_attention: Literal["portable", "flex"] | None = None  # with isolated documents or a window


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|mps|cuda(:\d{1,3})?", text.lower()):
        raise ValueError("auto, cpu, mps, cuda or cuda:N")
    return text.lower()


@dataclass(frozen=True, kw_only=True)
class Run:
    output: FilePath | None = None
    seed: Natural = 42
    tokenizer: Tokenizer | None = None
    model: Model | None = None
    sources: dict[str, Source]
    separators: Literal["eos", "bos_eos"] = "eos"
    isolate_documents: bool = False
    chat: Chat | None = None
    chunk_length: SeqLen | None = None  # tokens that stay together in the shuffle; the longest row
    tokens_per_step: Count | None = None
    optimizer: Optimizer = field(default_factory=Optimizer)
    freeze: tuple[str, ...] = ()  # patterns of parameters that are not trained
    lora: Lora | None = None
    lr: Schedule | None = None  # spans the whole run, for phases without their own
    phases: tuple[Phase, ...] = (Phase(),)
    skip_steps: tuple[Steps, ...] = ()
    guard: Guard = field(default_factory=Guard)
    eval: Evaluation = field(default_factory=Evaluation)
    checkpoint: Checkpointing = field(default_factory=Checkpointing)
    export: Export = field(default_factory=Export)
    report: Reporting = field(default_factory=Reporting)
    time_limit: Duration | None = None
    device: Annotated[str, _device] | None = None
    parallel: Parallel | None = None
    precision: Literal["bf16", "fp32"] | None = None
    compile: bool | None = None
    micro_batch: MicroBatch | None = None
    kernels: Kernels = field(default_factory=Kernels)
    deterministic: bool = False
    cache: FilePath | None = None
    document: Document = field(default_factory=Document, compare=False, repr=False)  # for lines in messages

    def __post_init__(self) -> None:
        if not self.sources:
            raise Refusal("name at least one source.", "sources")
        if not self.phases:
            raise Refusal("give at least one phase, or leave the key out.", "phases")
        names = [name.lower() for name in self.phase_names]  # they name folders, also on Windows
        for index, phase in enumerate(self.phases):
            key = f"phases.{index}"
            if names[index] in names[:index]:
                raise Refusal("another phase has this name. Rename one.", f"{key}.name")
            if len(self.phases) > 1 and not phase.has_budget:
                raise Refusal("each of several phases needs `tokens`, `steps` or `epochs`.", key)
            _check_mix(phase.mix, self.sources, f"{key}.mix")
            self._check_batch(phase, key)
        _check_mix(self.eval.mix, self.eval.sources or self.sources, "eval.mix")

    @property
    def isolates(self) -> bool:
        """Whether some rows hold documents or samples that must not see each other."""
        return self.isolate_documents or any(source.has_samples for source in self.sources.values())

    @property
    def phase_names(self) -> list[str]:
        return [phase.name or (f"phase-{n + 1}" if n else "main") for n, phase in enumerate(self.phases)]

    def _check_batch(self, phase: Phase, key: str) -> None:
        tokens = phase.tokens_per_step or self.tokens_per_step
        if tokens and phase.seq_len and tokens % phase.seq_len:
            raise Refusal(
                f"a step is whole rows, but {tokens} tokens are no multiple of seq_len {phase.seq_len}. "
                f"Use {max(1, round(tokens / phase.seq_len)) * phase.seq_len}.",
                f"{key}.tokens_per_step" if phase.tokens_per_step else "tokens_per_step",
            )


def _check_mix(mix: dict[str, float] | None, sources: dict[str, Source], key: str) -> None:
    for name in mix or ():
        if name not in sources:
            raise Refusal(f"no source has this name. {suggest(name, sources)}", f"{key}.{name}")
    if mix is not None and not any(mix.values()):
        raise Refusal("at least one weight must be above 0.", key)
