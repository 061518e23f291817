"""Grouped products against a loop, by each of their ways."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from lehr.kernels import grouped, products
from lehr.kernels.grouped import grouped_linear, plain_grouped_linear
from tests.support.tensors import assert_twins


@pytest.fixture(autouse=True)
def nan_in_fresh_memory():
    """torch fills it so in this mode, so that whatever is left unwritten shows."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    assert torch.empty(1).isnan()
    yield
    torch.use_deterministic_algorithms(before)


def check(counts, inputs, outputs, dtype=torch.float32, tolerance=2e-5):
    counts = torch.tensor(counts)
    tensors = [torch.randn(int(counts.sum()), inputs), torch.randn(len(counts), outputs, inputs)]
    plain = partial(plain_grouped_linear, counts=counts)
    assert_twins(lambda x, weight: grouped_linear(x.to(dtype), weight, counts), plain, tensors, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("counts", [(3, 0, 9, 1, 0), (0, 0, 7), (1,)])
@pytest.mark.parametrize(("inputs", "outputs", "calls"), [(16, 24, 3), (16, 5, 0), (7, 8, 0), (1, 1, 0)])
def test_values_and_gradients_equal_a_loops(monkeypatch, dtype, tolerance, counts, inputs, outputs, calls):
    made = []
    monkeypatch.setattr(products, "USES_ONEDNN", False)
    monkeypatch.setattr(F, "grouped_mm", lambda *x, **how: made.append(1) or torch._grouped_mm(*x, **how))
    check(counts, inputs, outputs, dtype, tolerance)
    assert len(made) == calls


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_through_onednn(monkeypatch):
    monkeypatch.setattr(products, "USES_ONEDNN", True)
    monkeypatch.setattr(products, "FEWEST_MULTIPLICATIONS", 1000)
    check((30, 0, 1, 9), 16, 24)


@pytest.mark.parametrize(("rows", "groups"), [(0, 3), (0, 0), (2, grouped.MOST_GROUPS + 1)])
def test_groups_without_rows_get_zero_gradients(rows, groups):
    x = torch.randn(rows, 8, requires_grad=True)
    weight = torch.randn(groups, 16, 8, requires_grad=True)
    counts = torch.zeros(groups, dtype=torch.int64)
    counts[:1] = rows
    grouped_linear(x, weight, counts).sum().backward()
    assert x.grad.shape == x.shape
    assert not weight.grad[1 if rows else 0 :].any()


@pytest.mark.parametrize("mode", [partial(torch.device, "meta"), FakeTensorMode])
def test_shapes_need_no_counts(mode):
    with mode():
        weight = torch.empty(3, 5, 7, requires_grad=True)
        y = grouped_linear(
            torch.empty(11, 7, dtype=torch.bfloat16), weight, torch.empty(3, dtype=torch.int64)
        )
        (gradient,) = torch.autograd.grad(y.sum(), weight)
    assert (y.shape, y.dtype) == ((11, 5), torch.bfloat16)
    assert (gradient.shape, gradient.stride(), gradient.dtype) == (
        weight.shape,
        weight.stride(),
        weight.dtype,
    )
