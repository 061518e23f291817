"""What an optimizer is to lehr: an update of one parameter group, with state by the parameters' names."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lehr.config import optimizer as settings
from lehr.config.parameter_groups import ParameterGroup
from lehr.optim.moments import RESIDENT, Moment, Place, Storage


@dataclass(frozen=True)
class OptimizerSettings:
    """The run file's `optimizer` with no key open. One that no optimizer of the run reads has any value."""

    clip: float
    betas: tuple[float, ...]
    eps: float
    momentum: float
    momentum_warmup: int
    muon_scaling: str
    plugin_arguments: dict[str, Any]
    storage: Storage = RESIDENT
    native_muon: bool = False  # it rounds otherwise, so a dense model's run that began without it goes on so

    @classmethod
    def of(
        cls, resolved: settings.Optimizer, learning_rate: float = 1e-3, native_muon: bool = False
    ) -> "OptimizerSettings":
        arguments: dict[str, Any] = {"lr": learning_rate}
        if not {"muon", "adamw"} & resolved.names:  # else these two are AdamW's
            if resolved.betas:
                arguments["betas"] = resolved.betas
            if resolved.eps != settings.Optimizer.eps:
                arguments["eps"] = resolved.eps
        if not resolved.uses_muon and resolved.momentum is not None:
            arguments["momentum"] = resolved.momentum
        return cls(
            clip=resolved.clip,
            betas=resolved.betas or (),
            eps=resolved.eps,
            momentum=resolved.momentum or 0.0,
            momentum_warmup=resolved.momentum_warmup or 0,
            muon_scaling=resolved.muon_scaling or "none",
            plugin_arguments=arguments | (resolved.options or {}),
            storage=Storage.of(resolved),
            native_muon=native_muon,
        )


class Form(NamedTuple):
    """Matrices are stacked only with others of the same form."""

    shape: tuple[int, ...]  # of the whole parameter
    sharding: Hashable = None  # how it is dealt out over ranks, if it is

    @property
    def is_stack(self) -> bool:
        """Of experts."""
        return len(self.shape) == 3


@dataclass(frozen=True)
class Members:
    """The parameters that one update takes together."""

    parameters: dict[str, Tensor]
    places: dict[str, Place]
    group: ParameterGroup
    settings: OptimizerSettings
    dtype: torch.dtype  # of products
    forms: tuple[Form, ...]  # of the parameters in each matrix, for an optimizer that stacks matrices
    most_elements: int = 2**27  # that such an optimizer works on at once

    def moment(self, name: str, is_square: bool = False) -> Moment:
        """A new one for this parameter, stored as the run asks."""
        return self.settings.storage.moment(self.parameters[name], self.places[name], is_square)


class Update(Protocol):
    parameters: dict[str, Tensor]
    # Its state, by parameter. All of it starts at zero.
    moments: dict[str, dict[str, Moment]]
    steps: dict[str, Tensor]  # that were accepted

    def step(self, gradients: list[Tensor], rate: float, accepted: Tensor) -> None:
        """Changes nothing unless `accepted`, which the host must not wait for."""
