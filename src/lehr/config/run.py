"""The run file as one tree of frozen dataclasses. None means that lehr chooses; see `lehr.resolve`.

Every section can be imported from here.
"""

import re
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from lehr.config.document import Document
from lehr.config.mesh import Mesh, Parallel
from lehr.config.model import Model
from lehr.config.objective import Objective
from lehr.config.optimizer import Lora, Optimizer, OptimizerName, Rule, ZLoss  # noqa: F401
from lehr.config.schedule import Schedule
from lehr.config.sources import MIN_TRAINED_VOCABULARY, Chat, Format, Source, Tokenizer  # noqa: F401
from lehr.config.start import Init, TakeOver
from lehr.errors import Refusal, suggest
from lehr.plugins import NO_PLUGINS, Plugins
from lehr.values import (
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
    Steps,
    exact,
    whole_number,
)

SeqLen = Annotated[int, whole_number(1, 2**24)]
Recompute = Literal["none", "selective", "full"]
HOLDOUT_BUCKETS = 10_000


@dataclass(frozen=True)
class Export:
    shorthand: ClassVar[str] = "dtype"

    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"  # of the weights
    shard_bytes: Count = 5_000_000_000  # the most in one file


@dataclass(frozen=True)
class Phase:
    name: Name | None = None  # also that of its model in phases/
    tokens: Count | None = None  # the budget is the smallest of tokens, steps and epochs
    steps: Count | None = None  # a budget in steps
    epochs: Positive | None = None  # a budget in passes over the source that ends first
    seq_len: SeqLen | None = None  # tokens in a row
    tokens_per_step: Count | None = None  # if not the run's
    mix: dict[str, NonNegative] | None = None  # shares of tokens; by default the sources' sizes
    lr: Schedule | None = None  # a schedule over this phase
    reset_optimizer: bool = False  # it starts with fresh optimizer state
    samples_per_step: Count | None = None  # in place of tokens_per_step
    sources: tuple[str, ...] | None = None  # in place of `mix`: these alone, by their sizes
    round_epochs: Literal["up", "down"] = "up"  # whether the short step that ends a pass over samples counts
    objective: Objective | None = None  # the loss of this phase, in place of the run's

    def __post_init__(self) -> None:
        if self.sources is not None and (self.mix or not self.sources):
            raise Refusal("give either `mix` or at least one name here.", "sources")
        rows = self.samples_per_step
        if rows and self.tokens_per_step not in (None, rows * (self.seq_len or 0)):
            raise Refusal("follows from `samples_per_step`. Remove it.", "tokens_per_step")

    @property
    def source_names(self) -> list[str]:
        """Those that it names, and gives a share."""
        return [name for name, weight in (self.mix or {}).items() if weight] or list(self.sources or ())

    @property
    def has_budget(self) -> bool:
        return any((self.tokens, self.steps, self.epochs))


@dataclass(frozen=True)
class Evaluation:
    shorthand: ClassVar[str] = "enabled"

    enabled: bool = True  # `eval: off` also holds nothing out
    every: Count | None = None  # steps between evaluations
    tokens: Count | None = None  # scored in each
    holdout: BelowOne | None = None  # the share of each source that is never trained on
    sources: dict[str, Source] = field(default_factory=dict)  # to evaluate on, in place of a holdout
    mix: dict[str, NonNegative] | None = None  # weights in the overall loss; by default the first phase's
    choices: dict[str, Source] = field(default_factory=dict)  # files of multiple-choice questions

    def __post_init__(self) -> None:
        if self.holdout is not None and self.sources and self.enabled:
            raise Refusal("give either `holdout` or `sources`, not both.", "holdout")
        for name, source in self.choices.items():
            if not source.path or source != Source(
                source.path, format=source.format, encoding=source.encoding
            ):
                raise Refusal("questions take only `path`, `format` and `encoding`.", f"choices.{name}")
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
    # Between saves.
    every: Interval = Duration(600)  # noqa: RUF009, frozen
    keep: Count = 3  # the newest so many
    background: bool = True  # training goes on while a copy of the state is written


@dataclass(frozen=True)
class Guard:
    skip_spikes: bool = False  # non-finite steps are always skipped
    patience: Count = 10  # skipped steps in a row that end the run


@dataclass(frozen=True)
class Reporting:
    tensorboard: bool = True  # writes event files
    wandb: str | None = None  # a Weights & Biases project
    prompts: tuple[str, ...] = ()  # the model continues them at each evaluation, for the report
    sample_tokens: Natural = 32  # in each such sample; 0 for none


@dataclass(frozen=True)
class Kernels:
    """Which implementation computes what. `portable` runs everywhere."""

    scan: Literal["portable", "triton"] | None = None  # Mamba's
    attention: Literal["portable", "flash", "cudnn"] | None = None  # plain causal attention in bf16
    masked_attention: Literal["portable", "flex"] | None = None  # with isolated documents or a window
    cpu: Literal["portable", "native"] | None = None  # a CPU's training step; `native` needs Linux and g++


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|mps|cuda(:\d{1,3})?", text.lower()):
        raise ValueError("auto, cpu, mps, cuda or cuda:N")
    return text.lower()


@dataclass(frozen=True, kw_only=True)
class Run:
    output: FilePath | None = None  # the run folder
    seed: Natural = 42  # of the initial weights and the order of the data
    tokenizer: Tokenizer | None = None  # by default one is trained, or the model's is taken
    model: Model | None = None  # a preset, a file, trained weights, or sizes
    init: Init = field(default_factory=Init)  # the initial weights
    take_over: TakeOver | None = None  # a checkpoint of transformers' Trainer to carry on from
    sources: dict[str, Source]  # the data, by name
    separators: Literal["eos", "bos_eos", "own"] = "eos"  # the tokens around each document
    isolate_documents: bool = False  # documents in one row do not see each other
    chat: Chat | None = None  # how samples become rows
    chunk_length: SeqLen | None = None  # tokens that stay together in the shuffle; the longest row
    tokens_per_step: Count | None = None  # the batch, a multiple of seq_len
    samples_per_step: Count | None = None  # the batch as a number of samples instead
    optimizer: Optimizer = field(default_factory=Optimizer)  # how weights are updated
    objective: Objective | None = None  # the loss that is minimised; by default next-token prediction
    z_loss: ZLoss | None = None  # keeps the logits small
    freeze: tuple[str, ...] = ()  # patterns of parameters that are not trained
    freeze_hf: tuple[str, ...] = ()  # parts of their names in transformers, likewise
    padding_id: Natural | None = None  # its row of the embedding learns nothing from being looked up
    lora: Lora | None = None  # adapters, trained in place of the weights
    lr: Schedule | None = None  # spans the whole run, for phases without their own
    phases: tuple[Phase, ...] = (Phase(),)  # trained one after another
    skip_steps: tuple[Steps, ...] = ()  # whose data is passed over
    guard: Guard = field(default_factory=Guard)  # against bad steps
    eval: Evaluation = field(default_factory=Evaluation)  # held-out loss
    checkpoint: Checkpointing = field(default_factory=Checkpointing)  # when to save
    export: Export = field(default_factory=Export)  # the models in final/ and phases/
    report: Reporting = field(default_factory=Reporting)  # copies of the metrics, and samples
    time_limit: Duration | None = None  # it saves and exits before this has passed
    device: Annotated[str, _device] | None = None  # by default the fastest
    parallel: Parallel | None = None  # the layout over devices
    precision: Literal["bf16", "fp32"] | None = None  # of products; weights stay in fp32
    compile: bool | None = None  # by default where it pays
    micro_batch: MicroBatch | None = None  # what one forward pass takes
    recompute: Recompute | None = None  # of activations, in the backward pass
    kernels: Kernels = field(default_factory=Kernels)  # which implementation computes what
    deterministic: bool = False  # bit-for-bit results on a GPU
    cache: FilePath | None = None  # the folder of token stores
    document: Document = field(default_factory=Document, compare=False, repr=False)  # for lines in messages
    plugins: Plugins = field(default=NO_PLUGINS, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not self.sources:
            raise Refusal("name at least one source.", "sources")
        if not self.phases:
            raise Refusal("give at least one phase, or leave the key out.", "phases")
        if self.tokens_per_step and self.samples_per_step:
            raise Refusal("give either this or `tokens_per_step`, not both.", "samples_per_step")
        names = [name.lower() for name in self.phase_names]  # they name folders, also on Windows
        for index, phase in enumerate(self.phases):
            key = f"phases.{index}"
            if names[index] in names[:index]:
                raise Refusal("another phase has this name. Rename one.", f"{key}.name")
            if len(self.phases) > 1 and not phase.has_budget:
                raise Refusal("each of several phases needs `tokens`, `steps` or `epochs`.", key)
            _check_mix(phase.mix, self.sources, f"{key}.mix")
            _check_mix(dict.fromkeys(phase.sources or (), 1.0) or None, self.sources, f"{key}.sources")
            if not self.samples_in(phase):
                self._check_batch(phase, key)
        _check_mix(self.eval.mix, self.eval.sources or self.sources, "eval.mix")

    @property
    def has_samples(self) -> bool:
        return any(source.has_samples for source in self.sources.values())

    @property
    def isolates(self) -> bool:
        """Whether some rows hold documents or samples that must not see each other."""
        counted = (self.sources[name] for name in self.sources_of(by_sample=True))
        return self.isolate_documents or self.has_samples or not all(source.has_tokens for source in counted)

    def samples_in(self, phase: Phase) -> int | None:
        """In each of its steps, if they are counted that way."""
        return phase.samples_per_step or (None if phase.tokens_per_step else self.samples_per_step)

    def sources_of(self, by_sample: bool) -> set[str]:
        """Of the phases whose steps are counted in samples, or of the others."""
        phases = (phase for phase in self.phases if bool(self.samples_in(phase)) == by_sample)
        return {name for phase in phases for name in phase.source_names or self.sources}

    @property
    def mesh(self) -> Mesh:
        return Mesh.of(self.parallel)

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
