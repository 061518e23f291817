"""The run file's section on what is minimised, and what each of lehr's own objectives takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, ClassVar, Literal

from lehr.config.optimizer import FrozenType
from lehr.config.reward import Reward
from lehr.plugins import Plugins
from lehr.spec.model import ModelSpec
from lehr.values import (
    BelowOne,
    CodeName,
    Count,
    Factor,
    NonNegative,
    Option,
    Positive,
    Reference,
    Share,
    number,
)

NEXT_TOKEN = "next_token"

BelowHalf = Annotated[float, number("a number from 0 to below 0.5", lambda value: 0 <= value < 0.5)]


@dataclass(frozen=True)
class Method:
    """One of lehr's own objectives."""

    data: tuple[str, ...]  # the kinds of source that it learns from; `text` stands for token ids too
    defaults: Mapping[str, Any] = field(default_factory=dict)  # its own keys; None where there is no default
    rows_together: int = 1  # so many neighbouring rows always share a micro-batch


METHODS: dict[str, Method] = {
    NEXT_TOKEN: Method(("text", "samples")),
    "dpo": Method(
        ("pairs",),
        {"beta": 0.1, "variant": "sigmoid", "label_smoothing": 0.0, "sft_weight": 0.0},
        rows_together=2,
    ),
    "orpo": Method(("pairs",), {"beta": 0.1, "learn_prompts": True}, rows_together=2),
    "simpo": Method(
        ("pairs",), {"beta": 2.0, "gamma": 0.5, "label_smoothing": 0.0, "sft_weight": 0.0}, rows_together=2
    ),
    "kto": Method(("labelled", "pairs"), {"beta": 0.1, "desirable_weight": 1.0, "undesirable_weight": 1.0}),
    "distill": Method(
        ("text", "samples", "tasks"),
        dict.fromkeys(("teacher", "teacher_base", "on_policy", "divergence", "group", "max_tokens"))
        | {"temperature": 1.0, "cross_entropy": 0.0},
    ),
    "grpo": Method(
        ("tasks",),
        {
            "reward": Reward("exact"),
            "group": 8,
            "max_tokens": 256,
            "temperature": 1.0,
            "scale_advantages": False,
            "drop_cut_off": False,
            "updates": 1,
            "clip_low": 0.2,
            "clip_high": 0.28,
            "kl": 0.0,
        },
    ),
}


@dataclass(frozen=True)
class Term:
    shorthand: ClassVar[str] = "weight"

    weight: Factor = 1.0  # the factor on this term in the loss; at 0 it is only logged
    options: dict[str, Option] | None = None  # further arguments for the plugin that computes the term


@dataclass(frozen=True)
class Objective:
    shorthand: ClassVar[str] = "name"

    # The objective; `next_token` is the cross-entropy of each target.
    name: Annotated[str, CodeName(tuple(METHODS))] = NEXT_TOKEN
    options: dict[str, Option] | None = None  # arguments for a plugin's objective
    terms: dict[str, Term] | None = None  # extra loss terms, each under the name of its plugin

    beta: Positive | None = None  # the strength of a preference; by default 0.1, and 2 for SimPO
    # DPO's loss; by default `sigmoid`. `sigmoid_norm` and `ipo` divide by an answer's length.
    variant: Literal["sigmoid", "sigmoid_norm", "ipo", "hinge"] | None = None
    # For DPO and SimPO, the share of pairs that are taken to be the wrong way round; by default 0.
    label_smoothing: BelowHalf | None = None
    # For DPO and SimPO, the factor on the chosen answers' cross-entropy, which is added; by default 0.
    sft_weight: NonNegative | None = None
    gamma: NonNegative | None = None  # the margin that SimPO asks for; by default 0.5
    learn_prompts: bool | None = None  # whether ORPO imitates the prompts too; by default it does
    desirable_weight: Positive | None = None  # KTO's factor on a desirable answer's loss; by default 1
    undesirable_weight: Positive | None = None  # KTO's factor on an undesirable answer's loss; by default 1

    teacher: Reference | None = None  # the model that is distilled, or the name of an earlier phase
    # The type of the teacher's matrices; by default the run's precision.
    teacher_base: FrozenType | None = None
    on_policy: bool | None = None  # whether a student is taught on its own answers; by default only on tasks
    teacher_spec: ModelSpec | None = field(default=None, compare=False, repr=False)  # while it is needed
    # Which KL divergence a student minimises; by default `forward`, and `reverse` on its own answers.
    divergence: Literal["forward", "reverse"] | None = None
    cross_entropy: Share | None = None  # the share of a student's loss that imitates the data; by default 0

    temperature: Positive | None = None  # the temperature of sampling or of distillation; by default 1

    reward: Reward | None = None  # what scores an answer; by default `exact`

    group: Count | None = None  # answers that are sampled for each prompt; by default 8, and 1 for a student
    max_tokens: Count | None = None  # the most tokens in a sampled answer; by default 256
    scale_advantages: bool | None = None  # whether GRPO divides by the deviation of a group's rewards
    drop_cut_off: bool | None = None  # whether GRPO leaves the answers that did not end out of its loss
    updates: Count | None = None  # GRPO's updates of the weights on each step's answers; by default 1
    # With several `updates`, the share by which a token's probability may fall in a step; by default 0.2.
    clip_low: BelowOne | None = None
    # With several `updates`, the share by which a token's probability may rise in a step; by default 0.28.
    clip_high: NonNegative | None = None
    # GRPO's factor on the KL divergence from the model that the phase began with; by default 0.
    kl: NonNegative | None = None

    def method(self, plugins: Plugins) -> str | None:
        """Its name, if it is one of lehr's own. A plugin keeps a name that lehr has taken up since."""
        is_own = self.name == NEXT_TOKEN or (self.name in METHODS and self.name not in plugins)
        return self.name if is_own else None

    @property
    def method_keys(self) -> list[str]:
        """Those that are set, of the keys that belong to some of lehr's own objectives."""
        names = (
            key.name for key in fields(self) if key.compare and key.name not in ("name", "options", "terms")
        )
        return [name for name in names if getattr(self, name) is not None]

    @property
    def rows_per_sample(self) -> int:
        """Of one of lehr's own, once it is resolved: a pair's two, or the answers to a prompt."""
        return self.group or METHODS[self.name].rows_together
