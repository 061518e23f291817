"""One update of the whole model: judge the gradient, clip it, and hand each group to its rule.

A rejected step leaves weights and optimizer state as they were. All state is keyed by parameter name.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lehr.config import run
from lehr.config.parameter_groups import ParameterGroup
from lehr.optim.adamw import AdamW
from lehr.optim.guard import Guard
from lehr.optim.muon import Muon
from lehr.optim.sgd import SGD

MAX_STACK_ELEMENTS = 2**27  # bounds the working memory of one Muon stack
CPU_STACK_ELEMENTS = 2**22  # a larger one leaves the cache, and is faulted in afresh at every step


class Verdict(NamedTuple):
    gradient_norm: Tensor  # before clipping
    accepted: Tensor
    spike: Tensor
    rejected_in_a_row: Tensor


class Form(NamedTuple):
    """Matrices are stacked only with others of the same form."""

    shape: tuple[int, ...]  # of the whole parameter
    sharing: Hashable = None  # how it is shared out over devices, if it is


class Optimizer:
    def __init__(
        self,
        parameters: dict[str, Tensor],
        treatments: dict[str, ParameterGroup],
        settings: run.Optimizer,
        skip_spikes: bool = False,
        dtype: torch.dtype = torch.float32,
        device: torch.device | None = None,
    ) -> None:
        self.parameters, self.clip = parameters, settings.clip
        device = device or next(iter(parameters.values())).device
        self.guard = Guard(skip_spikes, device)
        matrices: dict[str, list[str]] = defaultdict(list)
        for name in parameters:
            matrices[treatments[name].joined or name].append(name)
        alike: dict[tuple[ParameterGroup, tuple[Form, ...]], list[list[str]]] = defaultdict(list)
        for first, names in matrices.items():
            forms = tuple(self._form(name) for name in names if treatments[name].name == "muon")
            alike[replace(treatments[first], joined=None), forms].append(names)

        self.groups: list[tuple[float, AdamW | Muon | SGD]] = []
        for (treatment, forms), stack in alike.items():
            elements = sum(math.prod(form.shape) for form in forms)
            size = max(1, stack_elements(device.type) // elements) if forms else len(stack)
            for start in range(0, len(stack), size):
                members = {name: parameters[name] for names in stack[start : start + size] for name in names}
                self.groups.append((treatment.multiple, _group(members, forms, treatment, settings, dtype)))

    @torch.no_grad()
    def step(self, rate: float, loss: Tensor) -> Verdict:
        gradients = {name: w.grad for name, w in self.parameters.items() if w.grad is not None}
        norm = self._norm(gradients)
        accepted, spike = self.guard.judge(loss, norm)
        if self.clip and gradients:
            torch._foreach_mul_(list(gradients.values()), (self.clip / (norm + 1e-6)).clamp(max=1.0))
        self._update(gradients, rate, accepted)
        for weight in self.parameters.values():
            weight.grad = None
        return Verdict(norm, accepted, spike, self.guard.state["rejected_in_a_row"].clone())

    def _form(self, name: str) -> Form:
        return Form(tuple(self.parameters[name].shape))

    def _norm(self, gradients: dict[str, Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(gradients.values(), foreach=None)

    def _update(self, gradients: dict[str, Tensor], rate: float, accepted: Tensor) -> None:
        for multiple, group in self.groups:
            group.step([gradients[name] for name in group.parameters], rate * multiple, accepted)

    def state(self) -> dict[str, Tensor]:
        """The live tensors, to be saved or loaded into."""
        owners = {name: state for _, group in self.groups for name, state in group.state.items()}
        owners["guard"] = self.guard.state
        return {f"{owner}/{key}": tensor for owner, state in owners.items() for key, tensor in state.items()}

    def begin_phase(self, reset: bool) -> None:
        self.guard.forget_losses()
        for tensor in self.state().values() if reset else ():
            tensor.zero_()


def stack_elements(device_type: str) -> int:
    return min(MAX_STACK_ELEMENTS, CPU_STACK_ELEMENTS) if device_type == "cpu" else MAX_STACK_ELEMENTS


def _group(
    members: dict[str, Tensor],
    forms: tuple[Form, ...],
    treatment: ParameterGroup,
    settings: run.Optimizer,
    dtype: torch.dtype,
) -> AdamW | Muon | SGD:
    if treatment.name == "muon":
        assert settings.momentum is not None and settings.muon_scaling, "the run is not resolved"
        recipe = settings.momentum, settings.momentum_warmup or 0, settings.muon_scaling
        whole = (sum(form.shape[0] for form in forms), forms[0].shape[1]) if forms[0].sharing else None
        return Muon(members, treatment.weight_decay, *recipe, dtype, len(forms), treatment.transpose, whole)
    if treatment.name == "sgd":
        return SGD(members, treatment.weight_decay)
    assert settings.betas, "the run is not resolved"
    return AdamW(members, treatment.weight_decay, settings.betas, settings.eps)
