"""Which way attention takes on each device, and that its parts add up to the whole."""

from functools import partial
from random import Random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from lehr.config.model import Model
from lehr.kernels import attention as kernels
from lehr.kernels.attention import attention, plain_attention, queries_at_once
from lehr.kernels.masks import MaskInParts
from lehr.model.sequence import SequenceInfo
from tests.support.models import TINY, random_model


def test_attention_in_parts_equals_the_whole():
    random = Random(0)
    for _ in range(60):
        keys = random.randint(2, 24)
        window = random.choice([None, 1, 3, 9])
        causal = random.random() < 0.7
        documents = (torch.rand(2, keys) < 0.2).cumsum(1) if random.random() < 0.5 else None
        queries = random.choice([keys, random.randint(1, keys)])
        distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        visible = (distance.abs() < (window or keys)) & ((distance >= 0) | (not causal))
        if documents is not None:
            visible = visible & (documents[:, None, -queries:, None] == documents[:, None, None, :])
        mask = MaskInParts(random.choice([1, 5, 32]), documents, window, causal)
        cap = random.choice([0, 0.7])
        shapes = [(2, 4, queries, 8), (2, 2, keys, 8), (2, 2, keys, 8)]
        inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        outer = torch.randn_like(inputs[0])
        found, expected = (
            (output, *torch.autograd.grad(output, inputs, outer))
            for output in (attention(*inputs, mask, cap=cap), plain_attention(*inputs, visible, cap=cap))
        )
        assert_close(found, expected)
        assert torch.equal(plain_attention(*inputs, mask, cap=cap), expected[0])


@pytest.mark.parametrize("sizes", [{}, {"window": 7}, {"causal": False}])
def test_a_model_scores_long_rows_as_it_trains_on_them(monkeypatch, sizes):
    monkeypatch.setattr(kernels, "LONGEST_DENSE_MASK", 16)
    monkeypatch.setattr(kernels, "MASKED_QUERIES", 8)
    model = random_model(**sizes)
    ids = torch.randint(300, (2, 30))
    starts = torch.rand(2, 30) < 0.1
    assert torch.is_tensor(model.layouts(ids, starts, None)[0].mask)  # a CPU trains as it always has
    expected = model(ids, starts)
    with torch.no_grad():
        assert isinstance(model.layouts(ids, starts, None)[0].mask, MaskInParts)
        assert_close(model(ids, starts), expected)


@pytest.mark.parametrize(
    ("device", "efficient", "flash", "unmasked", "masked"),
    [
        ("cpu", False, False, None, None),
        ("mps", True, True, 256, 256),
        ("cuda", True, True, None, None),
        ("cuda", False, False, 256, 256),  # a Radeon for which torch has no kernel
        ("cuda", False, True, None, 256),  # a head size that only flash pads
    ],
)
def test_a_device_without_a_kernel_takes_a_few_queries_at_a_time(
    monkeypatch, device, efficient, flash, unmasked, masked
):
    monkeypatch.setattr(kernels, "_cuda_has_kernel", kernels._cuda_has_kernel.__wrapped__)
    monkeypatch.setattr(torch, "empty", lambda *shape, dtype, **_: torch.zeros(shape, dtype=dtype))
    monkeypatch.setattr(torch.backends.cuda, "can_use_efficient_attention", lambda _: efficient)
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda _: flash)
    at_once = partial(queries_at_once, torch.device(device), 64)
    assert (at_once(2048, False), at_once(2048, True), at_once(1, True)) == (unmasked, masked, None)


@pytest.mark.parametrize("kernel", ["portable", "flash", "cudnn"])
@pytest.mark.parametrize(("queries", "is_masked"), [(192, True), (192, False), (64, False), (1, False)])
def test_cudnn_is_used_only_by_name_and_never_with_a_mask(monkeypatch, kernel, queries, is_masked):
    allowed = []

    def noting(*_, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    ids = torch.zeros(1, 192, dtype=torch.long, device="meta")
    mask = SequenceInfo.of(Model(**TINY).spec(), ids, ids > 0 if is_masked else None).mask
    k = torch.empty(1, 2, 192, 8, dtype=torch.bfloat16, device="meta")
    attention(k[:, :, :queries], k, k, mask, kernel)
    assert allowed == [kernel == "cudnn" and queries == 192 and not is_masked]
