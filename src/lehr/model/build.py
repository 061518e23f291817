"""A spec → the module that computes it."""

from collections.abc import Mapping

import torch

from lehr.config.optimizer import FrozenType
from lehr.model.custom import CustomModel, build_module
from lehr.model.frozen import hold_frozen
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
    frozen: Mapping[str, FrozenType] | None = None,
) -> Network:
    """Its weights are on the meta device, until `materialise`. Only a plain module's have their values."""
    if isinstance(spec, GeneralSpec):
        return GeneralModel(spec, frozen)
    if isinstance(spec, ModuleSpec):
        return CustomModel(spec, build_module(spec, plugins, seed), longest_row)
    with torch.device("meta"):
        model = Transformer(spec, layers, plugins, seed)
    if frozen:
        hold_frozen(model, spec.parameters(), frozen)
    return model


def materialise(module: torch.nn.Module, device: torch.device) -> None:
    """`to_empty` for what has no values yet, and `to` for the rest."""
    module._apply(lambda x: _on(device, x))


def _on(device: torch.device, x: torch.Tensor) -> torch.Tensor:
    if not x.is_meta:
        return x.to(device)
    if type(x) is torch.nn.Parameter:  # `empty_like` on the meta device would import sympy
        return torch.empty(x.shape, dtype=x.dtype, device=device)
    return torch.empty_like(x, device=device)
