"""The gated delta rule (Yang et al., 2024). Each head has a matrix S, which decays and is then corrected:

    S ← exp(g[t]) S,    S ← S + k[t] (beta[t] (v[t] - k[t] S)),    y[t] = q[t] S.

q and k are [rows, length, key heads, key size], v [rows, length, heads, value size], and g and beta
[rows, length, heads]. A key head serves neighbouring heads. S is cleared where `starts` is true. Both
functions compute in fp32, start from `state` if there is one, and return y with the last S.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lehr.spec.deltanet import CHUNK

FORGOTTEN = -40.0  # a decay's logarithm below which it counts as 0; a CPU is slow on the tiniest numbers


def plain_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    starts: Tensor | None = None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2)[..., None] for x in (q, k))
    S = v.new_zeros(len(v), *k.shape[2:4], v.shape[3]) if state is None else state
    ys = []
    for t in range(v.shape[1]):
        S = S * g[:, t, :, None, None].exp()
        if starts is not None:
            S = S * ~starts[:, t, None, None, None]
        correction = beta[:, t, :, None] * (v[:, t] - (k[:, t] * S).sum(2))
        S = S + k[:, t] * correction[:, :, None]
        ys.append((q[:, t] * S).sum(2))
    return torch.stack(ys, 1), S


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    starts: Tensor | None = None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A chunk's corrections solve one triangular system, so only S goes from chunk to chunk in turn."""
    rows, length, heads, _ = v.shape
    key_heads, key_size = k.shape[2:]
    size = min(CHUNK, length)

    def chunked(x: Tensor) -> Tensor:
        """[chunks, rows, key heads, heads of each or 1, size, width]. Padding changes no state."""
        if length % size:
            x = F.pad(x, (0, 0, 0, 0, 0, -length % size))
        x = x.unflatten(2, (key_heads, -1)).unflatten(1, (-1, size)).permute(1, 0, 3, 4, 2, 5)
        return x.float().contiguous()

    with torch.autocast(v.device.type, enabled=False):
        dtype = v.dtype
        q, k, v, g, beta = map(chunked, (q, k, v, g[..., None], beta[..., None]))
        between, since_state = _decays(g, starts)
        identity = torch.eye(size, device=v.device)
        system = (k @ k.mT) * between * beta
        solution = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
        own = (solution * beta.mT) @ v
        read = (solution * (beta * since_state).mT) @ k
        written = k * between[..., -1, :, None]
        kept = since_state[..., -1:, :]

        first = v.new_zeros(rows, heads, key_size, v.shape[-1]) if state is None else state
        inputs = (x.flatten(1, 3) for x in (own, read, written, kept))
        corrections, states, last = torch.ops.lehr.delta_carry(*inputs, first.flatten(0, 1))
        y = ((q @ k.mT) * between) @ corrections.view(v.shape)
        y = torch.addcmul(y, q @ states.view(*v.shape[:4], key_size, -1), since_state)
    y = y.permute(1, 0, 4, 2, 3, 5).flatten(3, 4).flatten(1, 2)
    return y[:, :length].to(dtype), last.view_as(first)


def _decays(g: Tensor, starts: Tensor | None) -> tuple[Tensor, Tensor]:
    """What each position keeps of each one before it in its chunk, and of the state before the chunk."""
    size = g.shape[-2]
    sees = torch.ones(size, size, dtype=torch.bool, device=g.device).tril()
    # Each stretch is summed by itself: a difference of running sums would round by what came before it.
    between = (g * sees.tril(-1)).cumsum(-2)
    total = g.cumsum(-2)
    sees = sees & (between > FORGOTTEN)
    sees_state = total > FORGOTTEN
    if starts is not None:
        padded = F.pad(starts, (0, -starts.shape[1] % size)).unflatten(1, (-1, size))
        documents = padded.cumsum(2).transpose(0, 1)[:, :, None, None, :, None]
        sees = sees & (documents == documents.mT)
        sees_state = sees_state & (documents == 0)
    return between.clamp(min=FORGOTTEN).exp() * sees, total.clamp(min=FORGOTTEN).exp() * sees_state


def _carry(own: Tensor, read: Tensor, written: Tensor, kept: Tensor, first: Tensor) -> tuple[Tensor, ...]:
    """Each chunk's corrections, the state before each chunk, and the last state."""
    corrections, states, last = _carry_shapes(own, read, written, kept, first)
    states[0] = first
    for n, (state, following) in enumerate(zip(states, (*states[1:], last), strict=True)):
        torch.baddbmm(own[n], read[n], state, alpha=-1, out=corrections[n])
        torch.mul(state, kept[n], out=following).baddbmm_(written[n].mT, corrections[n])
    return corrections, states, last


def _carry_back(
    by_corrections: Tensor, by_states: Tensor, by_last: Tensor, read: Tensor, written: Tensor, kept: Tensor
) -> tuple[Tensor, ...]:
    """The whole gradients by each chunk's corrections, by the state after each chunk, and by the first."""
    by_own, by_following, by_first = _carry_shapes(by_corrections, read, written, kept, by_last)
    by_following[-1] = by_last
    for n, by_state in reversed(list(enumerate((by_first, *by_following[:-1])))):
        torch.baddbmm(by_corrections[n], written[n], by_following[n], out=by_own[n])
        torch.addcmul(by_states[n], by_following[n], kept[n], out=by_state)
        by_state.baddbmm_(read[n].mT, by_own[n], alpha=-1)
    return by_own, by_following, by_first


def _carry_shapes(own: Tensor, read: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
    state = (own.shape[1], read.shape[-1], own.shape[-1])
    return own.new_empty(own.shape), own.new_empty(len(own), *state), own.new_empty(state)


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[1:4], *output[:2])


def _gradients(ctx: Any, *by_outputs: Tensor) -> tuple[Tensor, ...]:
    *inputs, corrections, states = ctx.saved_tensors
    by_own, by_following, by_first = torch.ops.lehr.delta_carry_back(*by_outputs, *inputs)
    by_kept = (by_following * states).sum((2, 3), keepdim=True)
    return by_own, -(by_own @ states.mT), corrections @ by_following.mT, by_kept, by_first


# As operators, so that a compiler does not unroll their loops.
_SHARED = "Tensor read, Tensor written, Tensor kept"
_RESULTS = "(Tensor, Tensor, Tensor)"
torch.library.define("lehr::delta_carry", f"(Tensor own, {_SHARED}, Tensor first) -> {_RESULTS}")
torch.library.impl("lehr::delta_carry", "default", _carry)
torch.library.register_fake("lehr::delta_carry", _carry_shapes)
torch.library.register_autograd("lehr::delta_carry", _gradients, setup_context=_remember)
torch.library.define("lehr::delta_carry_back", f"(Tensor a, Tensor b, Tensor c, {_SHARED}) -> {_RESULTS}")
torch.library.impl("lehr::delta_carry_back", "default", _carry_back)
torch.library.register_fake("lehr::delta_carry_back", lambda a, b, c, read, *rest: _carry_shapes(a, read))
