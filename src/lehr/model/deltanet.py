"""Gated DeltaNet as a mixer, in Qwen3.5's form: a short convolution, the delta rule, a norm and a gate."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.config import ModelSpec
from lehr.kernels.delta_rule import delta_rule
from lehr.model.layers import Linear, RMSNorm, empty
from lehr.model.layout import Layout
from lehr.model.recurrence import RecurrentState, convolve
from lehr.spec.deltanet import DeltaNetSpec

UNIT_EPS = 1e-6  # in the length of a query or key


class DeltaNet(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int = 0) -> None:
        super().__init__()
        block, width = spec.block(layer), spec.hidden_size
        own = block.mixer
        assert isinstance(own, DeltaNetSpec)
        self.key_dim, self.value_dim = own.key_dim, own.value_dim
        keys, values = own.key_heads * own.key_dim, own.value_heads * own.value_dim
        self.q_conv, self.k_conv, self.v_conv = (empty(n, 1, own.conv_size) for n in (keys, keys, values))
        self.a_log, self.dt_bias = empty(own.value_heads), empty(own.value_heads)
        self.q, self.k, self.v, self.z = (Linear(width, n) for n in (keys, keys, values, values))
        self.dt_in, self.b = Linear(width, own.value_heads), Linear(width, own.value_heads)
        self.out_norm, self.out = RMSNorm(own.value_dim, block.norm.eps), Linear(values, width)

    def new_cache(self) -> RecurrentState:
        return RecurrentState()

    def forward(self, x: Tensor, layout: Layout, cache: RecurrentState | None) -> Tensor:
        g = -self.a_log.exp() * F.softplus(self.dt_in(x).float() + self.dt_bias)
        inputs = self.q(x), self.k(x), self.v(x), g, self.b(x).sigmoid()
        mixed = self.mix(inputs, (self.q_conv, self.k_conv, self.v_conv), layout, cache)
        return self.out(self.out_norm(mixed).flatten(2) * F.silu(self.z(x)))

    def mix(
        self,
        inputs: tuple[Tensor, ...],
        filters: tuple[Tensor, ...],
        layout: Layout,
        cache: RecurrentState | None,
    ) -> Tensor:
        """All that looks across positions, for any number of whole heads."""
        *projected, g, beta = inputs
        convolved = F.silu(convolve(torch.cat(projected, -1), torch.cat(filters), None, layout, cache))
        q, k, v = convolved.split([part.shape[-1] for part in projected], -1)
        q, k = self._scaled(q, self.key_dim**-0.5), self._scaled(k, 1.0)
        starts = None if layout.documents is None else layout.positions == 0
        state = cache.scan if cache else None
        mixed, state = delta_rule(q, k, v.unflatten(-1, (-1, self.value_dim)), g, beta, starts, state)
        if cache:
            cache.scan = state
        return mixed

    def _scaled(self, x: Tensor, length: float) -> Tensor:
        x = x.float().unflatten(-1, (-1, self.key_dim))
        return x * (length * (x.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt())
