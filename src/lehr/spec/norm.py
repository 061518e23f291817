"""Norms."""

from dataclasses import dataclass
from typing import Literal

from lehr.spec.parameters import Parameter, Parameters

NormKind = Literal["rms", "rms_offset", "layer", "none"]


@dataclass(frozen=True)
class NormSpec:
    kind: NormKind = "rms"
    eps: float = 1e-5

    def parameters(self, width: int) -> Parameters:
        gain = {} if self.kind == "none" else {"weight": Parameter((width,), "norm")}
        return gain | ({"bias": Parameter((width,), "bias")} if self.kind == "layer" else {})
