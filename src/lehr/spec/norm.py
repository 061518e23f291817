"""Norms over a token's channels."""

from dataclasses import dataclass
from typing import Literal

from lehr.spec.parameters import ZEROS, Parameter, Parameters, Start

NormKind = Literal["rms", "rms_offset", "layer", "none"]


@dataclass(frozen=True)
class NormSpec:
    kind: NormKind = "rms"
    eps: float = 1e-5

    def parameters(self, width: int, gain: float = 1.0) -> Parameters:
        """`gain` is the one that it starts with."""
        if self.kind == "none":
            return {}
        start = Start("constant", gain - 1 if self.kind == "rms_offset" else gain)  # its gain is 1 + weight
        parameters = {"weight": Parameter((width,), "norm", start)}
        if self.kind == "layer":
            parameters["bias"] = Parameter((width,), "bias", ZEROS)
        return parameters


NO_NORM = NormSpec("none")
