"""Attention."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from lehr.errors import Refusal
from lehr.spec.norm import NormSpec
from lehr.spec.parameters import Parameters, linear, within
from lehr.values import Count, Positive


@dataclass(frozen=True)
class RopeScaling:
    """Frequencies are divided by `factor`: all of them or, as in Llama 3, only the low ones."""

    shorthand: ClassVar[str] = "factor"

    factor: Positive = 1.0  # what frequencies are divided by
    kind: Literal["linear", "llama3"] = "linear"  # all of them, or only the low ones
    original_context: Count | None = None  # Llama 3's setting
    low_freq_factor: Positive | None = None  # likewise
    high_freq_factor: Positive | None = None  # likewise

    def __post_init__(self) -> None:
        for key in ("original_context", "low_freq_factor", "high_freq_factor"):
            if (getattr(self, key) is None) == (self.kind == "llama3"):
                raise Refusal("is needed with `kind: llama3`, and has no effect without it.", key)
        if (self.low_freq_factor or 0) >= (self.high_freq_factor or 1):
            raise Refusal("must be above low_freq_factor. Raise it.", "high_freq_factor")

    def __str__(self) -> str:
        return f"{self.factor:g}" if self.kind == "linear" else f"{self.kind} by {self.factor:g}"


@dataclass(frozen=True)
class AttentionSpec:
    kind: ClassVar[str] = "attention"

    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: bool = False
    rope_base: float | None = 10_000.0  # None for no positions
    rope_scaling: RopeScaling = RopeScaling()
    window: int | None = None  # the most tokens that a query sees to one side, itself included
    causal: bool = True
    bias: bool = False
    out_bias: bool = False
    dropout: float = 0.0
    gate: bool = False  # a sigmoid of the input scales each channel of the heads' output
    rope_share: float = 1.0  # of a head's channels, from the first on

    @property
    def rope_dim(self) -> int:
        return int(self.head_dim * self.rope_share)

    def check(self, width: int) -> None:
        if width % self.heads:
            raise Refusal(f"{self.heads} heads do not divide hidden_size {width}.", "heads")
        if self.heads % self.kv_heads:
            raise Refusal(f"{self.kv_heads} kv_heads do not divide {self.heads} heads.", "kv_heads")
        if self.rope_base and self.head_dim % 2:
            raise Refusal(f"rotary positions need an even head_dim, not {self.head_dim}.", "head_dim")
        if self.rope_base and (self.rope_dim % 2 or not self.rope_dim):
            problem = f"this is {self.rope_dim} of a head's {self.head_dim} channels."
            raise Refusal(f"{problem} Choose a share that makes an even number above 0.", "rope_share")

    def parameters(self, width: int) -> Parameters:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        found = linear("q", width, queries, self.bias) | linear("k", width, keys, self.bias)
        found |= linear("v", width, keys, self.bias) | linear("out", queries, width, self.out_bias)
        found |= linear("gate", width, queries, self.bias) if self.gate else {}
        for name in ("q_norm", "k_norm") if self.qk_norm else ():
            found |= within(name, NormSpec().parameters(self.head_dim))
        return found

    def flops_per_token(self, width: int, seq_len: int) -> int:
        """Besides its matrices, and counted as if unmasked."""
        return 12 * self.heads * self.head_dim * seq_len

    def independent_parts(self, width: int) -> tuple[int, str]:
        """Those that mix positions without regard to each other, and so can lie on different devices."""
        return self.heads, "heads"
