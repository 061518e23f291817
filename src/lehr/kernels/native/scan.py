"""The selective scan's path through scan.h."""

import torch
from torch import Tensor

from lehr.kernels.native.library import call

CHANNELS = 32  # as in scan.h; a scan's channels must be a multiple
CHUNK = 32


def chunk_length(rows: int, state_elements: int) -> int:
    return CHUNK


def _inputs(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, starts: Tensor | None) -> list[Tensor]:
    keeps = torch.ones(u.shape[:2]) if starts is None else ~starts.expand(u.shape[:2])
    return [x.float().contiguous() for x in (u, delta, A.T, B, C, keeps)]


def forward(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    rows, length, channels = u.shape
    state = A.shape[1]
    y = torch.empty(u.shape)
    states = torch.empty(rows, -(-length // CHUNK), state, channels)
    call("scan", u.dtype, *u.shape, state, CHUNK, *_inputs(u, delta, A, B, C, starts), y, states)
    return y.to(u.dtype), states


def backward(
    dy: Tensor,
    states: Tensor,
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    starts: Tensor | None,
) -> tuple[Tensor, ...]:
    rows, _, channels = u.shape
    state = A.shape[1]
    du, d_delta = torch.empty(2, *u.shape)
    dA = torch.zeros(rows, state, channels)
    dB, dC = torch.empty(2, channels // CHANNELS, *B.shape)
    dy = dy.float().contiguous()
    inputs = _inputs(u, delta, A, B, C, starts)
    call("scan_backward", u.dtype, *u.shape, state, CHUNK, dy, states, *inputs, du, d_delta, dA, dB, dC)
    return du, d_delta, dA.sum(0).T, dB.sum(0), dC.sum(0)
