"""Gated DeltaNet, in Qwen3.5's form: a short convolution, the delta rule, a norm and a gate."""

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
from lehr.spec.norm import NormSpec
from lehr.spec.parameters import Parameter, Start, normal, uniform

CHUNK = 64  # positions that the delta rule takes at once
NATIVE_SPAN = 128  # between the states that the native kernel keeps, as in delta_rule.h
COMPILED_SHARE = 0.6  # of the activations; a compiler computes the rest again

_KEYS = {key: key for key in ("key_heads", "value_heads", "key_dim", "value_dim", "conv_size")}


@dataclass(frozen=True)
class DeltaNetSpec(MixerSpec):
    kind = "deltanet"
    backward_bytes = 40

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int = 4

    @classmethod
    def from_keys(cls, keys: Keys, width: int) -> Self:
        head_dim = keys.get("key_dim") or min(width, 128 if width >= 1024 else 64)
        heads = keys.get("key_heads") or keys.get("value_heads") or max(1, width // head_dim)
        return replace(cls(heads, heads, head_dim, head_dim), **fields_from(keys, _KEYS))

    def stated(self) -> dict[str, Any]:
        return keys_from(self, _KEYS)

    def check(self, width: int) -> None:
        if self.value_heads % self.key_heads:
            problem = f"{self.key_heads} key_heads do not divide {self.value_heads} value_heads."
            raise Refusal(problem, "key_heads")

    def parts(self, around: Surroundings) -> Parts:
        width = around.width
        keys = self.key_heads * self.key_dim
        values = self.channels(width)
        convolved = {"q": keys, "k": keys, "v": values}
        parts: Parts = {}
        for name, size in convolved.items():
            parts[f"{name}_conv"] = Parameter((size, 1, self.conv_size), "state", uniform(self.conv_size))
        parts["a_log"] = Parameter((self.value_heads,), "state", Start("decay_rate"))
        parts["dt_bias"] = Parameter((self.value_heads,), "state", Start("time_step"))
        for name, size in convolved.items():
            parts[name] = LinearPart(width, size, normal(width))
        return parts | {
            "z": LinearPart(width, values, uniform(width)),
            "dt_in": LinearPart(width, self.value_heads, uniform(width), is_narrow=True),
            "b": LinearPart(width, self.value_heads, uniform(width), is_narrow=True),
            "out_norm": NormPart(NormSpec("rms", around.norm.eps), self.value_dim),
            "out": around.output(values),
        }

    def channels(self, width: int) -> int:
        return self.value_heads * self.value_dim

    def independent_parts(self, width: int) -> tuple[int, str]:
        return self.value_heads, "value_heads"

    def flops_per_token(self, width: int, seq_len: int) -> int:
        """Three products with the state, and about five within a chunk."""
        return 6 * self.value_heads * self.key_dim * (3 * self.value_dim + 5 * min(CHUNK, seq_len))

    def activation_bytes(self, width: int, workload: Workload) -> float:
        keys = self.key_heads * self.key_dim
        values = self.channels(width)
        projected = workload.itemsize * (4 * keys + 5 * values)
        if workload.native_deltanet:  # each position's correction, and a state for each span
            return projected + 4 * values * (1 + self.key_dim / NATIVE_SPAN)
        within_chunks = CHUNK * (9.5 * self.value_heads + 2 * self.key_heads)
        in_fp32 = 2 * keys + values * (13 + self.key_dim / CHUNK) + within_chunks
        return (projected + 4 * in_fp32) * (COMPILED_SHARE if workload.compiled else 1)

    def traffic(self, width: int, tensor: int, context: int) -> Traffic:
        return Traffic(context=4 * self.channels(width) / tensor * (1 - 1 / (context * tensor)))
