"""DeltaNet."""

from dataclasses import dataclass
from typing import ClassVar

from lehr.errors import Refusal
from lehr.spec.norm import NormSpec
from lehr.spec.parameters import Parameter, Parameters, linear, within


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
            found |= linear(name, width, size)
        return (
            found | within("out_norm", NormSpec().parameters(self.value_dim)) | linear("out", values, width)
        )

    def flops_per_token(self, width: int, seq_len: int) -> int:
        """Three products with the state, and about five within a chunk of 64 positions."""
        return 6 * self.value_heads * self.key_dim * (3 * self.value_dim + 5 * min(64, seq_len))

    def independent_parts(self, width: int) -> tuple[int, str]:
        return self.value_heads, "value_heads"
