"""Draws whose noise is a hash of the seed, the prompt's key, the sample, the position and the token.

The largest logit after Gumbel noise is an exact sample, and one that rounding seldom changes. It is taken
twice, among blocks of the vocabulary and then within the block, so that few tokens need noise.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lehr.generation.sampling import Sampling
from lehr.kernels.decoding import weigh_logits
from lehr.kernels.dropout import subkeys
from lehr.model.seeding import seed_of

BLOCK = 256  # tokens
COLDEST = 1e-20  # a temperature whose inverse is still far from overflow
FIRST_CANDIDATES = 64  # for `top_p`, which takes more only where they fall short


class Drawn(NamedTuple):
    """One for each row. The last two are of the logits over the temperature, before `top_k` and `top_p`."""

    tokens: Tensor
    log_probabilities: Tensor  # NaN where the logits are not finite
    entropies: Tensor


def answer_key(seed: int, prompt_key: int, sample: int) -> int:
    return seed_of(f"{seed}/answer/{prompt_key}/{sample}")


def draw(logits: Tensor, sampling: Sampling, keys: Sequence[int], places: Sequence[int]) -> Drawn:
    """`keys` has each row's `answer_key`, and `places` how many tokens its answer has so far."""
    logits = logits.float()
    temperature = max(sampling.temperature or 1.0, COLDEST)
    best, sums, moments = weigh_logits(logits, temperature, BLOCK)
    total = sums.sum(1)
    highest = logits.gather(1, best[:, None])
    tokens = best
    if sampling.temperature:
        allowed = logits
        if sampling.top_k or sampling.top_p < 1:
            allowed = logits.masked_fill(
                logits < _lowest_kept(logits, sampling, temperature, total), -torch.inf
            )
            sums = weigh_logits(allowed, temperature, BLOCK).sums
        noise = _Noise(keys, places, logits.device)
        block = noise.best_of(sums.log(), ~torch.arange(sums.shape[1], device=logits.device))
        ids = block[:, None] * BLOCK + torch.arange(BLOCK, device=logits.device)
        existing = ids.clamp(max=logits.shape[1] - 1)
        scores = ((allowed.gather(1, existing) - highest) / temperature).where(ids == existing, -torch.inf)
        tokens = existing.gather(1, noise.best_of(scores, ids)[:, None])[:, 0]
    chosen = (logits.gather(1, tokens[:, None]) - highest)[:, 0] / temperature
    return Drawn(tokens, chosen - total.log(), total.log() - moments / total)


def _lowest_kept(logits: Tensor, sampling: Sampling, temperature: float, total: Tensor) -> Tensor:
    """Each row's last logit among the `top_k`, and of the fewest of those that add up to `top_p`."""
    size = logits.shape[1]
    count = min(sampling.top_k or FIRST_CANDIDATES, size)
    while True:
        values = logits.topk(count).values
        if sampling.top_p >= 1:
            return values[:, -1:]
        sums = ((values - values[:, :1]) / temperature).exp().cumsum(1)
        short = sums < sampling.top_p * (sums[:, -1:] if sampling.top_k else total[:, None])
        if count == size or not short[:, -1].any():
            return values.gather(1, short.sum(1, keepdim=True).clamp(max=count - 1))
        count = min(16 * count, size)


class _Noise:
    """Both halves of a key go in, or two of a long run's answers would share their noise."""

    def __init__(self, keys: Sequence[int], places: Sequence[int], device: torch.device) -> None:
        whole, place = torch.tensor([keys, places], device=device)
        self._halves = subkeys(torch.stack([whole >> 32, whole & 0xFFFFFFFF]), place)[..., None]

    def best_of(self, scores: Tensor, names: Tensor) -> Tensor:
        bits = subkeys(self._halves[0], subkeys(self._halves[1], names))
        # Near 0, where a float is finest, lie the numbers that let an unlikely token win.
        uniform = ((bits + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
        return (scores - torch.log1p(-uniform).neg().log()).argmax(1)
