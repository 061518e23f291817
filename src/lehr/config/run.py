"""The run file as one tree of frozen dataclasses. None means that lehr chooses; see `lehr.resolve`.

Every section can be imported from here.
"""

import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Annotated, ClassVar, Literal

from lehr.config.chat import Chat
from lehr.config.document import Document
from lehr.config.mesh import Mesh, Parallel
from lehr.config.model import Model
from lehr.config.objective import METHODS, Objective
from lehr.config.optimizer import Lora, Optimizer, OptimizerName, Rule, ZLoss  # noqa: F401
from lehr.config.reward import Reward
from lehr.config.schedule import Schedule
from lehr.config.sources import MIN_TRAINED_VOCABULARY, Format, Source, Tokenizer  # noqa: F401
from lehr.config.start import Init, TakeOver
from lehr.errors import Refusal, suggest
from lehr.plugins import NO_PLUGINS, Plugins
from lehr.values import (
    BelowOne,
    Count,
    Duration,
    Factor,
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
Precision = Literal["fp32", "bf16", "fp16", "fp8"]
ProductType = Literal["fp32", "bf16", "fp16"]
HOLDOUT_BUCKETS = 10_000
USUAL_HOLDOUT = 0.01
MAX_ENTRIES = 10_000  # phases, or sources
# A step's rows are listed by every process, and each holds the tokens of its share of them.
MAX_STEP_ROWS = 2**20
MAX_STEP_TOKENS = 2**28


@dataclass(frozen=True)
class Export:
    shorthand: ClassVar[str] = "dtype"

    # The type of the exported weights; by default fp32, or bf16 for a run on NF4 with over 2B parameters.
    dtype: Literal["fp32", "bf16", "fp16"] | None = None
    shard_bytes: Count = 5_000_000_000  # the most bytes in one file of exported weights


@dataclass(frozen=True)
class Phase:
    name: Name | None = None  # the phase's name, and that of its model in phases/
    tokens: Count | None = None  # a budget in tokens; the smallest of `tokens`, `steps` and `epochs` counts
    steps: Count | None = None  # a budget in optimizer steps
    epochs: Positive | None = None  # a budget in epochs of the source that ends first
    seq_len: SeqLen | None = None  # the sequence length: tokens in a row
    tokens_per_step: Count | None = None  # this phase's batch size in tokens, in place of the run's
    # Each source's share of the tokens; by default by the sources' sizes.
    mix: dict[str, NonNegative] | None = None
    lr: Schedule | None = None  # a learning rate schedule over this phase
    reset_optimizer: bool = False  # whether the phase starts with fresh optimizer state
    samples_per_step: Count | None = None  # this phase's batch size in samples, in place of `tokens_per_step`
    # The only sources of this phase, mixed by their sizes; in place of `mix`.
    sources: tuple[str, ...] | None = None
    round_epochs: Literal["up", "down"] = "up"  # whether the short step that ends an epoch of samples counts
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

    enabled: bool = True  # whether the run is evaluated; `eval: off` also holds nothing out
    every: Count | None = None  # steps between evaluations
    tokens: Count | None = None  # tokens that are scored in each evaluation
    holdout: BelowOne | None = None  # the share of each source that is never trained on
    sources: dict[str, Source] = field(default_factory=dict)  # validation sets, in place of a holdout
    # Each source's weight in the overall held-out loss; by default the first phase's mix.
    mix: dict[str, NonNegative] | None = None
    choices: dict[str, Source] = field(default_factory=dict)  # files of multiple-choice questions
    # Tasks that the model answers greedily, for a reward to score; by default a GRPO phase's held-out ones.
    answers: dict[str, Source] = field(default_factory=dict)
    reward: Reward | None = None  # what scores an evaluation's answers; by default GRPO's, or else `exact`
    max_tokens: Count | None = None  # the most tokens in an evaluation's answer; by default GRPO's, or 256
    # The most tasks of each set in an evaluation, evenly spaced; by default all, but 256 of a holdout.
    max_tasks: Count | None = None

    def __post_init__(self) -> None:
        if self.holdout is not None and self.sources and self.enabled:
            raise Refusal("give either `holdout` or `sources`, not both.", "holdout")
        for name, source in self.choices.items():
            if not source.path or source != Source(
                source.path, format=source.format, encoding=source.encoding
            ):
                raise Refusal("questions take only `path`, `format` and `encoding`.", f"choices.{name}")
        for name, source in self.answers.items():
            if source.kind not in (None, "tasks") or source.has_tokens:
                raise Refusal("must be records with a `prompt`. Remove its `kind`.", f"answers.{name}")
            source.refuse_keys(("shuffle", "repeat", "seed"), "has no effect here", f"answers.{name}")
        buckets = exact(self.holdout or 0.0) * HOLDOUT_BUCKETS
        if self.holdout is not None and (buckets.denominator != 1 or not (buckets or not self.enabled)):
            raise Refusal("expected a multiple of 0.01% above 0. For none, write `eval: off`.", "holdout")

    @property
    def holdout_buckets(self) -> int:
        """Documents whose hash bucket is below this are held out."""
        usual = USUAL_HOLDOUT if self.enabled and not self.sources else 0.0
        return int(exact(self.holdout or usual) * HOLDOUT_BUCKETS)


@dataclass(frozen=True)
class Checkpointing:
    # The steps or the time between checkpoints.
    every: Interval = Duration(600)  # noqa: RUF009, frozen
    keep: Count = 3  # how many of the newest checkpoints are kept
    background: bool = True  # whether training goes on while a checkpoint is written
    # Whether a checkpoint has the frozen weights too, and so needs no base model; by default it has not.
    self_contained: bool | None = None


@dataclass(frozen=True)
class Guard:
    skip_spikes: bool = False  # whether a loss spike's update is skipped, as a non-finite one always is
    patience: Count = 10  # skipped steps in a row that end the run
    # How long a reward may take for one answer.
    reward_timeout: Duration = Duration(20)  # noqa: RUF009, frozen
    # What a reward counts as when it raises, hangs or gives no number; by default the run saves and stops.
    failed_reward: Factor | None = None
    # Whether a plugin's reward runs in a process of its own; by default unless it is passed in Python.
    isolate_rewards: bool | None = None


@dataclass(frozen=True)
class Reporting:
    tensorboard: bool = True  # whether TensorBoard's event files are written
    wandb: str | None = None  # a Weights & Biases project to log to
    prompts: tuple[str, ...] = ()  # texts that the model continues at each evaluation, for the report
    sample_tokens: Natural = 32  # tokens that are generated for each of the report's prompts; 0 for none


@dataclass(frozen=True)
class Kernels:
    """Which implementation computes what. `portable` runs everywhere."""

    scan: Literal["portable", "triton"] | None = None  # the kernel of Mamba's scan
    # The kernel of plain causal attention in bf16.
    attention: Literal["portable", "flash", "cudnn"] | None = None
    # The kernel of attention with isolated documents or a sliding window.
    masked_attention: Literal["portable", "flex"] | None = None
    # The kernels of a CPU's training step; `native` needs Linux and g++.
    cpu: Literal["portable", "native"] | None = None
    # With `shared`, a CPU's native kernels compute the tokens with which several samples begin only once.
    prefixes: Literal["portable", "shared"] | None = None
    # Gated DeltaNet's kernels: `native` goes with `cpu: native`; `fla` is flash-linear-attention on a GPU.
    deltanet: Literal["portable", "native", "fla"] | None = None
    # The kernel of Muon's Newton-Schulz steps in a dense model; `native` goes with `cpu: native`.
    muon: Literal["portable", "native"] | None = None
    # With `aligned`, a GPU's head pads an odd vocabulary, and a large table gets larger chunks of logits.
    head: Literal["portable", "aligned"] | None = None
    # With `bucketed`, a compiled step of `samples_per_step` is filled up to one of few numbers of rows.
    shapes: Literal["portable", "bucketed"] | None = None
    # With `tf32`, a GPU's tensor cores take a step's products in fp32, such as those of DeltaNet.
    fp32_products: Literal["portable", "tf32"] | None = None
    # With `joined`, a step has one product for q, k and v, and one for gate and up.
    projections: Literal["portable", "joined"] | None = None
    # The type of the residual stream in a step in bf16, and of the tables that FSDP gathers; else fp32.
    residual: Literal["portable", "bf16"] | None = None
    # With `once`, the blocks' matrices are cast to 16 bits once a step, and not in each micro-batch.
    casts: Literal["portable", "once"] | None = None


def product_type(precision: Precision) -> ProductType:
    """That of the products' results, and of all operands but those that `fp8` narrows further."""
    return "bf16" if precision == "fp8" else precision


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|mps|cuda(:\d{1,3})?", text.lower()):
        raise ValueError("auto, cpu, mps, cuda or cuda:N")
    return text.lower()


@dataclass(frozen=True, kw_only=True)
class Run:
    output: FilePath | None = None  # the run folder
    seed: Natural = 42  # the seed of the initial weights, the order of the data and dropout
    tokenizer: Tokenizer | None = None  # the tokenizer; by default one is trained, or the model's is taken
    model: Model | None = None  # the model: a preset, a file, trained weights, sizes, or a plugin's module
    init: Init = field(default_factory=Init)  # how the initial weights are drawn
    take_over: TakeOver | None = None  # a checkpoint of transformers' Trainer to carry on from
    sources: dict[str, Source]  # the training data, by name
    separators: Literal["eos", "bos_eos", "own"] = "eos"  # the special tokens around each document
    isolate_documents: bool = False  # whether documents in one row are kept from seeing each other
    chat: Chat | None = None  # how chats and instructions become rows, for supervised fine-tuning (SFT)
    # Tokens that stay together in the shuffle; by default the longest `seq_len`.
    chunk_length: SeqLen | None = None
    tokens_per_step: Count | None = None  # the global batch size in tokens, a multiple of `seq_len`
    samples_per_step: Count | None = None  # the global batch size in samples, in place of `tokens_per_step`
    # The optimizer, with weight decay and gradient clipping.
    optimizer: Optimizer = field(default_factory=Optimizer)
    objective: Objective | None = None  # the loss that is minimised; by default next-token prediction
    z_loss: ZLoss | None = None  # an extra loss that keeps the logits small
    freeze: tuple[str, ...] = ()  # patterns of parameters that are not trained
    # Parameters that are not trained, by parts of their names in transformers.
    freeze_hf: tuple[str, ...] = ()
    # A token whose row of the embedding learns nothing from being looked up.
    padding_id: Natural | None = None
    lora: Lora | None = None  # low-rank adapters (LoRA), trained in place of the weights
    lr: Schedule | None = None  # the learning rate schedule over the whole run, for phases without their own
    phases: tuple[Phase, ...] = (Phase(),)  # the parts of the run, which are trained one after another
    skip_steps: tuple[Steps, ...] = ()  # steps that are not trained, and whose data is passed over
    guard: Guard = field(default_factory=Guard)  # what is done about loss spikes, bad steps and rewards
    eval: Evaluation = field(default_factory=Evaluation)  # evaluation of the held-out (validation) loss
    # When checkpoints are saved, and how many stay.
    checkpoint: Checkpointing = field(default_factory=Checkpointing)
    export: Export = field(default_factory=Export)  # how the models in final/ and phases/ are written
    # Where the metrics are logged, and the report's samples.
    report: Reporting = field(default_factory=Reporting)
    time_limit: Duration | None = None  # the run saves and exits before this time has passed
    device: Annotated[str, _device] | None = None  # the device to train on; by default the fastest
    parallel: Parallel | None = None  # the layout over devices: DDP, FSDP, tensor, pipeline and context
    # `bf16` and `fp16` are mixed precision: trained weights stay in fp32. `fp16` has dynamic loss scaling.
    # `fp8` is `bf16` with the products of wide matrices in 8 bits, and needs torchao.
    precision: Precision | None = None
    compile: bool | None = None  # whether blocks go through `torch.compile`; by default where it pays
    # The size of a micro-batch on one device; gradient accumulation makes up the batch.
    micro_batch: MicroBatch | None = None
    recompute: Recompute | None = None  # activation (gradient) checkpointing, which saves memory
    kernels: Kernels = field(default_factory=Kernels)  # which kernel computes each fast path
    deterministic: bool = False  # whether a GPU gives bit-for-bit results, at some cost in speed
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
        for key, entries in (("phases", self.phases), ("sources", self.sources)):
            if len(entries) > MAX_ENTRIES:
                raise Refusal(f"{len(entries):,} are past the limit of {MAX_ENTRIES:,}. Join some.", key)
        names = set()
        for index, (name, phase) in enumerate(zip(self.phase_names, self.phases, strict=True)):
            key = f"phases.{index}"
            if name.lower() in names:  # they name folders, also on Windows
                raise Refusal("another phase has this name. Rename one.", f"{key}.name")
            names.add(name.lower())
            if len(self.phases) > 1 and not phase.has_budget:
                raise Refusal("each of several phases needs `tokens`, `steps` or `epochs`.", key)
            _check_mix(phase.mix, self.sources, f"{key}.mix")
            _check_mix(dict.fromkeys(phase.sources or (), 1.0) or None, self.sources, f"{key}.sources")
            self._check_batch(phase, key)
        _check_mix(self.eval.mix, self.eval.sources or self.sources, "eval.mix")

    @cached_property
    def has_samples(self) -> bool:
        return any(source.has_samples for source in self.sources.values())

    @cached_property
    def isolates(self) -> bool:
        """Whether some rows hold documents or samples that must not see each other."""
        counted = (self.sources[name] for name in self.sources_of(by_sample=True))
        return self.isolate_documents or self.has_samples or not all(source.has_tokens for source in counted)

    def objective_of(self, phase: Phase) -> Objective:
        return phase.objective or self.objective or Objective()

    def method_of(self, phase: Phase) -> str | None:
        """The name of its objective, unless that is a plugin's."""
        return self.objective_of(phase).method(self.plugins)

    @cached_property
    def sampling_phases(self) -> dict[str, Phase]:
        """Those that train on the model's own answers, by name."""
        named = zip(self.phase_names, self.phases, strict=True)
        return {name: phase for name, phase in named if self.objective_of(phase).group}

    @property
    def rewards(self) -> dict[str, Reward]:
        """All that it names, by their keys."""
        objectives = {f"phases.{index}.objective": phase.objective for index, phase in enumerate(self.phases)}
        sections = {"objective": self.objective, **objectives, "eval": self.eval}
        return {f"{key}.reward": each.reward for key, each in sections.items() if each and each.reward}

    def evaluated_by(self, objective: Objective) -> Objective:
        """With the `reward` and `max_tokens` of an evaluation in its phase; none where nothing sets them.

        Other phases take those of the run's first that has a reward, so that the curve is one measure.
        """
        rewarded = objective if objective.reward else self._first_rewarded
        own = self.eval
        return Objective(
            reward=own.reward or rewarded.reward, max_tokens=own.max_tokens or rewarded.max_tokens
        )

    @cached_property
    def _first_rewarded(self) -> Objective:
        return next((each for each in map(self.objective_of, self.phases) if each.reward), Objective())

    def learns_from_feedback(self, phase: Phase) -> bool:
        """From preferences or rewards, by one of lehr's own objectives: only those have their own keys."""
        objective = self.objective_of(phase)
        return bool(objective.method_keys) and "text" not in METHODS[objective.name].data

    @cached_property
    def scheduled_steps(self) -> int:
        """Those that the top-level `lr` spans. It is over when the closing phases of feedback begin."""
        closing = takewhile(
            lambda phase: phase.lr and self.learns_from_feedback(phase), reversed(self.phases)
        )
        return sum(phase.steps or 0 for phase in self.phases) - sum(phase.steps or 0 for phase in closing)

    def samples_in(self, phase: Phase) -> int | None:
        """In each of its steps, if they are counted that way."""
        return phase.samples_per_step or (None if phase.tokens_per_step else self.samples_per_step)

    def sources_of(self, by_sample: bool) -> frozenset[str]:
        """Of the phases whose steps are counted in samples, or of the others."""
        return self._sources_by_counting[by_sample]

    @cached_property
    def _sources_by_counting(self) -> dict[bool, frozenset[str]]:
        names: dict[bool, set[str]] = {False: set(), True: set()}
        for phase in self.phases:
            names[bool(self.samples_in(phase))].update(phase.source_names or self.sources)
        return {by_sample: frozenset(found) for by_sample, found in names.items()}

    @property
    def product_type(self) -> ProductType:
        return product_type(self.precision or "fp32")

    @property
    def mesh(self) -> Mesh:
        return Mesh.of(self.parallel)

    @property
    def phase_names(self) -> list[str]:
        return [phase.name or (f"phase-{n + 1}" if n else "main") for n, phase in enumerate(self.phases)]

    def _check_batch(self, phase: Phase, key: str) -> None:
        if samples := self.samples_in(phase):
            if samples > MAX_STEP_ROWS:
                problem = (
                    f"{samples:,} are past the limit of {MAX_STEP_ROWS:,} samples in one step. Lower it."
                )
                raise Refusal(
                    problem, f"{key}.samples_per_step" if phase.samples_per_step else "samples_per_step"
                )
            return
        tokens = phase.tokens_per_step or self.tokens_per_step or 0
        batch_key = f"{key}.tokens_per_step" if phase.tokens_per_step else "tokens_per_step"
        if tokens > MAX_STEP_TOKENS or (phase.seq_len and tokens // phase.seq_len > MAX_STEP_ROWS):
            raise Refusal(
                f"{tokens:,} tokens are past the limit of {MAX_STEP_TOKENS:,} tokens or "
                f"{MAX_STEP_ROWS:,} rows in one step. Lower it. A phase's budget is `{key}.tokens`.",
                batch_key,
            )
        if phase.seq_len and tokens % phase.seq_len:
            raise Refusal(
                f"a step is whole rows, but {tokens} tokens are no multiple of seq_len {phase.seq_len}. "
                f"Use {max(1, round(tokens / phase.seq_len)) * phase.seq_len}.",
                batch_key,
            )


def _check_mix(mix: dict[str, float] | None, sources: dict[str, Source], key: str) -> None:
    for name in mix or ():
        if name not in sources:
            raise Refusal(f"no source has this name. {suggest(name, sources)}", f"{key}.{name}")
    if mix is not None and not any(mix.values()):
        raise Refusal("at least one weight must be above 0.", key)
