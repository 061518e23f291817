"""The ways to stretch RoPE over rows that are longer than a model was made for."""

import math
from dataclasses import dataclass, fields
from typing import ClassVar, Literal

from lehr.errors import Refusal
from lehr.values import Count, NonNegative, Positive

# By kind: the keys that it needs, and those that it may have besides `factor`.
NEEDED_KEYS = {
    "linear": (),
    "llama3": ("original_context", "low_freq_factor", "high_freq_factor"),
    "yarn": ("original_context",),
    "longrope": ("original_context", "short_factor", "long_factor"),
}
OPTIONAL_KEYS = {
    "linear": (),
    "llama3": (),
    "yarn": (
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
        "query_growth",
    ),
    "longrope": ("attention_factor",),
}
USUAL_BETA_FAST = 32.0
USUAL_BETA_SLOW = 1.0


@dataclass(frozen=True)
class RopeScaling:
    """Frequencies are divided by `factor`: all of them, only the low ones, or each by a factor of its own."""

    shorthand: ClassVar[str] = "factor"

    factor: Positive = 1.0  # how many times longer the context becomes
    # `linear` divides all frequencies by `factor`, `llama3` and `yarn` the low ones; `longrope` has lists.
    kind: Literal["linear", "llama3", "yarn", "longrope"] = "linear"
    original_context: Count | None = None  # for all kinds but `linear`: the context length before the scaling
    # For `llama3`: a frequency with fewer turns than this in the original context is scaled in full.
    low_freq_factor: Positive | None = None
    # For `llama3`: a frequency with more turns than this in the original context is not scaled.
    high_freq_factor: Positive | None = None
    # For `yarn` and `longrope`: a factor on the turned queries and keys; by default it follows from `factor`.
    attention_factor: Positive | None = None
    # For `yarn`: a frequency with more turns than this in the original context is not scaled; usually 32.
    beta_fast: Positive | None = None
    # For `yarn`: a frequency with fewer turns than this in the original context is fully scaled; usually 1.
    beta_slow: Positive | None = None
    # For `yarn`: with `mscale_all_dim`, the default `attention_factor` is 1 + 0.1 x mscale x ln(factor),
    # divided by the same of `mscale_all_dim`.
    mscale: NonNegative | None = None
    # For `yarn`: see `mscale`. Neither has an effect without the other.
    mscale_all_dim: NonNegative | None = None
    # For `yarn`: whether the range between `beta_fast` and `beta_slow` ends on whole channels; usually true.
    truncate: bool | None = None
    # For `yarn`: queries grow by this x ln(1 + the whole original contexts before them), as in Ministral 3.
    query_growth: NonNegative | None = None
    # For `longrope`: what each frequency is divided by, in a document of up to `original_context` tokens.
    short_factor: tuple[Positive, ...] | None = None
    # For `longrope`: what each frequency is divided by, in a document of over `original_context` tokens.
    long_factor: tuple[Positive, ...] | None = None

    def __post_init__(self) -> None:
        for key in NEEDED_KEYS[self.kind]:
            if getattr(self, key) is None:
                raise Refusal(f"is needed with `kind: {self.kind}`. Add it.", key)
        for key in self._settings:
            kinds = [kind for kind in NEEDED_KEYS if key in NEEDED_KEYS[kind] + OPTIONAL_KEYS[kind]]
            if self.kind not in kinds:
                named = " or ".join(f"`kind: {kind}`" for kind in kinds)
                raise Refusal(f"has no effect without {named}. Remove it, or set the kind.", key)
        if (self.low_freq_factor or 0) >= (self.high_freq_factor or 1):
            raise Refusal("must be above low_freq_factor. Raise it.", "high_freq_factor")
        if (self.beta_fast or USUAL_BETA_FAST) < (self.beta_slow or USUAL_BETA_SLOW):
            raise Refusal("must not be below beta_slow. Raise it.", "beta_fast")
        if self.switch == 1:
            raise Refusal("must be above 1 with `kind: longrope`. Raise it.", "original_context")

    @property
    def _settings(self) -> dict[str, object]:
        """Those that are given, besides the factor and the kind."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.default is None}
        return {key: value for key, value in values.items() if value is not None}

    @property
    def switch(self) -> int | None:
        """The length past which a document has other frequencies, at all of its positions."""
        return self.original_context if self.kind == "longrope" else None

    @property
    def amplitude(self) -> float:
        """Of the cosines and sines."""
        if self.attention_factor:
            return self.attention_factor
        growth = math.log(max(1, self.factor))
        if self.switch:
            return math.sqrt(1 + growth / math.log(self.switch))
        if self.mscale and self.mscale_all_dim:
            return (1 + 0.1 * self.mscale * growth) / (1 + 0.1 * self.mscale_all_dim * growth)
        return 1 + 0.1 * growth if self.kind == "yarn" else 1.0

    def check(self, base: float, channels: int) -> None:
        """Against the RoPE that it stretches."""
        if self.kind == "yarn" and base <= 1:
            raise Refusal("must be above 1 with `kind: yarn`. Raise it.", "rope_base")
        for key in ("short_factor", "long_factor"):
            factors = getattr(self, key)
            if factors is not None and len(factors) != channels // 2:
                problem = (
                    f"`{key}` has {len(factors)} numbers, and RoPE turns {channels // 2} pairs of channels."
                )
                raise Refusal(f"{problem} Give one for each pair.", "rope_scaling")

    def __str__(self) -> str:
        if self.kind == "linear":
            return f"{self.factor:g}"
        options = [
            f"{key} {value}" for key, value in self._settings.items() if key in OPTIONAL_KEYS[self.kind]
        ]
        return ", ".join([f"{self.kind} by {self.factor:g}", *options])
