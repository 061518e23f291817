"""What a model does otherwise in a step: joined products, weights cast once, a narrow stream, and fp8.

It is set from outside, and only for the time of a step. So evaluation and generation see the plain model,
and no cast outlives the weights that it was made of.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lehr.engine.setup import Execution
from lehr.kernels.fp8 import fp8_linear_on
from lehr.kernels.products import linear
from lehr.model.frozen import HoldsFrozen
from lehr.model.layers import Linear, Product, Projecting
from lehr.model.network import Network
from lehr.model.transformer import Transformer


class _Site(NamedTuple):
    """Where one product is computed."""

    module: nn.Module
    attribute: str  # in which that module looks for its `Product`
    layers: list[Linear]


@contextmanager
def shortcuts(model: Network, execution: Execution, in_fp8: Collection[str]) -> Iterator[None]:
    """`in_fp8` names layers."""
    settings: list[tuple[nn.Module, str, object]] = []
    if isinstance(model, Transformer):
        settings += _products(model, execution, in_fp8)
        if execution.kernels.residual == "bf16":
            settings += [(each, "stream_type", torch.bfloat16) for each in (model, *model.own_blocks())]
    for module, attribute, value in settings:
        setattr(module, attribute, value)
    try:
        yield
    finally:
        for module, attribute, _ in settings:
            delattr(module, attribute)


def _products(
    model: Transformer, execution: Execution, in_fp8: Collection[str]
) -> list[tuple[nn.Module, str, Product]]:
    joins = execution.kernels.projections == "joined"
    casts_once = execution.kernels.casts == "once"
    if not (joins or casts_once or in_fp8):
        return []
    modules = dict(model.blocks.named_modules(prefix="blocks"))
    wide = {module for name, module in modules.items() if name in in_fp8}
    sites = [
        _Site(module, "joined", module.projections)
        for module in modules.values()
        if joins and isinstance(module, Projecting) and _can_join(module.projections, wide)
    ]
    taken = {layer for site in sites for layer in site.layers}
    sites += [
        _Site(module, "in_step", [module])
        for module in modules.values()
        if isinstance(module, Linear) and not isinstance(module, HoldsFrozen)
        if module not in taken and (casts_once or module in wide)
    ]
    made = _cast(sites, execution.dtype) if casts_once else [None] * len(sites)
    multiply = fp8_linear_on(model.device.type) if wide else linear
    return [
        (site.module, site.attribute, Product(multiply if site.layers[0] in wide else linear, weight))
        for site, weight in zip(sites, made, strict=True)
    ]


def _can_join(layers: list[Linear], in_fp8: set[nn.Module]) -> bool:
    """A layer with an adapter, a narrow weight or a program's hook must be called itself."""
    are_plain = all(type(layer) is Linear and not _has_hooks(layer) for layer in layers)
    if not are_plain or len(layers) == 1:
        return False
    return len({(layer.weight.requires_grad, layer in in_fp8) for layer in layers}) == 1


def _has_hooks(layer: nn.Module) -> bool:
    return any(
        (layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks)
    )


@torch.no_grad()
def _cast(sites: list[_Site], dtype: torch.dtype) -> list[Tensor]:
    """Each site's matrices, one below the other. A GPU copies all of them in a few kernels."""
    made = []
    places: list[Tensor] = []
    for site in sites:
        lengths = [len(layer.weight) for layer in site.layers]
        first = site.layers[0].weight
        made.append(first.new_empty(sum(lengths), first.shape[1], dtype=dtype))
        places += made[-1].split(lengths)
    if places:
        torch._foreach_copy_(places, [layer.weight for site in sites for layer in site.layers])
    return made
