"""Draws whose noise is a hash of the seed, the prompt's key, the sample, the position and the token.

The largest logit after Gumbel noise is an exact sample, and one that rounding seldom changes. It is taken
twice, among blocks of the vocabulary and then within the block, so that few tokens need noise.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lehr.generation.sampling import Sampling
from lehr.kernels.dropout import subkeys
from lehr.model.seeding import seed_of

BLOCK = 256  # tokens
LOWEST = -80.0  # of a logit below the highest: it keeps `exp` off its slow path, and -inf out of the entropy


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
    scaled = logits - logits.amax(1, keepdim=True)
    if sampling.temperature not in (0, 1):
        scaled = scaled / max(sampling.temperature, torch.finfo(scaled.dtype).tiny)
    bounded = scaled.clamp(min=LOWEST)
    weights = bounded.exp()
    total = weights.sum(1)
    entropies = total.log() - torch.linalg.vecdot(weights, bounded) / total
    if sampling.temperature == 0:
        tokens = logits.argmax(1)
    else:
        tokens = _noisy_best(_likeliest(weights, scaled, sampling), keys, places)
    return Drawn(tokens, scaled.gather(1, tokens[:, None])[:, 0] - total.log(), entropies)


def _likeliest(weights: Tensor, scaled: Tensor, sampling: Sampling) -> Tensor:
    """0 for the tokens that `top_k` and `top_p` leave out. Of equal ones the first is kept."""
    if not sampling.top_k and sampling.top_p >= 1:
        return weights
    ids = scaled.argsort(dim=1, descending=True, stable=True)[:, : sampling.top_k or None]
    kept = weights.gather(1, ids)
    if sampling.top_p < 1:  # the smallest set whose probability reaches it
        sums = kept.cumsum(1)
        kept[:, 1:] *= sums[:, :-1] < sampling.top_p * sums[:, -1:]
    return torch.zeros_like(weights).scatter_(1, ids, kept)


def _noisy_best(weights: Tensor, keys: Sequence[int], places: Sequence[int]) -> Tensor:
    rows, size = weights.shape
    device = weights.device
    blocks = (F.pad(weights, (0, -size % BLOCK)) if size % BLOCK else weights).view(rows, -1, BLOCK)
    whole = torch.tensor([keys, places], device=device)
    halves = subkeys(torch.stack([whole[0] >> 32, whole[0] & 0xFFFFFFFF]), whole[1])[..., None]

    def first_to_arrive(rates: Tensor, names: Tensor) -> Tensor:
        """Gumbel noise on a logarithm is a race of exponential waits."""
        bits = subkeys(halves[0], subkeys(halves[1], names))
        waits = -torch.log1p(((bits >> 8) + 0.5).mul(-(2.0**-24)).clamp(min=2.0**-24 - 1))
        return (rates / waits).argmax(1)

    block = first_to_arrive(blocks.sum(2), ~torch.arange(blocks.shape[1], device=device))
    first = block * BLOCK
    within = blocks[torch.arange(rows, device=device), block]
    tokens = first + first_to_arrive(within, first[:, None] + torch.arange(BLOCK, device=device))
    return tokens.clamp(max=size - 1)  # with NaN, any place may win
