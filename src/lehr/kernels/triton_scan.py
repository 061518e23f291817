"""The selective scan in Triton. A program holds the state of a few channels in registers, for one chunk.

All chunks run at once, in three kernels: what each chunk adds to the state, a short one that carries this
across the chunks, and the outputs from each chunk's true start. The gradient g by the state is the same
recurrence backward in time. No sum is atomic, so results repeat exactly.

The gradient by the exponent delta[t] A is w[t] = g[t] (h[t] - b[t]), where b is what step t adds. It also
obeys w[t] = w[t + 1] + dy[t] C[t] h[t] - g[t] b[t], whose terms need either h or g. So one sweep forward and
one backward give it, and no step's state is ever stored. The terms cancel in part, so where a decay is
nearly 0, this gradient is the rounding of one chunk's sums and not 0.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK = 64
TILE_ELEMENTS = 512  # of the state, in one program
WARPS = 1
LOG2_E = tl.constexpr(1.4426950408889634)


def chunk_length(rows: int, state_elements: int) -> int:
    return CHUNK


@triton.jit
def _tile(E: tl.constexpr, N: tl.constexpr, TILE_E: tl.constexpr, TILE_N: tl.constexpr):
    """This program's channels and states, with its offsets in an [N, E] array and which of them exist."""
    e = tl.program_id(1) * TILE_E + tl.arange(0, TILE_E)[None, :]
    n = tl.arange(0, TILE_N)[:, None]
    return e, n, n * E + e, (n < N) & (e < E)


@triton.jit
def _chunk(length, CHUNK: tl.constexpr):
    """Its number over all rows, its first step likewise, and how many steps it has."""
    number = tl.program_id(0).to(tl.int64)
    chunks = tl.cdiv(length, CHUNK)
    start = tl.program_id(0) % chunks * CHUNK
    return number, number // chunks * length + start, tl.minimum(CHUNK, length - start)


@triton.jit
def _load(array, t, index, WIDTH: tl.constexpr, valid):
    return tl.load(array + t * WIDTH + index, index < tl.where(valid, WIDTH, 0), 0.0).to(tl.float32)


@triton.jit
def _store(array, t, index, WIDTH: tl.constexpr, valid, value):
    tl.store(array + t * WIDTH + index, value, index < tl.where(valid, WIDTH, 0))


@triton.jit
def _decay(delta, log2_A, starts, t, valid):
    decay = tl.exp2(delta * log2_A)
    if starts is not None:
        decay = tl.where(tl.load(starts + t, valid, 0) != 0, 0.0, decay)
    return decay


@triton.jit
def _summarise(
    xs, deltas, As, Ms, starts, sums, decays, length,
    E: tl.constexpr, N: tl.constexpr, TILE_E: tl.constexpr, TILE_N: tl.constexpr, CHUNK: tl.constexpr,
    BACKWARD: tl.constexpr,
):  # fmt: skip
    """What a chunk hands on from a zero start, and by how much it shrinks what it is handed."""
    e, n, tile, exists = _tile(E, N, TILE_E, TILE_N)
    number, first, steps = _chunk(length, CHUNK)
    log2_A = tl.load(As + tile, exists, 0.0) * LOG2_E
    h = tl.zeros_like(log2_A)
    elapsed = tl.zeros((1, TILE_E), tl.float32)
    keeps = 1.0
    for i in range(CHUNK):
        step = CHUNK - 1 - i if BACKWARD else i
        t = first + step
        valid = step < steps
        delta = _load(deltas, t, e, E, valid)
        x = _load(xs, t, e, E, valid)
        m = _load(Ms, t, n, N, valid)
        decay = _decay(delta, log2_A, starts, t, valid)
        h = decay * (h + x * m) if BACKWARD else decay * h + (delta * x) * m
        elapsed += delta
        if starts is not None:
            keeps = tl.where(tl.load(starts + t, valid, 0) != 0, 0.0, keeps)
    tl.store(sums + number * N * E + tile, h, exists)
    tl.store(decays + number * N * E + tile, tl.exp2(elapsed * log2_A) * keeps, exists)


@triton.jit
def _carry(sums, decays, chunks, SIZE: tl.constexpr, TILE: tl.constexpr, BACKWARD: tl.constexpr):
    """Replaces what each chunk hands on by what it is handed."""
    index = tl.program_id(1) * TILE + tl.arange(0, TILE)
    h = tl.zeros((TILE,), tl.float32)
    done = 0
    while done < chunks:
        number = tl.program_id(0).to(tl.int64) * chunks + (chunks - 1 - done if BACKWARD else done)
        place = number * SIZE + index
        exists = index < SIZE
        added = tl.load(sums + place, exists, 0.0)
        decay = tl.load(decays + place, exists, 0.0)
        tl.store(sums + place, h, exists)
        h = decay * h + added
        done = done + 1


@triton.jit
def _outputs(
    us, deltas, As, Bs, Cs, starts, states, ys, length,
    E: tl.constexpr, N: tl.constexpr, TILE_E: tl.constexpr, TILE_N: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    e, n, tile, exists = _tile(E, N, TILE_E, TILE_N)
    number, first, steps = _chunk(length, CHUNK)
    log2_A = tl.load(As + tile, exists, 0.0) * LOG2_E
    h = tl.load(states + number * N * E + tile, exists, 0.0)
    for step in range(CHUNK):
        t = first + step
        valid = step < steps
        delta = _load(deltas, t, e, E, valid)
        u = _load(us, t, e, E, valid)
        B = _load(Bs, t, n, N, valid)
        C = _load(Cs, t, n, N, valid)
        h = _decay(delta, log2_A, starts, t, valid) * h + (delta * u) * B
        _store(ys, t, e, E, valid, tl.sum(h * C, 0, keep_dims=True))


@triton.jit
def _gradients(
    dys, us, deltas, As, Bs, Cs, starts, states, handed, dus, d_deltas, dAs, dBs, dCs, length,
    E: tl.constexpr, N: tl.constexpr, TILE_E: tl.constexpr, TILE_N: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """dAs has a part for each chunk, and dBs and dCs for each tile of channels."""
    e, n, tile, exists = _tile(E, N, TILE_E, TILE_N)
    number, first, steps = _chunk(length, CHUNK)
    tiles = tl.num_programs(1)
    log2_A = tl.load(As + tile, exists, 0.0) * LOG2_E
    h = tl.load(states + number * N * E + tile, exists, 0.0)
    dA = tl.zeros_like(h)
    elapsed = tl.zeros((1, TILE_E), tl.float32)
    for step in range(CHUNK):
        t = first + step
        valid = step < steps
        delta = _load(deltas, t, e, E, valid)
        u = _load(us, t, e, E, valid)
        dy = _load(dys, t, e, E, valid)
        B = _load(Bs, t, n, N, valid)
        C = _load(Cs, t, n, N, valid)
        h = _decay(delta, log2_A, starts, t, valid) * h + (delta * u) * B
        elapsed += delta
        read = h * C
        dA += (elapsed * dy) * read
        _store(dCs, t * tiles + tl.program_id(1), n, N, valid, tl.sum(h * dy, 1, keep_dims=True))
        _store(d_deltas, t, e, E, valid, dy * tl.sum(read * log2_A, 0, keep_dims=True))  # for the next sweep
    tl.debug_barrier()

    g = tl.load(handed + number * N * E + tile, exists, 0.0)
    dA += elapsed * g * h
    by_delta = tl.sum(g * h * log2_A, 0, keep_dims=True)
    for i in range(CHUNK):
        t = first + CHUNK - 1 - i
        valid = CHUNK - 1 - i < steps
        delta = _load(deltas, t, e, E, valid)
        u = _load(us, t, e, E, valid)
        dy = _load(dys, t, e, E, valid)
        B = _load(Bs, t, n, N, valid)
        C = _load(Cs, t, n, N, valid)
        g += dy * C
        drive = delta * u
        written = g * B
        dA -= (elapsed * drive) * written
        by_delta += _load(d_deltas, t, e, E, valid) - drive * tl.sum(written * log2_A, 0, keep_dims=True)
        by_drive = tl.sum(written, 0, keep_dims=True)
        _store(dBs, t * tiles + tl.program_id(1), n, N, valid, tl.sum(g * drive, 1, keep_dims=True))
        _store(dus, t, e, E, valid, by_drive * delta)
        _store(d_deltas, t, e, E, valid, by_delta / LOG2_E + by_drive * u)
        g *= _decay(delta, log2_A, starts, t, valid)
        elapsed -= delta
    tl.store(dAs + number * N * E + tile, dA, exists)


class _Launch:
    """The sizes that all kernels of one scan share."""

    def __init__(self, u: Tensor, A: Tensor) -> None:
        self.rows, self.length, channels = u.shape
        state_size = A.shape[1]
        tile_n = triton.next_power_of_2(state_size)
        tile_e = max(1, TILE_ELEMENTS // tile_n)
        self.chunks = triton.cdiv(self.length, CHUNK)
        self.tiles = triton.cdiv(channels, tile_e)
        self.grid = (self.rows * self.chunks, self.tiles)
        self.sizes = {"E": channels, "N": state_size, "TILE_E": tile_e, "TILE_N": tile_n, "CHUNK": CHUNK}
        self.sizes |= {"length": self.length, "num_warps": WARPS}

    def handed(
        self, x: Tensor, delta: Tensor, A: Tensor, M: Tensor, starts: Tensor | None, back: bool
    ) -> Tensor:
        """What each chunk starts from."""
        sums, decays = (A.new_empty(self.rows, self.chunks, *A.shape) for _ in range(2))
        _summarise[self.grid](x, delta, A, M, starts, sums, decays, BACKWARD=back, **self.sizes)
        _carry[self.rows, triton.cdiv(A.numel(), 256)](sums, decays, self.chunks, A.numel(), 256, back)
        return sums


def _contiguous(*tensors: Tensor | None) -> list:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def forward(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    launch = _Launch(u, A)
    u, delta, A, B, C, starts = _contiguous(u, delta, A.T, B.float(), C.float(), starts)
    states = launch.handed(u, delta, A, B, starts, back=False)
    y = torch.empty_like(u)
    _outputs[launch.grid](u, delta, A, B, C, starts, states, y, **launch.sizes)
    return y, states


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
    launch = _Launch(u, A)
    dy, u, delta, A, B, C, starts = _contiguous(dy, u, delta.float(), A.T, B.float(), C.float(), starts)
    handed = launch.handed(dy, delta, A, C, starts, back=True)
    du, d_delta, dA = map(torch.empty_like, (u, delta, states))
    dB, dC = (B.new_empty(launch.rows, launch.length, launch.tiles, len(A)) for _ in range(2))
    _gradients[launch.grid](
        dy, u, delta, A, B, C, starts, states, handed, du, d_delta, dA, dB, dC, **launch.sizes
    )
    return du, d_delta, dA.sum((0, 1)).T, dB.sum(2), dC.sum(2)
