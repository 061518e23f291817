"""What makes a model of transformers faster changes nothing that it computes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from lehr.kernels import products
from lehr.kernels.native import library
from lehr.model.custom import by_document
from lehr.model.general import kernels
from lehr.model.general.documents import SHORT, by_length
from lehr.model.layers import extend
from tests.support.tensors import assert_twins

LENGTH = 70
CAUSAL = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()[None, None]


class Block(nn.Linear):
    def forward(self, x, options):
        q, k, v = super().forward(x).unflatten(2, (8, 32)).transpose(1, 2).split([4, 2, 2], 1)
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


@pytest.mark.parametrize("is_native", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("is_mixed", "tolerance"), [(False, 2e-5), (True, 3e-2)])
@pytest.mark.parametrize(
    ("options", "is_replaced"),
    [
        ({"is_causal": True, "scale": 0.3}, True),
        ({"attn_mask": CAUSAL.triu(-9)}, True),
        ({"attn_mask": CAUSAL.tril(-1)}, False),
        ({"attn_mask": CAUSAL.float()}, False),
        ({}, False),
    ],
)
def test_a_block_computes_the_same_with_lehrs_kernels(
    monkeypatch, options, is_replaced, is_mixed, tolerance, is_native
):
    if is_native and not library.IS_SUPPORTED:
        pytest.skip("no native kernels here")
    calls = []
    attention = kernels.attention
    monkeypatch.setattr(kernels, "attention", lambda *given: calls.append(given) or attention(*given))
    monkeypatch.setattr(products, "FEWEST_MULTIPLICATIONS", 0)
    block = Block(16, 256)
    extend(block, kernels.WithCpuKernels)

    def fast(x):
        with library.using(is_native), torch.autocast("cpu", enabled=is_mixed):
            return block(x, options)

    assert_twins(fast, lambda x: Block.forward(block, x, options), [torch.randn(2, LENGTH, 16)], tolerance)
    assert bool(calls) == is_replaced


def test_one_long_document_does_not_pad_the_short_ones():
    ids = torch.randint(100, (2, 400))
    starts = torch.zeros_like(ids, dtype=torch.bool)
    starts[1, [40, 110, *range(120, 400, SHORT)]] = True
    sizes = []

    def running_sum(rows):
        sizes.append(rows.numel())
        return rows.cumsum(1)[..., None]

    found = by_length(running_sum, ids, starts)
    assert sum(sizes) < 1.1 * ids.numel()
    assert_close(found, by_document(running_sum, ids, starts))
