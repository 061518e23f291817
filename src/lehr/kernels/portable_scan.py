"""The selective scan in plain torch operations, for any device and without a compiler.

A chunk is [steps, rows, state, channels] and small enough to stay in a CPU's cache. Only the recurrence
itself goes step by step, at one operation a step.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

CHUNK_ELEMENTS = 2**19
SHORTEST_CHUNK = 16
LONGEST_CHUNK = 64


def chunk_length(rows: int, state_elements: int) -> int:
    return min(LONGEST_CHUNK, max(SHORTEST_CHUNK, CHUNK_ELEMENTS // (rows * state_elements)))


class _Chunks:
    """The inputs with time first, and the buffers that each chunk fills anew."""

    def __init__(
        self, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, starts: Tensor | None
    ) -> None:
        rows, self.length, channels = u.shape
        self.size = min(self.length, chunk_length(rows, A.numel()))
        self.u, self.delta, self.B, self.C = (_time_first(x) for x in (u, delta, B, C))
        self.drive = self.delta * self.u
        self.A = A.T.contiguous()
        self.log2_A = self.A / math.log(2)  # exp2 takes half the time of exp
        self.keeps = None if starts is None else _time_first(~starts[..., None])
        self.decay = A.new_empty(self.size, rows, A.shape[1], channels)
        self.h = A.new_empty(self.size + 1, rows, A.shape[1], channels)  # from the state before the chunk
        self.decay_steps = self.decay.unbind()
        self.h_steps = self.h.unbind()

    def __iter__(self) -> Iterator[slice]:
        return (
            slice(start, min(self.length, start + self.size)) for start in range(0, self.length, self.size)
        )

    def fill(self, steps: slice, before: Tensor) -> tuple[Tensor, Tensor]:
        """The decay and the state at each of these steps."""
        count = steps.stop - steps.start
        self.h[0] = before
        decay = torch.mul(self.delta[steps], self.log2_A, out=self.decay[:count]).exp2_()
        if self.keeps is not None:
            decay.mul_(self.keeps[steps])
        h = torch.mul(self.B[steps].mT, self.drive[steps], out=self.h[1 : count + 1])
        for t in range(count):
            self.h_steps[t + 1].addcmul_(self.decay_steps[t], self.h_steps[t])
        return decay, h


def _time_first(x: Tensor) -> Tensor:
    """[length, rows, 1, width] in fp32."""
    return x.transpose(0, 1).to(torch.float32).contiguous()[:, :, None]


def _rows_first(x: Tensor) -> Tensor:
    return x[:, :, 0].transpose(0, 1).contiguous()


def forward(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    starts: Tensor | None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """y, and the state before each chunk. A given `state` is started from, and left at the last step's."""
    chunks = _Chunks(u, delta, A, B, C, starts)
    parts = list(chunks)
    y = torch.empty_like(chunks.u)
    states = A.new_empty(len(u), len(parts), *chunks.A.shape)
    last = torch.zeros_like(chunks.h[0]) if state is None else state
    for index, steps in enumerate(parts):
        states[:, index] = last
        _, h = chunks.fill(steps, last)
        torch.matmul(chunks.C[steps], h, out=y[steps])
        last = h[-1]
    if state is not None:
        state.copy_(last)
    return _rows_first(y).to(u.dtype), states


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
    chunks = _Chunks(u, delta, A, B, C, starts)
    dy = _time_first(dy)
    d_drive, d_delta, dB, dC = (torch.empty_like(x) for x in (dy, dy, chunks.B, chunks.C))
    buffer = torch.empty_like(chunks.decay)
    dA = torch.zeros_like(chunks.A)
    g_steps = buffer.unbind()
    carried = torch.zeros_like(buffer[0])
    ones = A.new_ones(1, A.shape[1])
    for index, steps in reversed(list(enumerate(chunks))):
        decay, h = chunks.fill(steps, states[:, index])
        g = torch.mul(chunks.C[steps].mT, dy[steps], out=buffer[: len(h)])  # the gradient by each state
        g[-1] += carried
        for t in range(len(h) - 1, 0, -1):
            g_steps[t - 1].addcmul_(chunks.decay_steps[t], g_steps[t])
        torch.matmul(dy[steps], h.mT, out=dC[steps])
        torch.matmul(chunks.drive[steps], g.mT, out=dB[steps])
        torch.matmul(chunks.B[steps], g, out=d_drive[steps])

        carried.copy_(g.mul_(decay)[0])
        by_exponent = g.mul_(chunks.h[: len(h)])
        dA += torch.mul(by_exponent, chunks.delta[steps], out=decay).flatten(0, 1).sum(0)
        torch.matmul(ones, by_exponent.mul_(chunks.A), out=d_delta[steps])
    d_delta.addcmul_(d_drive, chunks.u)
    du, d_delta, dB, dC = map(_rows_first, (d_drive.mul_(chunks.delta), d_delta, dB, dC))
    return du, d_delta, dA.T, dB, dC
