"""Parameters."""

import math
from dataclasses import dataclass
from typing import Literal

# What a parameter does decides its optimizer, rate and decay. A tied table is the head.
Role = Literal["hidden", "embedding", "head", "norm", "bias", "state", "adapter"]


OUTPUTS = (".out.weight", ".down.weight")  # the matrices that end a mixer or a feed-forward part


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


def linear(name: str, inputs: int, outputs: int, bias: bool = False) -> Parameters:
    weight = {f"{name}.weight": Parameter((outputs, inputs), "hidden")}
    return weight | ({f"{name}.bias": Parameter((outputs,), "bias")} if bias else {})
