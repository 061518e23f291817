"""A linear layer whose three products are in fp8, by torchao.

Each row and column of an operand has a scale of its own, which is a power of two. So a token's result does
not depend on the tokens beside it, and another micro-batch size moves a weight's gradient little.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

INSTALL = "Install it with `pip install 'lehr[fp8]'`"
MULTIPLE = 16  # of each size in a product
# They speak of torchao's C++ extensions and its own use of torch, neither of which matters here.
_LOUD_AT_IMPORT = ("torchao", "torch.utils._pytree")


def is_installed() -> bool:
    return find_spec("torchao") is not None


@cache  # equal blocks must have one function to share a compiled graph
def fp8_linear_on(
    device_type: str, emulates: bool | None = None
) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """As `F.linear`, in the weight's type. On a CPU it rounds to fp8 and multiplies in fp32."""
    _import_quietly()
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.float8.float8_linear import matmul_with_hp_or_float8_args as matmul

    emulates = device_type == "cpu" if emulates is None else emulates
    config = replace(Float8LinearConfig.from_recipe_name("rowwise"), emulate=emulates)
    # torchao's own layer would take the place of lehr's, with its adapters and its part of a sum over ranks.
    sample = torch.nn.Linear(MULTIPLE, MULTIPLE, bias=False, device="meta")
    of_products = convert_to_float8_training(sample, config=config).linear_mm_config

    def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = x.flatten(0, -2).to(weight.dtype)
        y = matmul.apply(_padded(rows), _padded(weight).T, of_products, config)
        y = y[: len(rows), : len(weight)].unflatten(0, x.shape[:-1])
        return y if bias is None else y + bias.to(y.dtype)

    return fp8_linear


def _padded(matrix: Tensor) -> Tensor:
    """With zeros, which change no scale and no sum."""
    rows, columns = (-size % MULTIPLE for size in matrix.shape)
    return F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix


def _import_quietly() -> None:
    def drop(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING

    loggers = [logging.getLogger(name) for name in _LOUD_AT_IMPORT]
    for logger in loggers:
        logger.addFilter(drop)
    try:
        import torchao.float8  # noqa: F401
    finally:
        for logger in loggers:
            logger.removeFilter(drop)
