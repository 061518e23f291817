"""Muon's orthogonalisation: quintic Newton-Schulz steps push every singular value towards 1."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lehr.kernels.products import add_product, product

Polynomials = Sequence[tuple[float, float, float]]

A, B, C = 3.4445, -4.775, 2.0315
STEPS = 5
# By their number. The four are Polar Express's first (Amsel et al., 2025), and raise small values as far.
POLYNOMIALS: dict[int, Polynomials] = {
    4: [(8.205, -22.9, 16.46), (4.067, -2.861, 0.5184), (3.909, -2.823, 0.525), (3.286, -2.415, 0.4853)],
    STEPS: [(A, B, C)] * STEPS,
}
HEADROOM = {4: 1.02, STEPS: 1.0}  # steep steps would blow up a value that rounding has lifted above 1
EPS = 1e-7


def plain_orthogonalise(matrix: Tensor, steps: int = STEPS) -> Tensor:
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / (HEADROOM[steps] * x.norm().clamp(min=EPS))
    for a, b, c in POLYNOMIALS[steps]:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x.T if tall else x


def orthogonalise(matrices: Tensor, dtype: torch.dtype, steps: int = STEPS) -> Tensor:
    """A stack of matrices at once, with products in `dtype`."""
    polynomials, norms = POLYNOMIALS[steps], torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = (matrices / (HEADROOM[steps] * norms.clamp(min=EPS))).to(dtype)
    tall = x.shape[1] > x.shape[2]
    # Fewer products from an aspect of 1.5 on, but it squares the condition number, which bf16 cannot take.
    if dtype == torch.float32 and max(x.shape[1:]) >= 2 * min(x.shape[1:]):
        # In one go, the Gram matrix's rounding would grow until layouts differ in the fourth digit.
        x = _iterate_on_gram(_iterate_on_gram(x.mT if tall else x, polynomials[:2]), polynomials[2:])
        return x.mT if tall else x
    for a, b, c in polynomials:  # a tall stack is not turned, which would copy it there and back
        gram = product(x.mT, x) if tall else product(x, x.mT)
        factor = add_product(gram, gram, gram, b, c)
        x = add_product(x, x, factor, a) if tall else add_product(x, factor, x, a)
    return x


def _iterate_on_gram(x: Tensor, polynomials: Polynomials) -> Tensor:
    """Each step multiplies x by a polynomial in its Gram matrix, so the small factors are joined first."""
    gram, joined = product(x, x.mT), None
    for step, (a, b, c) in enumerate(polynomials, 1):
        factor = add_product(gram, gram, gram, b, c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        joined = factor if joined is None else product(factor, joined)
        if step < len(polynomials):
            gram = product(product(factor, gram), factor)
    assert joined is not None
    return product(joined, x)
