"""The usual feed-forward layer: `forward(x, keys)`, where the keys seed its dropout."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from lehr.kernels.pointwise import swiglu
from lehr.model.layers import Dropout, Linear, Projecting, add_parts
from lehr.spec.layer import Surroundings
from lehr.spec.mlp import Activation, FeedForwardSpec

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class FeedForward(Projecting):
    up: Linear
    down: Linear

    def __init__(self, spec: FeedForwardSpec, around: Surroundings) -> None:
        super().__init__()
        self.activation = spec.activation
        self.dropout = Dropout(spec.dropout)
        self.gate: Linear | None = None
        add_parts(self, spec.parts(around))

    @property
    def projections(self) -> list[Linear]:
        return [self.up] if self.gate is None else [self.gate, self.up]

    def forward(self, x: Tensor, keys: Tensor | None = None) -> Tensor:
        projected = self.project(x)
        gate = None if self.gate is None else projected[0]
        return self.down(self.dropout(activated(self.activation, gate, projected[-1]), keys))


def activated(activation: Activation, gate: Tensor | None, up: Tensor) -> Tensor:
    if gate is None:
        return ACTIVATIONS[activation](up)
    return swiglu(gate, up) if activation == "silu" else ACTIVATIONS[activation](gate) * up
