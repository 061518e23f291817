"""The usual feed-forward layer: up, an activation that may gate, and down."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from lehr.spec.layer import (
    FeedForwardLayerSpec,
    Keys,
    LinearPart,
    Parts,
    Surroundings,
    Traffic,
    Workload,
    fields_from,
    keys_from,
)
from lehr.spec.parameters import BY_INPUTS, BY_OUTPUTS, normal

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]

RESIDUAL_SCALE = 0.5  # of the first matrices' deviation, in a block that adds to its input

_KEYS = {
    "ffn_size": "size",
    "activation": "activation",
    "gated": "gated",
    "ffn_bias": "bias",
    "ffn_dropout": "dropout",
}


@dataclass(frozen=True)
class FeedForwardSpec(FeedForwardLayerSpec):
    kind = "mlp"

    size: int
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False
    dropout: float = 0.0

    @classmethod
    def from_keys(cls, keys: Keys, width: int) -> Self:
        return cls(**fields_from(keys, _KEYS))

    def stated(self) -> dict[str, Any]:
        return keys_from(self, _KEYS) | {"experts": 0}

    def parts(self, around: Surroundings) -> Parts:
        start = normal(around.width, RESIDUAL_SCALE if around.residual else 1)
        up = LinearPart(around.width, self.size, start, self.bias, BY_OUTPUTS, is_joinable=self.gated)
        parts: Parts = {"up": up, "down": around.output(self.size, self.bias, BY_INPUTS)}
        return {"gate": up, **parts} if self.gated else parts

    def activation_bytes(self, width: int, workload: Workload) -> float:
        tensors = 4 if self.gated else 2
        if workload.compiled:  # it computes the activation again
            tensors -= 1
        mask = 1 if self.dropout else 0
        return (tensors * workload.itemsize + mask) * self.size

    def traffic(self, width: int, tensor: int, context: int) -> Traffic:
        return Traffic(tensor=2 * width * (1 - 1 / tensor))
