"""Each fast path against its plain twin, in values and gradients."""

from functools import partial
from random import Random

import pytest
import torch
from torch.testing import assert_close

from lehr.kernels import head_loss as head
from lehr.kernels import products
from lehr.kernels.attention import attention, plain_attention
from lehr.kernels.masks import dense_mask
from lehr.kernels.newton_schulz import orthogonalise, plain_orthogonalise
from lehr.kernels.pointwise import plain_rms_norm, plain_rotate, rms_norm, rotate
from tests.support.tensors import assert_twins, largest_tensor

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 3e-2}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("loss_of", [head.chunk_loss, head.chunk_loss_in_place])
@pytest.mark.parametrize("scale", [1, 60])  # at 60, probabilities underflow
def test_head_loss(monkeypatch, dtype, loss_of, scale):
    monkeypatch.setattr(head, "CPU_CHUNK", 1)
    labels = torch.randint(101, (3, 111))
    labels[torch.rand(3, 111) < 0.3] = head.IGNORED
    assert_twins(
        lambda hidden, weight: head.head_loss(hidden, weight, labels, head.HeadKernel(dtype, loss_of)).total,
        lambda hidden, weight: head.plain_head_loss(hidden, weight, labels),
        [torch.randn(3, 111, 16), torch.randn(101, 16) * scale / 4],
        TOLERANCES[dtype] * scale**0.6,
    )


def test_head_loss_with_a_bias():
    labels = torch.randint(11, (2, 9)).where(torch.rand(2, 9) < 0.7, head.IGNORED)
    assert_twins(
        lambda hidden, weight, bias: head.head_loss(hidden, weight, labels, head.HeadKernel(), bias).total,
        lambda hidden, weight, bias: head.plain_head_loss(hidden, weight, labels, bias),
        [torch.randn(2, 9, 16), torch.randn(11, 16), torch.randn(11)],
    )


def test_full_logits_never_exist():
    hidden, weight = torch.randn(4, 1024, 8, requires_grad=True), torch.randn(8192, 8, requires_grad=True)
    with largest_tensor() as largest:
        head.head_loss(hidden, weight, torch.randint(8192, (4, 1024)), head.HeadKernel()).total.backward()
    assert 8192 < largest.size <= 4096 * 8192 / 4


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("queries", "keys", "isolate"),
    [
        (19, 19, False),
        (19, 19, True),
        (1, 9, False),
        (4, 9, False),
        (260, 260, True),
        (140, 300, False),
        (520, 520, False),
    ],
)
def test_attention(dtype, queries, keys, isolate):
    mask = dense_mask(keys, keys, "cpu", (torch.rand(2, keys) < 0.2).cumsum(1)) if isolate else None
    assert_twins(
        lambda *tensors: attention(*(tensor.to(dtype) for tensor in tensors), mask),
        lambda *tensors: plain_attention(*tensors, mask),
        [torch.randn(2, 6, queries, 8), torch.randn(2, 2, keys, 8), torch.randn(2, 2, keys, 8)],
        TOLERANCES[dtype],
    )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch is built without oneDNN")
def test_products_of_any_shape_and_layout(monkeypatch):
    monkeypatch.setattr(products, "USES_ONEDNN", True)
    monkeypatch.setattr(products, "FEWEST_MULTIPLICATIONS", 1)
    random, close = Random(0), partial(assert_close, rtol=0, atol=1e-3)

    def drawn(*shape):
        x = torch.randn(shape)
        return random.choice([x, x.mT.contiguous().mT, x.repeat_interleave(2, -1)[..., ::2]])

    for _ in range(40):
        m, k, n = (random.choice([1, 2, 7, 64, 130]) for _ in range(3))
        a, b, base = drawn(2, m, k), drawn(2, k, n), drawn(2, m, n)
        close(products.product(a, b), a @ b)
        close(products.add_product(base, a, b, 0.5, -1), base / 2 - a @ b)
        close(products.accumulate(base[0].clone(), a[0], b[0]), base[0] + a[0] @ b[0])
        assert_twins(products.linear, torch.nn.functional.linear, [a, b[0].T, torch.randn(n)])


def test_rms_norm():
    inputs = [torch.randn(2, 5, 3, 16), torch.randn(16)]
    assert_twins(lambda *args: rms_norm(*args, 0.1), lambda *args: plain_rms_norm(*args, 0.1), inputs)


def test_rotation():
    angles = torch.randn(1, 5, 1, 4)
    tables = angles.cos().repeat(1, 1, 1, 2), torch.cat([-angles.sin(), angles.sin()], -1)
    assert_twins(lambda x: rotate(x, *tables), lambda x: plain_rotate(x, *tables), [torch.randn(2, 5, 3, 8)])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [(16, 16), (16, 24), (16, 64), (64, 16), (1, 8)])
def test_orthogonalisation(dtype, shape):
    matrices = torch.randn(3, *shape) * torch.tensor([1e-3, 1, 1e3])[:, None, None]
    expected = torch.stack([plain_orthogonalise(matrix) for matrix in matrices])
    assert_close(orthogonalise(matrices, dtype).float(), expected, rtol=0, atol=3 * TOLERANCES[dtype])


@pytest.mark.parametrize("rank", [0, 1, 3])
def test_orthogonalisation_of_low_rank_gradients(rank):
    matrix = torch.randn(128, rank) @ torch.randn(rank, 512)
    assert_close(
        orthogonalise(matrix[None], torch.float32)[0], plain_orthogonalise(matrix), rtol=0, atol=1e-3
    )


def test_micro_batches_that_wait_together_share_one_gradient_of_the_head():
    hidden = torch.randn(3, 5, 8)
    labels = torch.randint(11, (3, 5))
    shared = head.SharedGradient()
    kernel = head.HeadKernel(shared_gradient=shared)

    def waiting(hidden, weight):
        losses = []
        gradients = []
        for x, y in zip(hidden, labels, strict=True):
            losses.append(head.head_loss(x, weight, y, kernel).total)
            gradients.append(shared.total)
        assert len({gradient.data_ptr() for gradient in gradients}) == 1
        return sum(losses)

    assert_twins(
        waiting, lambda x, weight: head.plain_head_loss(x, weight, labels), [hidden, torch.randn(11, 8)]
    )
    assert shared.total is None


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_wide_head_goes_in_fewer_chunks_to_the_same_loss(monkeypatch, dtype):
    monkeypatch.setattr(head, "CPU_CHUNK", 1)
    labels, chunks = torch.randint(101, (700,)), []

    def loss_of(logits, *rest):
        chunks.append(len(logits))
        return head.chunk_loss(logits, *rest)

    assert_twins(
        lambda hidden, weight: head.head_loss(hidden, weight, labels, head.HeadKernel(dtype, loss_of)).total,
        lambda hidden, weight: head.plain_head_loss(hidden, weight, labels),
        [torch.randn(700, 330), torch.randn(101, 330) / 18],
        TOLERANCES[dtype],
    )
    assert chunks == [320, 320, 60]
