"""Keyed draws against the distribution that they should have."""

import math
import shutil

import pytest
import torch

from lehr.generation import Sampling
from lehr.generation.keyed import BLOCK, answer_key, draw
from lehr.kernels.decoding import weigh_logits
from lehr.kernels.native import library

DRAWS = 4000
SIZE = 2 * BLOCK + 9
LIKELY = {3: 0.4, SIZE - 1: 0.3, BLOCK: 0.15, 4: 0.1, BLOCK + 70: 0.05}


def shares(sampling, keys, places):
    logits = torch.full((SIZE,), -math.inf)
    logits[list(LIKELY)] = torch.tensor(list(LIKELY.values())).log()
    tokens = draw(logits.expand(DRAWS, -1), sampling, keys, places).tokens
    return tokens.bincount(minlength=SIZE) / DRAWS


@pytest.mark.parametrize(
    ("sampling", "kept", "varies"),
    [
        (Sampling(temperature=1), 5, "sample"),
        (Sampling(temperature=2), 5, "place"),
        (Sampling(temperature=1, top_k=3), 3, "sample"),
        (Sampling(temperature=1, top_p=0.9), 4, "place"),
        (Sampling(temperature=1, top_k=3, top_p=0.8), 2, "sample"),  # of what the three add up to
        (Sampling(temperature=0), 1, "sample"),
        (Sampling(temperature=1e-300), 1, "sample"),
    ],
)
def test_tokens_come_as_often_as_they_should(sampling, kept, varies):
    keys = [answer_key(0, 0, index if varies == "sample" else 0) for index in range(DRAWS)]
    found = shares(sampling, keys, range(DRAWS) if varies == "place" else [0] * DRAWS)
    weights = torch.tensor(list(LIKELY.values())[:kept]) ** (1 / sampling.temperature if kept > 1 else 1)
    expected = torch.zeros(SIZE)
    expected[list(LIKELY)[:kept]] = weights / weights.sum()
    deviations = (expected * (1 - expected) / DRAWS).sqrt()
    assert ((found - expected).abs() <= 4 * deviations).all()


def test_top_p_takes_as_many_tokens_as_it_needs():
    logits = -torch.arange(SIZE) / 1000
    needed = int((logits.softmax(0).cumsum(0) < 0.5).sum()) + 1
    tokens = draw(
        logits.expand(DRAWS, -1), Sampling(temperature=1, top_p=0.5), [1] * DRAWS, range(DRAWS)
    ).tokens
    assert set(tokens.tolist()) == set(range(needed))


def test_rounding_seldom_changes_a_token_even_among_many_alike():
    logits = torch.randn(200, 5000)
    first, second = (
        draw(x, Sampling(temperature=1), range(200), [0] * 200).tokens
        for x in (logits, logits + 1e-3 * torch.randn_like(logits))
    )
    assert (first != second).sum() <= 3


@pytest.mark.slow  # they must be built
@pytest.mark.skipif(not (library.IS_SUPPORTED and shutil.which("g++")), reason="needs Linux and g++")
def test_the_native_sums_equal_the_portable_ones():
    logits = 5 * torch.randn(6, SIZE)
    logits[0, [BLOCK + 1, SIZE - 1]] = 40.0
    logits[1, 7:] = -math.inf
    logits[2, 9] = math.nan
    logits[3, 9] = math.inf
    expected = weigh_logits(logits, 0.7, BLOCK)
    with library.using():
        found = weigh_logits(logits, 0.7, BLOCK)
    sound = [0, 1, 4, 5]
    torch.testing.assert_close([x[sound] for x in found], [x[sound] for x in expected])
    assert found.sums[2:4].sum(1).isnan().all() and expected.sums[2:4].sum(1).isnan().all()
