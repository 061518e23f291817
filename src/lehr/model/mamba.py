"""Mamba (Gu and Dao, 2023) as a mixer: a short causal convolution, a selective scan, and a gate."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.config import ModelSpec
from lehr.kernels import portable_scan
from lehr.kernels.scan import selective_scan
from lehr.model.layers import Linear, RMSNorm, empty
from lehr.model.layout import Layout
from lehr.model.recurrence import RecurrentState, convolve
from lehr.spec.mamba import MambaSpec


class Mamba(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int = 0) -> None:
        super().__init__()
        block, width = spec.block(layer), spec.hidden_size
        own = block.mixer
        assert isinstance(own, MambaSpec)
        channels, self.sizes = own.expand * width, (own.dt_rank, own.state_size, own.state_size)
        self.x, self.z = Linear(width, channels), Linear(width, channels)
        self.conv_weight, self.conv_bias = empty(channels, 1, own.conv_size), empty(channels)
        self.dt_in, self.b, self.c = (Linear(channels, size) for size in self.sizes)
        norm = RMSNorm if own.norms else nn.Identity
        self.dt_in_norm, self.b_norm, self.c_norm = (norm(size, block.norm.eps) for size in self.sizes)
        self.dt_out, self.dt_bias = Linear(own.dt_rank, channels), empty(channels)
        self.a_log, self.skip = empty(channels, own.state_size), empty(channels)
        self.out = Linear(channels, width)

    def new_cache(self) -> RecurrentState:
        return RecurrentState()

    def forward(self, x: Tensor, layout: Layout, cache: RecurrentState | None) -> Tensor:
        return self.out(self.mix(self.x(x), layout, cache) * F.silu(self.z(x)))

    def mix(self, inputs: Tensor, layout: Layout, cache: RecurrentState | None) -> Tensor:
        """All that looks across positions. Channels meet only in `select`."""
        filters = self.channels_of(self.conv_weight), self.channels_of(self.conv_bias)
        u = F.silu(convolve(inputs, *filters, layout, cache)).to(inputs.dtype)
        dt, B, C = self.select(u).split(self.sizes, -1)
        dt = F.linear(self.dt_in_norm(dt), self.channels_of(self.dt_out.merged()))
        delta, A = F.softplus(dt + self.channels_of(self.dt_bias)), -self.channels_of(self.a_log).exp()
        scanned = u, delta, A, self.b_norm(B), self.c_norm(C)
        if cache is None:
            starts = None if layout.documents is None else layout.positions == 0
            y = selective_scan(*scanned, starts, layout.kernels.scan or "portable")
        else:
            if cache.scan is None:
                cache.scan = delta.new_zeros(len(u), *reversed(self.a_log.shape))
            y, _ = portable_scan.forward(*scanned, None, cache.scan)
        return torch.addcmul(y, u, self.channels_of(self.skip))

    def select(self, u: Tensor) -> Tensor:
        """The time step, B and C, in one pass over u."""
        return F.linear(
            u, self.channels_of(torch.cat([self.dt_in.merged(), self.b.merged(), self.c.merged()]), 1)
        )

    def channels_of(self, weight: Tensor, dim: int = 0) -> Tensor:
        """The part that belongs to the channels that `mix` is given, which here are all."""
        return weight
