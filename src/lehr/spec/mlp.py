"""The MLP."""

from dataclasses import dataclass
from typing import Literal

from lehr.spec.parameters import Parameters, linear

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class FeedForwardSpec:
    size: int
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False
    dropout: float = 0.0

    def parameters(self, width: int) -> Parameters:
        gate = linear("gate", width, self.size, self.bias) if self.gated else {}
        up, down = linear("up", width, self.size, self.bias), linear("down", self.size, width, self.bias)
        return gate | up | down
