"""A frozen layer and its adapter as one function, against the two apart."""

import weakref
from functools import partial

import pytest
import torch

from lehr.kernels import nf4, pointwise
from lehr.kernels.adapted import adapted_linear
from lehr.kernels.frozen_products import Frozen
from lehr.kernels.native import functions, library
from lehr.kernels.recipe import made_by
from tests.support.tensors import assert_twins

pytestmark = pytest.mark.skipif(not library.can_build(), reason="needs Linux and g++")

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 3e-2}
each_type = pytest.mark.parametrize("dtype", TOLERANCES)
MAKERS = {
    "norm": lambda x, other, dtype: made_by(
        partial(pointwise.rms_norm, eps=0.1, dtype=dtype), x, other[0, 0]
    ),
    "swiglu": lambda x, other, dtype: pointwise.swiglu(x.to(dtype), other.to(dtype)),
    "changed since": lambda x, other, dtype: pointwise.swiglu(x.to(dtype), other.to(dtype)).mul_(2),
    "no recipe": lambda x, other, dtype: (x * other).to(dtype),
}


@each_type
@pytest.mark.parametrize("maker", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("base", ["bf16", pytest.param("nf4", marks=pytest.mark.slow)])
def test_values_and_gradients(dtype, maker, base):
    weight = torch.randn(24, 40).bfloat16()
    matrix = Frozen(*nf4.quantize(weight), (24, 40)) if base == "nf4" else Frozen.of(weight)

    def fast(x, other, lora_a, lora_b):
        with library.using():
            return adapted_linear(maker(x, other, dtype), matrix, lora_a, lora_b, 0.5)

    def plain(x, other, lora_a, lora_b):
        return maker(x, other, torch.float32) @ (matrix.widened(torch.float32) + 0.5 * lora_b @ lora_a).T

    inputs = [*torch.randn(2, 3, 7, 40), torch.randn(4, 40), torch.randn(24, 4)]
    assert_twins(fast, plain, inputs, TOLERANCES[dtype])


@pytest.mark.parametrize(("maker", "is_kept"), [("norm", False), ("swiglu", False), ("no recipe", True)])
def test_an_input_with_a_recipe_is_not_kept(maker, is_kept):
    lora_a, lora_b = torch.randn(2, 8, 8, requires_grad=True)
    with library.using():
        x = MAKERS[maker](*torch.randn(2, 1, 5, 8, requires_grad=True), torch.float32)
        y = adapted_linear(x, Frozen.of(torch.randn(8, 8).half()), lora_a, lora_b, 1.0)
    storage = weakref.ref(x.untyped_storage())
    del x
    assert y.requires_grad
    assert (storage() is not None) == is_kept


@pytest.mark.slow
@each_type
def test_the_native_values_of_nf4_are_those_of_bitsandbytes(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(8, 32)
    scales = torch.randn(8).abs()
    found = torch.empty(8, 64, dtype=dtype)
    functions.nf4_values(codes, scales, nf4.bitsandbytes().get_4bit_type("nf4", device="cpu"), found)
    assert torch.equal(found, nf4.dequantize(codes, scales, (8, 64), dtype))
