"""Mamba (Gu and Dao, 2023) as a mixer: a short causal convolution, a selective scan, and a gate."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.kernels import portable_scan
from lehr.kernels.scan import selective_scan
from lehr.model.layers import Linear, add_parts
from lehr.model.recurrence import RecurrentState, convolve
from lehr.model.sequence import SequenceInfo
from lehr.spec.layer import Surroundings
from lehr.spec.mamba import MambaSpec


class Mamba(nn.Module):
    a_log: Tensor
    skip: Tensor
    conv_weight: Tensor
    conv_bias: Tensor
    dt_bias: Tensor
    x: Linear
    z: Linear
    dt_in: Linear
    b: Linear
    c: Linear
    dt_out: Linear
    out: Linear
    dt_in_norm: nn.Module
    b_norm: nn.Module
    c_norm: nn.Module

    def __init__(self, spec: MambaSpec, around: Surroundings) -> None:
        super().__init__()
        self.selection_sizes = tuple(spec.selections.values())
        add_parts(self, spec.parts(around))

    def new_cache(self) -> RecurrentState:
        return RecurrentState()

    def forward(self, x: Tensor, sequence: SequenceInfo, cache: RecurrentState | None) -> Tensor:
        return self.out(self.mix(self.x(x), sequence, cache) * F.silu(self.z(x)))

    def mix(self, inputs: Tensor, sequence: SequenceInfo, cache: RecurrentState | None) -> Tensor:
        """All that looks across positions. Channels meet only in `select`."""
        own = self.channels_of
        convolved = convolve(inputs, own(self.conv_weight), own(self.conv_bias), sequence, cache)
        u = F.silu(convolved).to(inputs.dtype)
        dt, B, C = self.select(u).split(self.selection_sizes, -1)
        dt = F.linear(self.dt_in_norm(dt), own(self.dt_out.effective_weight))
        delta = F.softplus(dt + own(self.dt_bias))
        A = -own(self.a_log).exp()
        B = self.b_norm(B)
        C = self.c_norm(C)
        if cache is None:
            y = selective_scan(u, delta, A, B, C, sequence.starts, sequence.kernels.scan or "portable")
        else:
            if cache.scan is None:
                cache.scan = delta.new_zeros(len(u), *reversed(self.a_log.shape))
            y, _ = portable_scan.forward(u, delta, A, B, C, None, cache.scan)
        return torch.addcmul(y, u, own(self.skip))

    def select(self, u: Tensor) -> Tensor:
        """The time step, B and C, in one product."""
        weight = torch.cat([layer.effective_weight for layer in (self.dt_in, self.b, self.c)])
        return F.linear(u, self.channels_of(weight, 1))

    def channels_of(self, weight: Tensor, dim: int = 0) -> Tensor:
        """The part that belongs to the channels that `mix` is given, which here are all."""
        return weight
