"""The run file's sections on how weights are updated."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal, cast

from lehr.errors import Refusal
from lehr.values import BelowOne, Natural, NonNegative, Positive, whole_number

OptimizerName = Literal["muon", "adamw", "sgd"]
_MUON_KEYS = ("momentum", "momentum_warmup", "muon_scaling")


class _Usual(str):
    """A default that can be told from the same word written out."""


@dataclass(frozen=True)
class Rule:
    """Settings for the parameters whose names match a glob. Later rules win."""

    match: str  # globs, with | between them
    name: OptimizerName | None = None  # their optimizer
    multiple: NonNegative | None = None  # of the base rate
    weight_decay: NonNegative | None = None  # their decay
    join: bool | None = None  # Muon takes those of one mixer or feed-forward part as one matrix
    transpose: bool | None = None  # Muon's scaling takes a matrix's outputs for its inputs


@dataclass(frozen=True)
class Optimizer:
    shorthand: ClassVar[str] = "name"

    # `muon` takes AdamW for all but the blocks' matrices.
    name: OptimizerName = cast(OptimizerName, _Usual("muon"))  # noqa: RUF009, a str
    weight_decay: NonNegative | None = None  # of matrices; norm gains never decay
    clip: NonNegative = 1.0  # the largest global gradient norm; 0 for none
    betas: tuple[BelowOne, ...] | None = None  # AdamW's
    eps: Positive = 1e-8  # AdamW's
    momentum: BelowOne | None = None  # Muon's
    momentum_warmup: Natural | None = None  # steps over which it rises from two thirds of its value
    # The factor on a matrix's rate, by its shape.
    muon_scaling: Literal["aspect", "match_adamw", "none"] | None = None
    # Of the base rate, by role. `output` is for the `hidden` matrices that end a mixer or feed-forward part.
    multiples: dict[str, NonNegative] = field(default_factory=dict)
    rules: tuple[Rule, ...] = ()  # settings by name; later ones win
    no_decay: tuple[str, ...] | None = None  # globs of the parameters that do not decay, in place of roles

    def __post_init__(self) -> None:
        if self.betas is not None and len(self.betas) != 2:
            raise Refusal("expected two numbers, like [0.9, 0.95].", "betas")
        if self.betas and self.name == "sgd" and not any(rule.name for rule in self.rules):
            raise Refusal("has no effect without AdamW. Remove it.", "betas")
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
class ZLoss:
    """Adds weight x z² for each target, where z is the log-sum-exp of its logits."""

    shorthand: ClassVar[str] = "weight"

    weight: Positive  # on the square of each target's log-sum-exp
    shifted: bool = False  # that is taken less the largest logit, as in nanotron


@dataclass(frozen=True)
class Lora:
    shorthand: ClassVar[str] = "rank"

    rank: Annotated[int, whole_number(1, 4096)] = 16  # of each adapter
    alpha: Positive | None = None  # by default twice the rank
    targets: tuple[str, ...] = ()  # patterns of the matrices that get an adapter; by default the blocks'
    train: tuple[str, ...] | None = None  # patterns of parameters that are trained whole

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0
