"""One update of the whole model: judge the gradient, clip it, and hand each group to its optimizer.

A rejected step leaves weights and optimizer state as they were. lehr's own state is keyed by parameter name.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lehr.config import optimizer as config
from lehr.config.parameter_groups import Groups, ParameterGroup
from lehr.optim.guard import Guard
from lehr.optim.moments import RESIDENT, Place, Storage, assign
from lehr.optim.sizes import SLICE_BYTES, slice_elements
from lehr.optim.table import OPTIMIZERS
from lehr.optim.torch_optimizer import TorchOptimizer
from lehr.optim.update import Form, Members, OptimizerSettings, Update
from lehr.plugins import NO_PLUGINS, Plugins

MAX_STACK_ELEMENTS = 2**27  # bounds the working memory of one Muon stack
CPU_STACK_ELEMENTS = 2**22  # a larger one leaves the cache, and is faulted in afresh at every step
SMALL_STACK_ELEMENTS = 2**24  # where the run asks to save the state's memory
MAX_RATE = 1e30  # torch raises for a factor beyond fp32; this wrecks the weights too, and the run says so


class Verdict(NamedTuple):
    gradient_norm: Tensor  # before clipping
    accepted: Tensor
    spike: Tensor
    rejected_in_a_row: Tensor


class Optimizer:
    def __init__(
        self,
        parameters: dict[str, Tensor],
        treatments: Groups,
        settings: OptimizerSettings | config.Optimizer,
        skip_spikes: bool = False,
        dtype: torch.dtype = torch.float32,
        device: torch.device | None = None,
        plugins: Plugins = NO_PLUGINS,
    ) -> None:
        """`treatments` has each parameter's group."""
        if isinstance(settings, config.Optimizer):
            settings = OptimizerSettings.of(settings)
        device = device or next(iter(parameters.values())).device
        self.parameters = parameters
        self.clip = settings.clip
        self._device = device
        self._storage = settings.storage
        self.guard = Guard(skip_spikes, device)

        self.groups: list[tuple[float, Update]] = []  # each with its multiple of the learning rate
        most_elements = stack_elements(device.type, settings.storage)
        partition = list(self._partition(treatments, most_elements))
        if any(form.is_stack for _, _, forms in partition for form in forms):
            settings = replace(settings, native_muon=True)  # a mixture has no `kernels.muon`
        for names, group, forms in partition:
            own = {name: parameters[name] for name in names}
            places = {name: self._place(name) for name in names}
            members = Members(own, places, group, settings, dtype, forms, most_elements)
            self.groups.append((group.multiple, OPTIMIZERS[group.name].constructor(members)))

        self._largest_multiple = max((treatments[name].multiple for name in parameters), default=1.0)
        self._from_plugins = []
        for optimizer in sorted({treatments[name].name for name in parameters} - OPTIMIZERS.keys()):
            own = {name: weight for name, weight in parameters.items() if treatments[name].name == optimizer}
            factory = plugins.find(optimizer).code
            self._from_plugins.append(
                TorchOptimizer(optimizer, factory, own, treatments, settings.plugin_arguments)
            )

    @torch.no_grad()
    def step(self, rate: float, loss: Tensor) -> Verdict:
        gradients = {name: weight.grad for name, weight in self.parameters.items() if weight.grad is not None}
        rate = min(rate, MAX_RATE / max(1.0, self._largest_multiple))
        norm = self._norm(gradients)
        accepted, spike = self.guard.judge(loss, norm)
        if self.clip and gradients:
            torch._foreach_mul_(list(gradients.values()), (self.clip / (norm + 1e-6)).clamp(max=1.0))
        self._update(gradients, rate, accepted)
        for optimizer in self._from_plugins:
            optimizer.step(rate, accepted)
        for weight in self.parameters.values():
            weight.grad = None
        return Verdict(norm, accepted, spike, self.guard.state["rejected_in_a_row"].clone())

    def begin_phase(self, reset: bool) -> None:
        self.guard.forget_losses()
        if not reset:
            return
        for tensor in self.state().values():
            tensor.zero_()
        for optimizer in self._from_plugins:
            optimizer.reset()

    def state(self) -> dict[str, Tensor]:
        """The live tensors of lehr's own optimizers, to be saved or loaded into."""
        if self._storage.is_offloaded and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # the last step's state may still be on its way
        state: dict[str, Tensor] = {}
        for _, update in self.groups:
            for name, moments in update.moments.items():
                for key, moment in moments.items():
                    state |= moment.tensors(f"{name}/{key}")
                state[f"{name}/steps"] = update.steps[name]
        return state | {f"guard/{key}": tensor for key, tensor in self.guard.state.items()}

    def take_over(self, key: str, whole: Tensor) -> None:
        """Another trainer's moment or count of steps for a whole parameter, if this rank has such state."""
        name, _, kind = key.partition("/")
        for _, update in self.groups:
            if kind == "steps" and name in update.steps:
                update.steps[name].copy_(whole)
            elif moment := update.moments.get(name, {}).get(kind):
                zero = torch.zeros((), device=self._device)
                assign(moment, whole[self._place(name).shard], steps=zero, accepted=zero == 0)

    def plugin_state(self) -> dict[str, Tensor]:
        """A copy. Its keys and shapes are not known before it has been read."""
        return {key: x for optimizer in self._from_plugins for key, x in optimizer.snapshot().items()}

    def load_plugin_state(self, read: Callable[[str], Tensor]) -> None:
        for optimizer in self._from_plugins:
            optimizer.restore(read)

    def _partition(
        self, groups: Groups, most_elements: int
    ) -> Iterator[tuple[list[str], ParameterGroup, tuple[Form, ...]]]:
        """Those of lehr's own optimizers, by group. Matrices go in stacks of one form and a bounded size."""
        matrices: dict[str, list[str]] = defaultdict(list)
        for name in self.parameters:
            if groups[name].name in OPTIMIZERS:
                matrices[groups[name].joined or name].append(name)
        alike: dict[tuple[ParameterGroup, tuple[Form, ...]], list[list[str]]] = defaultdict(list)
        for first, names in matrices.items():
            group = replace(groups[first], joined=None)
            forms = tuple(map(self._form, names)) if OPTIMIZERS[group.name].stacks_matrices else ()
            alike[group, forms].append(names)
        for (group, forms), stack in alike.items():
            elements = sum(math.prod(form.shape) for form in forms)
            size = max(1, most_elements // elements) if forms else len(stack)
            for start in range(0, len(stack), size):
                yield [name for names in stack[start : start + size] for name in names], group, forms

    def _form(self, name: str) -> Form:
        return Form(tuple(self.parameters[name].shape))

    def _place(self, name: str) -> Place:
        return Place.whole(self.parameters[name])

    def _norm(self, gradients: dict[str, Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(gradients.values(), foreach=None)

    def _update(self, gradients: dict[str, Tensor], rate: float, accepted: Tensor) -> None:
        for multiple, update in self.groups:
            update.step([gradients[name] for name in update.parameters], rate * multiple, accepted)


def stack_elements(device_type: str, storage: Storage = RESIDENT) -> int:
    if device_type == "cpu":
        return min(MAX_STACK_ELEMENTS, CPU_STACK_ELEMENTS)
    return MAX_STACK_ELEMENTS if storage.is_resident else SMALL_STACK_ELEMENTS


def slice_bytes(device_type: str, storage: Storage, largest: int) -> int:
    """The working memory for a slice of state, where the largest trained parameter has so many elements."""
    return 0 if storage.is_resident else SLICE_BYTES * min(largest, slice_elements(device_type))
