"""Grouped products: each run of rows is multiplied by its own matrix."""

import torch
from torch import Tensor

from lehr.kernels.products import linear


def grouped_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """`x` is [rows, inputs] and `weight` [groups, outputs, inputs]. `counts` add up to the rows."""
    parts = zip(x.split(counts.tolist()), weight.unbind(), strict=True)
    return torch.cat([linear(rows, matrix, None) for rows, matrix in parts])
