"""Grouped-query attention, with rotary positions or none."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from lehr.errors import Refusal
from lehr.spec.layer import (
    Keys,
    LinearPart,
    MixerSpec,
    NormPart,
    Parts,
    Surroundings,
    Traffic,
    Workload,
    fields_from,
    keys_from,
)
from lehr.spec.norm import NO_NORM, NormSpec
from lehr.spec.parameters import BY_INPUTS, BY_OUTPUTS, Split, normal
from lehr.spec.rope import RopeScaling

USUAL_HEAD_DIM = 64
LONGEST_DENSE_MASK = 4096  # a longer row's is made in parts, except to train on a CPU
UNFUSED_QUERIES = 256  # at a time, where no kernel computes attention
CAPPED_SCORE_BYTES = 8  # of each score in a part that goes backward, beyond what its block has freed by then

_KEYS = {
    "heads": "heads",
    "kv_heads": "kv_heads",
    "head_dim": "head_dim",
    "qk_norm": "qk_norm",
    "window": "window",
    "causal": "causal",
    "attention_bias": "bias",
    "attention_out_bias": "out_bias",
    "attention_dropout": "dropout",
    "attention_gate": "gate",
    "qk_norm_across_heads": "norm_across_heads",
    "attention_scale": "scale",
    "attention_cap": "cap",
}
_ROPE_KEYS = {key: key for key in ("rope_base", "rope_scaling", "rope_share")}


@dataclass(frozen=True)
class AttentionSpec(MixerSpec):
    kind = "attention"

    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: bool = False
    rope_base: float | None = 10_000.0  # None for no positions
    rope_scaling: RopeScaling = RopeScaling()  # noqa: RUF009, frozen
    window: int | None = None  # the most tokens that a query sees to one side, itself included
    causal: bool = True
    bias: bool = False
    out_bias: bool = False
    dropout: float = 0.0
    gate: bool = False  # a sigmoid of the input scales each channel of the heads' output
    rope_share: float = 1.0  # of a head's channels, from the first on
    norm_across_heads: bool = False  # the norms of queries and keys take all heads together
    scale: float | None = None  # on the scores, unless it is the usual 1 / sqrt(head_dim)
    cap: float = 0.0  # the scores become cap x tanh(score / cap), unless it is 0

    @classmethod
    def from_keys(cls, keys: Keys, width: int) -> Self:
        most_heads = width // keys.get("head_dim", USUAL_HEAD_DIM)
        fitting = (heads for heads in range(most_heads, 1, -1) if width % (2 * heads) == 0)
        heads = keys.get("heads") or next(fitting, 1)
        if width % heads and "head_dim" not in keys:
            raise Refusal(f"{heads} heads do not divide hidden_size {width}.", "heads")
        usual = cls(heads, heads, width // heads, out_bias=keys.get("attention_bias", False))
        given = fields_from(keys, _KEYS)
        given["window"] = keys.get("window") or None
        given.setdefault("qk_norm", given.get("norm_across_heads", False))
        if math.isclose(given.get("scale") or 0, given.get("head_dim", usual.head_dim) ** -0.5):
            given["scale"] = None  # so that equal models compare equal
        if keys.get("positions") == "none":
            return replace(usual, **given, rope_base=None)
        return replace(usual, **given, **fields_from(keys, _ROPE_KEYS))

    def stated(self) -> dict[str, Any]:
        keys = keys_from(self, _KEYS) | {"window": self.window or 0}
        if not self.rope_base:
            return keys | {"positions": "none"}
        return keys | {"positions": "rope"} | keys_from(self, _ROPE_KEYS)

    @property
    def rope_dim(self) -> int:
        return int(self.head_dim * self.rope_share)

    @property
    def score_scale(self) -> float:
        return self.scale or self.head_dim**-0.5

    def check(self, width: int) -> None:
        if self.norm_across_heads and not self.qk_norm:
            raise Refusal("has no effect with `qk_norm: false`. Set that to true.", "qk_norm_across_heads")
        if self.heads % self.kv_heads:
            raise Refusal(f"{self.kv_heads} kv_heads do not divide {self.heads} heads.", "kv_heads")
        if self.rope_base and self.head_dim % 2:
            raise Refusal(f"rotary positions need an even head_dim, not {self.head_dim}.", "head_dim")
        if self.rope_base and (self.rope_dim % 2 or not self.rope_dim):
            problem = f"this is {self.rope_dim} of a head's {self.head_dim} channels."
            raise Refusal(f"{problem} Choose a share that makes an even number above 0.", "rope_share")
        if self.rope_base:
            self.rope_scaling.check(self.rope_base, self.rope_dim)

    def parts(self, around: Surroundings) -> Parts:
        width = around.width
        queries = LinearPart(
            width, self.channels(width), normal(width), self.bias, BY_OUTPUTS, is_joinable=True
        )
        keys = replace(queries, outputs=self.kv_heads * self.head_dim, split=Split(0, self.kv_heads))
        out = around.output(queries.outputs, self.out_bias, BY_INPUTS)
        parts: Parts = {"q": queries, "k": keys, "v": keys, "out": out}
        if self.gate:
            parts["gate"] = replace(queries, is_joinable=False)
        norm = self.head_norm(around.norm)
        parts["q_norm"] = NormPart(norm, queries.outputs if self.norm_across_heads else self.head_dim)
        parts["k_norm"] = NormPart(norm, keys.outputs if self.norm_across_heads else self.head_dim)
        return parts

    def head_norm(self, block_norm: NormSpec) -> NormSpec:
        """That of the queries and keys."""
        if not self.qk_norm:
            return NO_NORM
        return block_norm if block_norm.kind == "rms_offset" else NormSpec("rms", block_norm.eps)

    def channels(self, width: int) -> int:
        return self.heads * self.head_dim

    def independent_parts(self, width: int) -> tuple[int, str]:
        return self.heads, "heads"

    def flops_per_token(self, width: int, seq_len: int) -> int:
        """Counted as if unmasked."""
        return 12 * self.channels(width) * seq_len

    @property
    def backward_bytes(self) -> int:  # type: ignore[override]
        return CAPPED_SCORE_BYTES * UNFUSED_QUERIES // self.head_dim if self.cap else 0

    def activation_bytes(self, width: int, workload: Workload) -> float:
        itemsize = workload.itemsize
        has_window = self.window is not None and self.window < workload.seq_len
        is_masked = workload.isolated or has_window or not self.causal
        device = workload.device_type
        is_fused = device == "cuda" and (workload.compiled if is_masked else itemsize == 2)
        is_long = is_masked and workload.seq_len > LONGEST_DENSE_MASK
        is_in_parts = bool(self.cap) or device == "mps" or (device == "cuda" and is_long)
        queries = self.channels(width)
        keeps_groups = device == "cpu" or is_fused or is_in_parts
        keys = self.kv_heads * self.head_dim if keeps_groups else queries

        kept = 2 * itemsize * (queries + keys)
        if self.qk_norm:
            kept += 8 * (queries + keys)
        if self.gate:
            kept += 2 * itemsize * queries
        if self.dropout:  # every head's scores
            kept += (2 + (3 if self.cap else 2) * itemsize) * self.heads * workload.seq_len
        elif is_masked and not (is_fused or is_in_parts):
            kept += itemsize * workload.seq_len
        return kept

    def traffic(self, width: int, tensor: int, context: int) -> Traffic:
        kv_heads = max(self.kv_heads, context * tensor)
        exchanged = 2 * (self.heads + kv_heads) * self.head_dim / tensor
        return Traffic(2 * width * (1 - 1 / tensor), exchanged * (1 - 1 / context))
