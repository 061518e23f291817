"""Which weights each device of a layout holds, and in which types."""

from collections import defaultdict
from dataclasses import astuple, dataclass
from functools import cache
from itertools import chain
from typing import NamedTuple

from lehr.config import ModelSpec, Run
from lehr.config.frozen import frozen_types, stored_as
from lehr.config.mesh import Mesh
from lehr.config.parameter_groups import parameter_groups
from lehr.config.sharding import Sharding, balanced_stages, expert_axes
from lehr.config.trainable import all_parameters
from lehr.engine.setup import gathers_narrow_tables
from lehr.engine.user_code import user_code
from lehr.hardware import Hardware
from lehr.planning.kernels import untried_kernels
from lehr.planning.parameter_bytes import parameter_bytes

WEIGHT_BYTES = 4  # weights and their gradients are in fp32


@dataclass
class Weights:
    """Of one layer or end of the model, on one rank of the tensor axis."""

    elements: float = 0
    trained: float = 0
    muon: float = 0
    joinable: float = 0
    narrow: float = 0  # frozen in 16 bits or in NF4
    narrow_bytes: float = 0
    state_bytes: float = 0
    saved_bytes: float = 0

    @property
    def wide(self) -> float:
        return self.elements - self.narrow

    def gathered_bytes(self, itemsize: int) -> float:
        """Those in fp32 travel with this size, and the others as they are held."""
        return itemsize * self.wide + self.narrow_bytes


class Device(NamedTuple):
    """One along the pipeline."""

    index_in_pipeline: int
    layers: list[int]
    blocks: Weights  # without their routed experts
    ends: Weights  # the tables and the last norm, as far as they are here
    experts: Weights  # all of them


class Share(NamedTuple):
    """Weights of the blocks that a device computes with, and over how many devices FSDP spreads them."""

    weights: Weights
    shards: int
    replicas: int


class Holdings:
    def __init__(self, run: Run, spec: ModelSpec, hardware: Hardware) -> None:
        self.spec = spec
        self.itemsize = 4 if run.product_type == "fp32" else 2
        self.parameters = all_parameters(run, spec)
        self.groups = parameter_groups(run, spec)
        self.frozen = frozen_types(run, spec)
        self.bytes = parameter_bytes(run, spec, hardware.kind)
        self.has_user_code = bool(user_code(run))
        self.kernels = cache(lambda mesh: untried_kernels(run, spec, hardware, mesh))
        self._longest = max(phase.seq_len or 1 for phase in run.phases)
        self._by_layer = cache(self._weights_by_layer)
        self._by_device = cache(self._weights_by_device)

    def table_itemsize(self, mesh: Mesh) -> int:
        """As FSDP gathers them."""
        return 2 if gathers_narrow_tables(self.kernels(mesh), self.spec, self.has_user_code) else WEIGHT_BYTES

    def layers_by_device(self, mesh: Mesh) -> list[list[int]]:
        """Along the pipeline."""
        stages = balanced_stages(self.spec, self._longest, mesh.stages)
        return [list(chain(*stages[index :: mesh.pipeline])) for index in range(mesh.pipeline)]

    def experts(self, mesh: Mesh, device: Device) -> Share:
        dealt = mesh.count(*expert_axes(mesh, self.spec))
        own = Weights(*(amount / dealt for amount in vars(device.experts).values()))
        return Share(own, mesh.stride("expert_replicate") // dealt, mesh.expert_replicate)

    def devices(self, mesh: Mesh) -> list[Device]:
        return self._by_device(
            Mesh(mesh.pipeline, tensor=mesh.tensor, stages_per_device=mesh.stages_per_device)
        )

    def _weights_by_layer(self, tensor: int) -> dict[tuple[int, bool], Weights]:
        """By layer, and by whether they are routed experts."""
        sharding = Sharding(Mesh(tensor=tensor), self.spec, self.parameters, self._longest, self.frozen)
        layers: dict[tuple[int, bool], Weights] = defaultdict(Weights)
        for name, parameter in self.parameters.items():
            weights = layers[self.spec.layer_of(name), parameter.is_stack]
            stored_name = next(iter(stored_as(name, parameter, self.frozen.get(name))))
            share = 1 if sharding.tensor_dim(stored_name) is None else 1 / tensor
            size = share * parameter.size
            held = self.bytes[name]
            weights.elements += size
            weights.state_bytes += share * (held.weight + held.state)
            weights.saved_bytes += share * held.saved
            if name in self.frozen:
                weights.narrow += size
                weights.narrow_bytes += share * held.weight
            if group := self.groups.get(name):
                weights.trained += size
                weights.joinable += size if parameter.is_joinable else 0
                weights.muon += size if group.name == "muon" else 0
        return layers

    def _weights_by_device(self, mesh: Mesh) -> list[Device]:
        def added(layers: list[int], experts: bool = False) -> Weights:
            each = (astuple(self._by_layer(mesh.tensor)[layer, experts]) for layer in layers)
            return Weights(*map(sum, zip(*each, strict=True)))

        devices = []
        for index, layers in enumerate(self.layers_by_device(mesh)):
            is_last = index == mesh.pipeline - 1
            ends = []
            if index == 0 or (is_last and self.spec.tie_embeddings):
                ends.append(-1)
            if is_last:
                ends.append(self.spec.layers)
            devices.append(Device(index, layers, added(layers), added(ends), added(layers, experts=True)))
        return devices
