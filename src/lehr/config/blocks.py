"""The parts of a block, each with nothing left open, and the parameters that each one has."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from lehr.config.values import Count, Positive
from lehr.errors import Refusal

# What a parameter does decides its optimizer, rate and decay. A tied table is the head.
Role = Literal["hidden", "embedding", "head", "norm", "bias", "state", "adapter"]
OUTPUTS = (".out.weight", ".down.weight")  # the matrices that end a mixer or a feed-forward part
NormKind = Literal["rms", "rms_offset", "layer", "none"]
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
        found = _linear("q", width, queries, self.bias) | _linear("k", width, keys, self.bias)
        found |= _linear("v", width, keys, self.bias) | _linear("out", queries, width, self.out_bias)
        found |= _linear("gate", width, queries, self.bias) if self.gate else {}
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

    def check(self, width: int) -> None:
        """Any sizes fit."""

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
class DeltaNetSpec:
    kind: ClassVar[str] = "deltanet"

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int = 4

    def check(self, width: int) -> None:
        if self.value_heads % self.key_heads:
            problem = f"{self.key_heads} key_heads do not divide {self.value_heads} value_heads."
            raise Refusal(problem, "key_heads")

    def parameters(self, width: int) -> Parameters:
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        convolved = {"q": keys, "k": keys, "v": values}
        found = {f"{name}_conv": Parameter((n, 1, self.conv_size), "state") for name, n in convolved.items()}
        found |= dict.fromkeys(("a_log", "dt_bias"), Parameter((self.value_heads,), "state"))
        for name, size in (
            convolved | {"z": values} | dict.fromkeys(("dt_in", "b"), self.value_heads)
        ).items():
            found |= _linear(name, width, size)
        return (
            found | within("out_norm", NormSpec().parameters(self.value_dim)) | _linear("out", values, width)
        )

    def flops_per_token(self, width: int, seq_len: int) -> int:
        """Three products with the state, and about five within a chunk of 64 positions."""
        return 6 * self.value_heads * self.key_dim * (3 * self.value_dim + 5 * min(64, seq_len))

    def independent_parts(self, width: int) -> tuple[int, str]:
        return self.value_heads, "value_heads"


MixerSpec = AttentionSpec | MambaSpec | DeltaNetSpec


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
    mixer: MixerSpec
    ffn: FeedForwardSpec | None
    norm: NormSpec = NormSpec()
    post_norm: bool = False
    residual: bool = True
    dropout: float = 0.0

    @property
    def qk_norm(self) -> NormSpec:
        """That of attention's queries and keys."""
        if not (isinstance(self.mixer, AttentionSpec) and self.mixer.qk_norm):
            return NormSpec("none")
        return self.norm if self.norm.kind == "rms_offset" else NormSpec("rms", self.norm.eps)

    def parameters(self, width: int) -> Parameters:
        norm = self.norm.parameters(width)
        found = within("mixer_norm", norm) | within("mixer", self.mixer.parameters(width))
        if self.ffn:
            found |= within("ffn_norm", norm) | within("ffn", self.ffn.parameters(width))
        return found
