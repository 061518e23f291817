"""Muon's orthogonalisation: five quintic Newton-Schulz steps push every singular value towards 1."""

import torch
from torch import Tensor

from lehr.kernels.native import functions as native
from lehr.kernels.native.library import takes
from lehr.kernels.products import add_product, product

A = 3.4445
B = -4.775
C = 2.0315
STEPS = 5
EPS = 1e-7
MOST_NATIVE_ELEMENTS = 2**20  # in a matrix. A core has it to itself, so it must stay in the cache.


def plain_orthogonalise(matrix: Tensor) -> Tensor:
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / x.norm().clamp(min=EPS)
    for _ in range(STEPS):
        gram = x @ x.T
        x = A * x + (B * gram + C * gram @ gram) @ x
    return x.T if tall else x


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """A stack of matrices at once, with products in `dtype`."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=EPS)).to(dtype)
    # Fewer products from an aspect of 1.5 on, but it squares the condition number, which bf16 cannot take.
    if dtype == torch.float32 and max(x.shape[1:]) >= 2 * min(x.shape[1:]):
        # In one go, the Gram matrix's rounding would grow until layouts differ in the fourth digit.
        x = _iterate_on_gram(_iterate_on_gram(x.mT if tall else x, STEPS // 2), STEPS - STEPS // 2)
        return x.mT if tall else x
    for _ in range(STEPS):  # a tall stack is not turned, which would copy it there and back
        gram = product(x.mT, x) if tall else product(x, x.mT)
        factor = add_product(gram, gram, gram, B, C)
        x = add_product(x, x, factor, A) if tall else add_product(x, factor, x, A)
    return x


def orthogonalise_in_place(matrices: Tensor, dtype: torch.dtype, may_be_native: bool = True) -> None:
    """The native kernel computes only half of each symmetric product."""
    fits = matrices.is_contiguous() and matrices.shape[1] * matrices.shape[2] <= MOST_NATIVE_ELEMENTS
    has_matrix_units = dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()  # only torch uses them
    fills_the_cores = 2 * len(matrices) >= torch.get_num_threads()
    if may_be_native and takes(matrices) and fits and fills_the_cores and not has_matrix_units:
        most_joined = STEPS - STEPS // 2 if dtype == torch.float32 else 1  # as in `orthogonalise`
        native.orthogonalise(matrices, dtype, STEPS, most_joined, A, B, C, EPS)
    else:
        matrices.copy_(orthogonalise(matrices, dtype))


def _iterate_on_gram(x: Tensor, steps: int) -> Tensor:
    """Each step multiplies x by a polynomial in its Gram matrix, so the small factors are joined first."""
    gram = product(x, x.mT)
    factor = joined = _polynomial(gram)
    for _ in range(steps - 1):
        gram = product(product(factor, gram), factor)
        factor = _polynomial(gram)
        joined = product(factor, joined)
    return product(joined, x)


def _polynomial(gram: Tensor) -> Tensor:
    factor = add_product(gram, gram, gram, B, C)
    factor.diagonal(dim1=1, dim2=2).add_(A)
    return factor
