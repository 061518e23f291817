"""NF4 against bitsandbytes, and products with frozen matrices against those with their values."""

import os
import platform
import sys
from functools import partial

import pytest
import torch

from lehr.config.frozen import stored_as
from lehr.errors import Refusal
from lehr.kernels import frozen_products, nf4
from lehr.kernels.frozen_products import Frozen, frozen_product
from lehr.kernels.grouped import plain_grouped_linear
from lehr.model.frozen import as_trained, encoded
from lehr.spec.parameters import Parameter
from tests.support.frozen import rounded
from tests.support.processes import start_python
from tests.support.tensors import assert_twins

SHAPES = [(6, 128), (10, 48), (7, 9), (3, 4, 64), (3, 5, 24)]


def held(weight, frozen_type):
    values, *scales = encoded("", weight, frozen_type).values()
    return Frozen(values, scales[0] if scales else None, tuple(weight.shape))


@pytest.mark.parametrize("shape", SHAPES)
def test_values_are_bitsandbytess_and_quantizing_them_again_changes_nothing(shape, monkeypatch):
    monkeypatch.setattr(nf4, "AT_ONCE", 128)
    weight = torch.randn(shape).bfloat16()
    weight.view(-1)[64:192] = 0
    values = as_trained(weight, "nf4")
    assert torch.equal(values, rounded(weight, "nf4"))
    assert torch.equal(as_trained(values, "nf4"), values)
    codes, scales = nf4.quantize(weight)
    assert torch.equal(nf4.quantize(values).codes, codes)
    assert [codes.shape, scales.shape] == [
        x.shape for x in stored_as("", Parameter(shape, "hidden"), "nf4").values()
    ]
    plain = nf4.plain_values(codes.view(-1, 32), scales.flatten(), torch.float32)
    assert torch.equal(plain.view(*shape[:-2], -1)[..., : shape[-2] * shape[-1]].reshape(shape), values)


@pytest.mark.parametrize("frozen_type", ["bf16", "nf4"])
@pytest.mark.parametrize("columns", [64, 24])
@pytest.mark.parametrize("transposed", [True, False])
def test_a_product_in_slices_is_that_with_the_values(frozen_type, columns, transposed, monkeypatch):
    monkeypatch.setattr(frozen_products, "CPU_SLICE", 1)
    monkeypatch.setattr(nf4, "BLOCKS_IN_CACHE", 5)
    weight = torch.randn(150, columns)
    values = rounded(weight, frozen_type)
    fast = partial(frozen_product, matrix=held(weight, frozen_type), transposed=transposed)
    x = torch.randn(2, 3, columns if transposed else 150)
    assert_twins(fast, lambda x: x @ (values.T if transposed else values), [x])


@pytest.mark.parametrize("frozen_type", ["fp16", "nf4"])
def test_each_expert_multiplies_its_own_rows(frozen_type):
    weight = torch.randn(3, 5, 24)
    counts = torch.tensor([4, 0, 2])
    fast = partial(frozen_product, matrix=held(weight, frozen_type), transposed=True, counts=counts)
    plain = partial(plain_grouped_linear, weight=rounded(weight, frozen_type), counts=counts)
    assert_twins(fast, plain, [torch.randn(6, 24)])


def test_a_large_matrix_is_never_wide_as_a_whole_nor_copied_in_its_own_type(monkeypatch):
    monkeypatch.setattr(frozen_products, "CPU_SLICE", 1)
    table = Frozen.of(torch.randn(256, 16).bfloat16())
    slices = {(wide.shape, wide.data_ptr()) for _, wide in table.slices(torch.float32)}
    assert [shape for shape, _ in slices] == [(64, 16)]
    assert [wide.data_ptr() for _, wide in table.slices(torch.bfloat16)] == [table.held.data_ptr()]


def test_a_value_beyond_fp16_is_refused():
    with pytest.raises(Refusal, match=r"`up.weight` holds a value too large for fp16.*bf16"):
        encoded("up.weight", torch.tensor([[1.0, -7e4]]), "fp16")


def test_without_bitsandbytes_nf4_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(Refusal, match="pip install bitsandbytes"):
        nf4.bitsandbytes.__wrapped__()


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels that it then defines are for x86")
def test_bitsandbytes_is_imported_in_silence_and_without_the_hubs_kernels(tmp_path):
    """As on a CPU with AVX-512 bf16, where it asks for one."""
    (tmp_path / "kernels.py").write_text("print('the hub was asked')")
    code = f"""
import ctypes, sys
sys.path.insert(0, {str(tmp_path)!r})
find = ctypes.CDLL.__getitem__
claims = {{"has_avx512bf16_cpu": lambda: True}}
ctypes.CDLL.__getitem__ = lambda library, name: claims.get(name) or find(library, name)
from lehr.kernels.nf4 import bitsandbytes
print(bitsandbytes().has_avx512bf16())
import kernels
"""
    out, err = start_python(code, [], dict(os.environ)).communicate(timeout=300)
    assert (out.splitlines(), err) == (["True", "the hub was asked"], "")
