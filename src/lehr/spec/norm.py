"""Norms over a token's channels."""

from dataclasses import dataclass
from typing import Literal

from lehr.spec.parameters import ONES, ZEROS, Parameter, Parameters

NormKind = Literal["rms", "rms_offset", "layer", "none"]


@dataclass(frozen=True)
class NormSpec:
    kind: NormKind = "rms"
    eps: float = 1e-5

    def parameters(self, width: int) -> Parameters:
        if self.kind == "none":
            return {}
        start = ZEROS if self.kind == "rms_offset" else ONES  # that kind's gain is 1 + weight
        parameters = {"weight": Parameter((width,), "norm", start)}
        if self.kind == "layer":
            parameters["bias"] = Parameter((width,), "bias", ZEROS)
        return parameters


NO_NORM = NormSpec("none")
