"""A spec → the module that computes it."""

import torch

from lehr.model.custom import CustomModel, build_module
from lehr.model.general.network import GeneralModel
from lehr.model.network import Network
from lehr.model.transformer import Transformer
from lehr.plugins import NO_PLUGINS, Plugins
from lehr.spec.general import GeneralSpec
from lehr.spec.model import ModelSpec
from lehr.spec.module import ModuleSpec


def build_network(
    spec: ModelSpec,
    longest_row: int,
    plugins: Plugins = NO_PLUGINS,
    seed: int = 0,
    layers: range | None = None,
) -> Network:
    """Its weights are on the meta device, until `materialise`. Only a plain module's have their values."""
    if isinstance(spec, GeneralSpec):
        return GeneralModel(spec)
    if isinstance(spec, ModuleSpec):
        return CustomModel(spec, build_module(spec, plugins, seed), longest_row)
    with torch.device("meta"):
        return Transformer(spec, layers, plugins, seed)


def materialise(module: torch.nn.Module, device: torch.device) -> None:
    """`to_empty` for what has no values yet, and `to` for the rest."""
    module._apply(lambda x: _on(device, x))


def _on(device: torch.device, x: torch.Tensor) -> torch.Tensor:
    if not x.is_meta:
        return x.to(device)
    if type(x) is torch.nn.Parameter:  # `empty_like` on the meta device would import sympy
        return torch.empty(x.shape, dtype=x.dtype, device=device)
    return torch.empty_like(x, device=device)
