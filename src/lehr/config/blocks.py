"""The parts of a block, each with nothing left open, and the parameters that each one has."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from lehr.config.values import Count, Positive
from lehr.errors import Refusal

# What a parameter does decides its optimizer, rate and decay. A tied table is the head.
Role = Literal["hidden", "embedding", "head", "norm", "bias", "state", "adapter"]
NormKind = Literal["rms", "layer", "none"]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]
    role: Role

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Parameters = dict[str, Parameter]


def within(module: str, parameters: Parameters) -> Parameters:
    return {f"{module}.{name}": parameter for name, parameter in parameters.items()}


def _linear(name: str, inputs: int, outputs: int, bias: bool = False) -> Parameters:
    weight = {f"{name}.weight": Parameter((outputs, inputs), "hidden")}
    return weight | ({f"{name}.bias": Parameter((outputs,), "bias")} if bias else {})


@dataclass(frozen=True)
class NormSpec:
    kind: NormKind = "rms"
    eps: float = 1e-5

    def parameters(self, width: int) -> Parameters:
        gain = {} if self.kind == "none" else {"weight": Parameter((width,), "norm")}
        return gain | ({"bias": Parameter((width,), "bias")} if self.kind == "layer" else {})


@dataclass(frozen=True)
class RopeScaling:
    """Frequencies are divided by `factor`: all of them or, as in Llama 3, only the low ones."""

    shorthand: ClassVar[str] = "factor"

    factor: Positive = 1.0
    kind: Literal["linear", "llama3"] = "linear"
    original_context: Count | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None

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

    def check(self, width: int) -> None:
        if width % self.heads:
            raise Refusal(f"{self.heads} heads do not divide hidden_size {width}.", "heads")
        if self.heads % self.kv_heads:
            raise Refusal(f"{self.kv_heads} kv_heads do not divide {self.heads} heads.", "kv_heads")
        if self.rope_base and self.head_dim % 2:
            raise Refusal(f"rotary positions need an even head_dim, not {self.head_dim}.", "head_dim")

    def parameters(self, width: int) -> Parameters:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        found = _linear("q", width, queries, self.bias) | _linear("k", width, keys, self.bias)
        found |= _linear("v", width, keys, self.bias) | _linear("out", queries, width, self.out_bias)
        for name in ("q_norm", "k_norm") if self.qk_norm else ():
            found |= within(name, NormSpec().parameters(self.head_dim))
        return found

    def flops_per_token(self, width: int, seq_len: int) -> int:
        """Besides its matrices, and counted as if unmasked."""
        return 12 * self.heads * self.head_dim * seq_len

    def independent_parts(self, width: int) -> tuple[int, str]:
        """Those that mix positions without regard to each other, and so can lie on different devices."""
        return self.heads, "heads"


@dataclass(frozen=True)
class MambaSpec:
    kind: ClassVar[str] = "mamba"

    dt_rank: int
    state_size: int = 16
    conv_size: int = 4
    expand: int = 2
    norms: bool = False  # on the scan's inputs, as in Jamba

    def parameters(self, width: int) -> Parameters:
        """The published model's two fused projections stand apart, so that Muon sees each part whole."""
        channels = self.expand * width
        selections = {"dt_in": self.dt_rank, "b": self.state_size, "c": self.state_size}
        found = {
            "a_log": Parameter((channels, self.state_size), "state"),
            "skip": Parameter((channels,), "state"),
            "conv_weight": Parameter((channels, 1, self.conv_size), "state"),
            "conv_bias": Parameter((channels,), "state"),
            "dt_bias": Parameter((channels,), "state"),
        }
        found |= _linear("x", width, channels) | _linear("z", width, channels)
        for name, size in selections.items():
            found |= _linear(name, channels, size)
        found |= _linear("dt_out", self.dt_rank, channels) | _linear("out", channels, width)
        for name, size in selections.items() if self.norms else ():
            found |= within(f"{name}_norm", NormSpec().parameters(size))
        return found

    def flops_per_token(self, width: int, seq_len: int) -> int:
        """Seven for each element of the state, and twice that backward."""
        return 21 * self.expand * width * self.state_size

    def independent_parts(self, width: int) -> tuple[int, str]:
        return self.expand * width, "Mamba channels"


@dataclass(frozen=True)
class FeedForwardSpec:
    size: int
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False
    dropout: float = 0.0

    def parameters(self, width: int) -> Parameters:
        gate = _linear("gate", width, self.size, self.bias) if self.gated else {}
        up, down = _linear("up", width, self.size, self.bias), _linear("down", self.size, width, self.bias)
        return gate | up | down


@dataclass(frozen=True)
class BlockSpec:
    mixer: AttentionSpec | MambaSpec
    ffn: FeedForwardSpec | None
    norm: NormSpec = NormSpec()
    post_norm: bool = False
    residual: bool = True
    dropout: float = 0.0

    def parameters(self, width: int) -> Parameters:
        norm = self.norm.parameters(width)
        found = within("mixer_norm", norm) | within("mixer", self.mixer.parameters(width))
        if self.ffn:
            found |= within("ffn_norm", norm) | within("ffn", self.ffn.parameters(width))
        return found
