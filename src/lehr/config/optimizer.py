"""The run file's sections on how weights are updated."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from lehr.errors import Refusal
from lehr.values import BelowOne, CodeName, Natural, NonNegative, Option, Positive, whole_number

_BUILT_IN = ("muon", "adamw", "sgd")
OptimizerName = Annotated[str, CodeName(_BUILT_IN)]
FrozenType = Literal["fp32", "bf16", "fp16", "nf4"]
_MUON_KEYS = ("momentum", "momentum_warmup", "muon_scaling")


class _Usual(str):
    """A default that can be told from the same word written out."""


@dataclass(frozen=True)
class Rule:
    """Settings for the parameters whose names match a glob. Later rules win."""

    match: str  # globs of the names of the parameters in this group, with | between them
    name: OptimizerName | None = None  # the optimizer of the matched parameters
    multiple: NonNegative | None = None  # the group's learning rate, as a multiple of the base learning rate
    weight_decay: NonNegative | None = None  # the weight decay of the matched parameters
    join: bool | None = None  # whether Muon takes the matched matrices of each layer as one matrix
    transpose: bool | None = None  # whether Muon's scaling takes a matrix's outputs for its inputs


@dataclass(frozen=True)
class Optimizer:
    shorthand: ClassVar[str] = "name"

    # The optimizer; `muon` leaves all but the blocks' matrices to AdamW.
    name: OptimizerName = _Usual("muon")  # noqa: RUF009, a str
    weight_decay: NonNegative | None = None  # the weight decay of matrices; norms and biases do not decay
    clip: NonNegative = 1.0  # gradient clipping: the largest global gradient norm; 0 for none
    betas: tuple[BelowOne, ...] | None = None  # AdamW's two betas
    eps: Positive = 1e-8  # AdamW's epsilon
    momentum: BelowOne | None = None  # the momentum of Muon, or else of a plugin's optimizer
    momentum_warmup: Natural | None = None  # steps over which Muon's momentum rises from two thirds of it
    # Muon's factor on a matrix's learning rate, by the matrix's shape.
    muon_scaling: Literal["aspect", "match_adamw", "none"] | None = None
    # Multiples of the base learning rate by role; `output` is for the matrices that end a layer, and
    # `bigram` for the bigram table.
    multiples: dict[str, NonNegative] = field(default_factory=dict)
    rules: tuple[Rule, ...] = ()  # parameter groups: settings by the parameters' names; later ones win
    no_decay: tuple[str, ...] | None = None  # globs of the parameters without weight decay, in place of roles
    options: dict[str, Option] | None = None  # further arguments for a plugin's optimizer
    state: Literal["fp32", "8bit"] | None = None  # the type of the optimizer's state; by default fp32
    offload: bool | None = None  # whether the optimizer's state is kept in main memory (CPU offload)
    table_decay: NonNegative | None = None  # the weight decay of the embedding and the head, if it differs

    def __post_init__(self) -> None:
        if self.betas is not None and len(self.betas) != 2:
            raise Refusal("expected two numbers, like [0.9, 0.95].", "betas")
        if self.betas and self.name == "sgd" and not any(rule.name for rule in self.rules):
            raise Refusal("has no effect without AdamW. Remove it.", "betas")
        may_be_a_plugin = not self.names <= set(_BUILT_IN)  # which gets `momentum` as an argument
        for name in _MUON_KEYS:
            is_read = self.uses_muon or (name == "momentum" and may_be_a_plugin)
            if getattr(self, name) is not None and not is_read:
                raise Refusal("has no effect without Muon. Remove it.", name)

    @property
    def is_left_open(self) -> bool:
        """Whether nothing says which optimizer it is."""
        has_muon_rule = any(rule.join is not None or rule.transpose is not None for rule in self.rules)
        has_muon_key = any(getattr(self, key) is not None for key in _MUON_KEYS)
        return isinstance(self.name, _Usual) and not (has_muon_rule or has_muon_key)

    @property
    def names(self) -> set[str]:
        """Of all the optimizers that it names."""
        return {self.name, *(rule.name for rule in self.rules if rule.name)}

    @property
    def uses_muon(self) -> bool:
        return "muon" in self.names


@dataclass(frozen=True)
class ZLoss:
    """Adds weight x z² for each target, where z is the log-sum-exp of its logits."""

    shorthand: ClassVar[str] = "weight"

    weight: Positive  # the factor on the square of each target's log-sum-exp
    shifted: bool = False  # whether the log-sum-exp is taken less the largest logit, as in nanotron


@dataclass(frozen=True)
class Lora:
    shorthand: ClassVar[str] = "rank"

    rank: Annotated[int, whole_number(1, 4096)] = 16  # the rank of each adapter
    alpha: Positive | None = None  # an adapter's product is scaled by alpha / rank; by default twice the rank
    targets: tuple[str, ...] = ()  # patterns of the matrices that get an adapter; by default the blocks'
    train: tuple[str, ...] | None = None  # patterns of parameters that are trained whole beside the adapters
    # The type of the frozen matrices; by default as they are stored, or `nf4` (QLoRA) where only that fits.
    base: FrozenType | None = None
    # The type of a frozen embedding and head; by default that of `base`, or with `nf4` as they are stored.
    tables: Literal["fp32", "bf16", "fp16"] | None = None
    # Patterns of matrices that `nf4` leaves in the type of `tables`; by default those that a 4-bit base did.
    unquantized: tuple[str, ...] | None = None

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0
