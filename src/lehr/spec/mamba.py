"""Mamba."""

from dataclasses import dataclass
from typing import ClassVar

from lehr.spec.norm import NormSpec
from lehr.spec.parameters import Parameter, Parameters, linear, within


@dataclass(frozen=True)
class MambaSpec:
    kind: ClassVar[str] = "mamba"

    dt_rank: int
    state_size: int = 16
    conv_size: int = 4
    expand: int = 2
    norms: bool = False  # on the scan's inputs, as in Jamba

    def check(self, width: int) -> None:
        """Any sizes fit."""

    def parameters(self, width: int) -> Parameters:
        """The published model's two fused projections stand apart, so that Muon sees each part whole."""
        channels = self.expand * width
        selections = {"dt_in": self.dt_rank, "b": self.state_size, "c": self.state_size}
        found = {
            "a_log": Parameter((channels, self.state_size), "state"),
            "skip": Parameter((channels,), "state"),
            "conv_weight": Parameter((channels, 1, self.conv_size), "state"),
            "conv_bias": Parameter((channels,), "state"),
            "dt_bias": Parameter((channels,), "state"),
        }
        found |= linear("x", width, channels) | linear("z", width, channels)
        for name, size in selections.items():
            found |= linear(name, channels, size)
        found |= linear("dt_out", self.dt_rank, channels) | linear("out", channels, width)
        for name, size in selections.items() if self.norms else ():
            found |= within(f"{name}_norm", NormSpec().parameters(size))
        return found

    def flops_per_token(self, width: int, seq_len: int) -> int:
        """Seven for each element of the state, and twice that backward."""
        return 21 * self.expand * width * self.state_size

    def independent_parts(self, width: int) -> tuple[int, str]:
        return self.expand * width, "Mamba channels"
