"""Mamba (Gu and Dao, 2023): a short causal convolution, a selective scan and a gate."""

from dataclasses import dataclass, replace
from typing import Any, Self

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
from lehr.spec.norm import NO_NORM, NormSpec
from lehr.spec.parameters import ONES, ZEROS, Parameter, Start, uniform

_KEYS = {key: key for key in ("state_size", "conv_size", "expand", "dt_rank")} | {"mamba_norms": "norms"}


@dataclass(frozen=True)
class MambaSpec(MixerSpec):
    kind = "mamba"
    slowness = 21
    backward_bytes = 40

    dt_rank: int
    state_size: int = 16
    conv_size: int = 4
    expand: int = 2
    norms: bool = False  # on the scan's inputs, as in Jamba

    @classmethod
    def from_keys(cls, keys: Keys, width: int) -> Self:
        return replace(cls(dt_rank=-(-width // 16)), **fields_from(keys, _KEYS))

    def stated(self) -> dict[str, Any]:
        return keys_from(self, _KEYS)

    @property
    def selections(self) -> dict[str, int]:
        """The sizes of what each token chooses: its time step, B and C."""
        return {"dt_in": self.dt_rank, "b": self.state_size, "c": self.state_size}

    def parts(self, around: Surroundings) -> Parts:
        """The published model's two fused projections stand apart, so that Muon sees each part whole."""
        width = around.width
        channels = self.channels(width)
        parts: Parts = {
            "a_log": Parameter((channels, self.state_size), "state", Start("log_count")),
            "skip": Parameter((channels,), "state", ONES),
            "conv_weight": Parameter((channels, 1, self.conv_size), "state", uniform(self.conv_size)),
            "conv_bias": Parameter((channels,), "state", ZEROS),
            "dt_bias": Parameter((channels,), "state", Start("time_step")),
            "x": LinearPart(width, channels, uniform(width)),
            "z": LinearPart(width, channels, uniform(width)),
        }
        for name, size in self.selections.items():
            parts[name] = LinearPart(channels, size, uniform(channels), is_narrow=True)
        parts["dt_out"] = LinearPart(self.dt_rank, channels, uniform(self.dt_rank), is_narrow=True)
        parts["out"] = around.output(channels)
        norm = NormSpec("rms", around.norm.eps) if self.norms else NO_NORM
        for name, size in self.selections.items():
            parts[f"{name}_norm"] = NormPart(norm, size)
        return parts

    def channels(self, width: int) -> int:
        return self.expand * width

    def independent_parts(self, width: int) -> tuple[int, str]:
        return self.channels(width), "Mamba channels"

    def flops_per_token(self, width: int, seq_len: int) -> int:
        """Seven for each element of the state, and twice that backward."""
        return 21 * self.channels(width) * self.state_size

    def activation_bytes(self, width: int, workload: Workload) -> float:
        scan_chunk = 64 if workload.device_type == "cuda" else 16  # a state is kept for each
        states = 4 * self.state_size / scan_chunk
        pointwise = 4 + 6 * workload.itemsize if workload.compiled else 20 + 5 * workload.itemsize
        return self.channels(width) * (states + pointwise)

    def traffic(self, width: int, tensor: int, context: int) -> Traffic:
        return Traffic(context=2 * self.channels(width) / tensor * (1 - 1 / (context * tensor)))
