"""A model's architecture: as the user asks for it (`Model`), and complete (`ModelSpec`)."""

import math
import re
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Any, ClassVar, Literal

from lehr.config.values import Positive, Reference, whole_number
from lehr.errors import Refusal

Size = Annotated[int, whole_number(1, 2**24)]
Depth = Annotated[int, whole_number(1, 4096)]

# What a parameter does decides its optimizer, rate and decay. A tied table is the head.
Role = Literal["hidden", "embedding", "head", "norm"]


@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]
    role: Role

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class ModelSpec:
    """A Llama: RMSNorm, rotary positions, grouped-query attention and SwiGLU."""

    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn_size: int
    tie_embeddings: bool = True
    qk_norm: bool = False
    rope_base: float = 10_000.0
    norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        if self.hidden_size % self.heads:
            raise Refusal(f"{self.heads} heads do not divide hidden_size {self.hidden_size}.", "heads")
        if self.heads % self.kv_heads:
            raise Refusal(f"{self.kv_heads} kv_heads do not divide {self.heads} heads.", "kv_heads")
        if self.head_dim % 2:
            raise Refusal(f"rotary positions need an even head_dim, not {self.head_dim}.", "head_dim")

    @property
    def layer_kinds(self) -> list[str]:
        return ["attention"] * self.layers

    def parameters(self) -> dict[str, Parameter]:
        """Every parameter by name, without allocating any."""
        width, queries, keys = self.hidden_size, self.heads * self.head_dim, self.kv_heads * self.head_dim
        block = {
            "mixer_norm": Parameter((width,), "norm"),
            "mixer.q": Parameter((queries, width), "hidden"),
            "mixer.k": Parameter((keys, width), "hidden"),
            "mixer.v": Parameter((keys, width), "hidden"),
            "mixer.out": Parameter((width, queries), "hidden"),
        }
        if self.qk_norm:
            block["mixer.q_norm"] = block["mixer.k_norm"] = Parameter((self.head_dim,), "norm")
        block["ffn_norm"] = Parameter((width,), "norm")
        block["ffn.gate"] = block["ffn.up"] = Parameter((self.ffn_size, width), "hidden")
        block["ffn.down"] = Parameter((width, self.ffn_size), "hidden")

        table = (self.vocab_size, width)
        modules = {"embedding": Parameter(table, "head" if self.tie_embeddings else "embedding")}
        modules |= {f"blocks.{n}.{name}": part for n in range(self.layers) for name, part in block.items()}
        modules["norm"] = Parameter((width,), "norm")
        if not self.tie_embeddings:
            modules["head"] = Parameter(table, "head")
        return {f"{name}.weight": parameter for name, parameter in modules.items()}

    @property
    def parameter_count(self) -> int:
        return sum(parameter.size for parameter in self.parameters().values())

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward: six per multiplied parameter, plus attention counted as if unmasked."""
        multiplied = sum(part.size for part in self.parameters().values() if part.role != "embedding")
        return 6 * multiplied + 12 * self.layers * self.heads * self.head_dim * seq_len


@dataclass(frozen=True)
class Model:
    """The run file's `model`. Keys that are set win over those of `base`."""

    shorthand: ClassVar[str] = "base"

    base: Reference | None = None  # a preset, or a Hugging Face folder or hub id whose weights are the start
    vocab_size: Size | None = None
    hidden_size: Size | None = None
    layers: Depth | None = None
    heads: Size | None = None
    kv_heads: Size | None = None
    head_dim: Size | None = None
    ffn_size: Size | None = None
    tie_embeddings: bool | None = None
    qk_norm: bool | None = None
    rope_base: Positive | None = None
    norm_eps: Positive | None = None

    def __post_init__(self) -> None:
        if self.pretrained and re.fullmatch(r"[\d.]+[mb]", self.pretrained, re.IGNORECASE):
            raise Refusal(f"there is no preset `{self.base}`. Choose from: {', '.join(PRESETS)}.")
        if self.has_size and not self.pretrained:
            self.spec(vocab_size=1)  # sizes that do not fit are refused here, where the line is known

    @property
    def pretrained(self) -> str | None:
        return None if self.base is None or self.base.lower() in PRESETS else self.base

    @property
    def has_size(self) -> bool:
        sizes = (self.hidden_size, self.layers, self.heads, self.kv_heads, self.head_dim, self.ffn_size)
        return self.base is not None or any(sizes)

    @property
    def given(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(ModelSpec)}
        return {name: value for name, value in values.items() if value is not None}

    def spec(self, vocab_size: int | None = None) -> ModelSpec:
        """Fills in what is left open. `vocab_size` is the tokenizer's, where there is one."""
        values = dict(PRESETS.get((self.base or "").lower(), {}))
        values |= ({"vocab_size": vocab_size} if vocab_size else {}) | self.given
        for name in ("hidden_size", "layers"):
            if name not in values:
                raise Refusal(f"`{name}` is missing. Add it, or start from a preset with `base: 100m`.")
        width = values["hidden_size"]
        fitting = (n for n in range(width // values.get("head_dim", 64), 1, -1) if width % (2 * n) == 0)
        heads = values.setdefault("heads", next(fitting, 1))
        ffn_size = -(-8 * width // 192) * 64  # 8/3 of the width, rounded up to a multiple of 64
        derived = {"vocab_size": 32_000, "kv_heads": heads, "head_dim": width // heads, "ffn_size": ffn_size}
        return ModelSpec(**derived | values)

    @classmethod
    def of(cls, spec: ModelSpec, base: str | None = None) -> "Model":
        return cls(base, **asdict(spec))


def _preset(vocab_size: int, hidden_size: int, layers: int, heads: int, kv_heads: int, ffn_size: int) -> dict:
    return dict(locals())


_LARGE = {"tie_embeddings": False, "rope_base": 500_000.0}

# Smallest first. A preset's vocabulary is the size of the tokenizer that is trained for it.
PRESETS: dict[str, dict[str, Any]] = {
    "1m": _preset(4096, 128, 3, 2, 1, 320),
    "2m": _preset(4096, 192, 3, 3, 1, 512),
    "5m": _preset(8192, 256, 4, 4, 2, 768),
    "15m": _preset(16_384, 384, 6, 6, 2, 1024),
    "40m": _preset(16_384, 512, 10, 8, 2, 1536),
    "100m": _preset(32_000, 640, 16, 10, 2, 2048),
    "300m": _preset(32_000, 1024, 24, 16, 4, 2816),
    "1b": _preset(32_000, 2048, 16, 16, 4, 8192),
    "3b": _preset(128_256, 3072, 28, 24, 8, 8192) | {"rope_base": 500_000.0},
    "8b": _preset(128_256, 4096, 32, 32, 8, 14_336) | _LARGE,
}
