"""Gated DeltaNet as a mixer, in Qwen3.5's form: a short convolution, the delta rule, a norm and a gate."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.kernels.delta_rule import delta_rule
from lehr.kernels.fla_delta_rule import fla_delta_rule
from lehr.kernels.native import deltanet as native
from lehr.kernels.native.library import takes
from lehr.model.layers import Linear, RMSNorm, add_parts
from lehr.model.recurrence import RecurrentState, convolve
from lehr.model.sequence import SequenceInfo
from lehr.spec.deltanet import DeltaNetSpec
from lehr.spec.layer import Surroundings

UNIT_EPS = 1e-6  # in the length of a query or key


class DeltaNet(nn.Module):
    q_conv: Tensor
    k_conv: Tensor
    v_conv: Tensor
    a_log: Tensor
    dt_bias: Tensor
    q: Linear
    k: Linear
    v: Linear
    z: Linear
    dt_in: Linear
    b: Linear
    out_norm: RMSNorm
    out: Linear

    def __init__(self, spec: DeltaNetSpec, around: Surroundings) -> None:
        super().__init__()
        self.key_dim = spec.key_dim
        self.value_dim = spec.value_dim
        add_parts(self, spec.parts(around))

    def new_cache(self) -> RecurrentState:
        return RecurrentState()

    def forward(self, x: Tensor, sequence: SequenceInfo, cache: RecurrentState | None) -> Tensor:
        log_decay = -self.a_log.exp() * F.softplus(self.dt_in(x).float() + self.dt_bias)
        qkv = [self.q(x), self.k(x), self.v(x)]
        filters = [self.q_conv, self.k_conv, self.v_conv]
        mixed = self.mix(qkv, filters, log_decay, self.b(x).sigmoid(), sequence, cache)
        return self.out(self._gated(mixed, self.z(x), sequence))

    def mix(
        self,
        qkv: list[Tensor],
        filters: list[Tensor],
        log_decay: Tensor,
        beta: Tensor,
        sequence: SequenceInfo,
        cache: RecurrentState | None,
    ) -> Tensor:
        """All that looks across positions, for any number of whole heads."""
        q, k, v = self._convolved(qkv, filters, sequence, cache)
        q, k = (x.unflatten(-1, (-1, self.key_dim)) for x in (q, k))
        v = v.unflatten(-1, (-1, self.value_dim))
        if sequence.kernels.deltanet == "fla" and cache is None:
            return fla_delta_rule(q, k, v, log_decay, beta, sequence.starts, qkv[0].dtype)
        rule = native.delta_rule if _is_native(sequence, q, k, v) else delta_rule
        mixed, state = rule(q, k, v, log_decay, beta, sequence.starts, cache.scan if cache else None)
        if cache:
            cache.scan = state
        return mixed

    def _convolved(
        self, qkv: list[Tensor], filters: list[Tensor], sequence: SequenceInfo, cache: RecurrentState | None
    ) -> list[Tensor]:
        """After SiLU, with each head of q and of k at its fixed length."""
        query_length = self.key_dim**-0.5
        if cache is None and _is_native(sequence, *qkv):
            fused = partial(native.activated_convolution, positions=sequence.positions, eps=UNIT_EPS)
            q = fused(qkv[0], filters[0], head=self.key_dim, length=query_length)
            k = fused(qkv[1], filters[1], head=self.key_dim)
            return [q, k, fused(qkv[2], filters[2])]
        convolved = F.silu(convolve(torch.cat(qkv, -1), torch.cat(filters), None, sequence, cache))
        q, k, v = convolved.split([part.shape[-1] for part in qkv], -1)
        return [self._scaled(q, query_length), self._scaled(k, 1.0), v]

    def _scaled(self, x: Tensor, length: float) -> Tensor:
        x = x.float().unflatten(-1, (-1, self.key_dim))
        return (x * (length * (x.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt())).flatten(2)

    def _gated(self, mixed: Tensor, gate: Tensor, sequence: SequenceInfo) -> Tensor:
        if _is_native(sequence, mixed, gate):
            return native.gated_norm(mixed, gate, self.out_norm.gain, self.out_norm.eps)
        return self.out_norm(mixed).flatten(2) * F.silu(gate)


def _is_native(sequence: SequenceInfo, *tensors: Tensor) -> bool:
    return sequence.kernels.deltanet == "native" and takes(*tensors)
