"""The fused head as objectives see it, against the plain product and cross-entropy."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from lehr.config.optimizer import ZLoss
from lehr.kernels import head_loss
from lehr.kernels.head_loss import cross_entropy, plain_head_loss
from lehr.objectives.head import Head, HeadKernels
from lehr.values import IGNORED
from tests.support.tensors import assert_twins, largest_tensor

CASES = pytest.mark.parametrize(
    ("device_type", "target_share"), [("cpu", 1.0), ("cpu", 0.9), ("cpu", 0.3), ("cuda", 0.3)]
)


def inputs(target_share):
    labels = torch.randint(41, (3, 111)).where(torch.rand(3, 111) < target_share, IGNORED)
    return labels, [torch.randn(3, 111, 8), torch.randn(41, 8), torch.randn(41)]


@CASES
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 3e-2)])
def test_a_weight_for_each_token(monkeypatch, device_type, target_share, dtype, tolerance):
    monkeypatch.setattr(head_loss, "CPU_CHUNK", 1)
    labels, tensors = inputs(target_share)
    weights = torch.randn(3, 111) + 1
    unusable_where_ignored = weights.where(labels != IGNORED, torch.nan)
    kernels = HeadKernels.of(device_type, dtype)
    assert_twins(
        lambda hidden, table, bias: (
            Head(table, bias, kernels).loss(hidden, labels, unusable_where_ignored).total
        ),
        lambda hidden, table, bias: plain_head_loss(hidden, table, labels, bias, weights),
        tensors,
        tolerance,
    )


@CASES
def test_any_function_of_the_tokens_losses_has_its_gradient(device_type, target_share):
    labels, tensors = inputs(target_share)
    kernels = HeadKernels.of(device_type, torch.float32, ZLoss(0.1))  # which is no part of these losses
    assert_twins(
        lambda hidden, table, bias: Head(table, bias, kernels).token_losses(hidden, labels).mean(1).square(),
        lambda hidden, table, bias: cross_entropy(F.linear(hidden, table, bias), labels).mean(1).square(),
        tensors,
    )


@pytest.mark.parametrize("z_loss", [None, ZLoss(0.1), ZLoss(0.1, shifted=True)])
def test_a_model_that_gives_logits_has_the_same_loss(z_loss):
    labels, tensors = inputs(0.8)
    weights = torch.rand(3, 111)
    kernels = HeadKernels.of("cpu", torch.float32, z_loss)
    assert_twins(
        lambda hidden, table, bias: Head(table, bias, kernels).loss(hidden, labels, weights).total,
        lambda *tensors: Head(None, None, kernels).loss(F.linear(*tensors), labels, weights).total,
        tensors,
    )
    hidden, table, bias = tensors
    assert_close(Head(table, bias, kernels).logits(hidden), F.linear(hidden, table, bias))


@CASES
@pytest.mark.parametrize("z_loss", [None, ZLoss(0.1)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 4e-2)])
def test_logits_are_scaled_and_then_capped(monkeypatch, device_type, target_share, z_loss, dtype, tolerance):
    monkeypatch.setattr(head_loss, "CPU_CHUNK", 1)
    labels, tensors = inputs(target_share)
    weights = torch.rand(3, 111)
    kernels = HeadKernels.of(device_type, dtype, z_loss)

    def results(head, hidden):
        total = head.loss(hidden, labels, weights).total / 100
        return total + head.token_losses(hidden, labels).mean(1) + head.logits(hidden).square().mean()

    assert_twins(
        lambda hidden, table, bias: results(Head(table, bias, kernels, scale=0.6, cap=3.0), hidden),
        lambda *tensors: results(Head(None, None, kernels), 3 * torch.tanh(0.6 * F.linear(*tensors) / 3)),
        tensors,
        tolerance,
    )


def test_a_cap_holds_for_targets_that_are_too_unlikely_for_the_quick_way():
    labels, (hidden, table, _) = inputs(1.0)
    kernels = HeadKernels.of("cpu", torch.float32)
    assert_twins(
        lambda hidden, table: Head(table, None, kernels, scale=20.0, cap=100.0).loss(hidden, labels).total,
        lambda hidden, table: plain_head_loss(hidden, table, labels, scale=20.0, cap=100.0),
        [hidden, table],
    )


@pytest.mark.parametrize("cap", [0.0, pytest.param(30.0, marks=pytest.mark.slow)])
def test_the_tokens_losses_never_need_all_logits(cap):
    hidden = torch.randn(4, 1024, 8, requires_grad=True)
    head = Head(torch.randn(8192, 8, requires_grad=True), None, HeadKernels.of("cpu", torch.float32), cap=cap)
    with largest_tensor() as largest:
        head.token_losses(hidden, torch.randint(8192, (4, 1024))).square().sum().backward()
    assert 0 < largest.size <= 4 * 1024 * 8192 / (16 if cap else 8)  # a cap holds a chunk twice
