"""Where a model lies, and all that differs between one device and a rank of many."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lehr.config.sharding import Shard
from lehr.config.start import Init
from lehr.data.batch import ALL_ROWS, DataRank
from lehr.engine.recompute import recompute
from lehr.engine.schedules import InTurn, Lanes, Schedule, lane_count
from lehr.engine.setup import Setup
from lehr.engine.stage import Stage
from lehr.errors import Refusal
from lehr.hardware import (
    expand_segments,
    keep_few_cpu_kernels,
    keep_freed_memory,
    lack_of_kernels,
    release_freed_memory,
)
from lehr.model.build import build_network, materialise
from lehr.model.frozen import decoded
from lehr.model.lora import add_adapters
from lehr.model.network import Network
from lehr.model.transformer import Transformer
from lehr.objectives.head import HeadKernels
from lehr.optim import Optimizer
from lehr.plugins import Plugins
from lehr.spec.parameters import Parameters
from lehr.values import IGNORED

FREE_SHARE = 0.98  # of a GPU's free memory, that tensors may take

Fetch = Callable[[str], Tensor]


class State(NamedTuple):
    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]


class Placement(Protocol):
    """`lehr.distributed.placement` has the one for a mesh."""

    device: torch.device
    stages: list[Stage]
    schedule: Schedule
    data_rank: DataRank
    shards: Mapping[str, Shard]  # where this rank's tensors lie in the whole ones, if they are parts

    def weights(self) -> dict[str, Tensor]:
        """The live tensors that this rank stores, to be loaded into. For NF4 they are codes and scales."""

    def draw_together(self, parameters: Parameters, init: Init) -> list[str]:
        """Fills those that several ranks would else each draw whole, and returns their names."""

    def build_optimizer(self, setup: Setup, plugins: Plugins) -> Optimizer: ...

    def own_targets(self, labels: Tensor, padding: int = IGNORED) -> Tensor:
        """Those of the positions that this rank's head sees."""

    def sum_over_ranks(self, figures: Tensor) -> Tensor: ...

    def sum_counts(self, counts: Tensor) -> Tensor:
        """Whole numbers, summed exactly over every rank."""

    def names_on_any_rank(self, names: list[str]) -> list[str]:
        """In the same order on all."""

    def reduce_gradients(self, trained: dict[str, Tensor]) -> list[str]:
        """Gives the optimizer's tensors the whole step's gradients. Returns the names that had none."""

    def share_updates(self) -> None:
        """After the optimizer's step, for copies that it did not reach."""

    def to_save(self, state: State) -> State:
        """What it is this rank's turn to write."""

    def whole_weights(self) -> Fetch:
        """By name, in main memory and as floats. Any rank may fetch any, until all call `serve_weights`."""

    def serve_weights(self) -> None:
        """To the ranks that still fetch. Returns when all have come here."""

    def whole_model(self) -> AbstractContextManager[Network]:
        """With the current weights, for passes that no other rank joins. All ranks enter together."""


class OneDevice:
    def __init__(self, model: Network, head_kernels: HeadKernels) -> None:
        self._model = model
        self.device = model.device
        self.stages = [Stage(model, head_kernels)]
        self.schedule: Schedule = InTurn(self.stages[0])
        self.data_rank = ALL_ROWS
        self.shards: Mapping[str, Shard] = {}
        self._setup: Setup | None = None
        if self.device.type == "cpu":
            keep_freed_memory()
            if model.spec.mixtures:
                keep_few_cpu_kernels()

    @classmethod
    def for_training(cls, setup: Setup, plugins: Plugins, rows_together: int = 1) -> "OneDevice":
        execution = setup.execution
        device = prepared_device(execution.device, execution.deterministic)
        model = trainable_network(setup, plugins)
        materialise(model, device)
        is_aligned = execution.kernels.head == "aligned"
        placement = cls(model, HeadKernels.of(device.type, execution.dtype, setup.z_loss, is_aligned))
        placement._setup = setup
        placement.data_rank = DataRank(together=rows_together)
        if lane_count(setup.spec, device.type, execution.recompute, setup.has_user_code) > 1:
            placement.schedule = Lanes(placement.stages[0], rows_together)
        return placement

    def weights(self) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in self._model.weights().items()}

    def draw_together(self, parameters: Parameters, init: Init) -> list[str]:
        return []

    def build_optimizer(self, setup: Setup, plugins: Plugins) -> Optimizer:
        trained = {name: x for name, x in self._model.weights().items() if name in setup.groups}
        dtype = setup.execution.dtype
        return Optimizer(trained, setup.groups, setup.optimizer, setup.skip_spikes, dtype, plugins=plugins)

    def own_targets(self, labels: Tensor, padding: int = IGNORED) -> Tensor:
        return labels

    def sum_over_ranks(self, figures: Tensor) -> Tensor:
        return figures

    def sum_counts(self, counts: Tensor) -> Tensor:
        return counts

    def names_on_any_rank(self, names: list[str]) -> list[str]:
        return names

    def reduce_gradients(self, trained: dict[str, Tensor]) -> list[str]:
        unused = [name for name, weight in trained.items() if weight.grad is None]
        for name in unused:
            trained[name].grad = torch.zeros_like(trained[name])
        return unused

    def share_updates(self) -> None:
        pass

    def to_save(self, state: State) -> State:
        return state

    def whole_weights(self) -> Fetch:
        release_freed_memory()
        weights = self.weights()

        def stored(name: str) -> Tensor:
            return weights[name].cpu()

        return decoding(self._setup, stored) if self._setup else stored

    def serve_weights(self) -> None:
        pass

    def whole_model(self) -> AbstractContextManager[Network]:
        return nullcontext(self._model)


def decoding(setup: Setup, stored: Fetch) -> Fetch:
    """From the tensors that are stored, the weights that they hold."""
    return lambda name: decoded(name, setup.parameters[name].shape, setup.frozen.get(name), stored)


def trainable_network(setup: Setup, plugins: Plugins, layers: range | None = None) -> Network:
    """With adapters, frozen parameters and recomputation. lehr's own weights are still on the meta device."""
    model = build_network(setup.spec, setup.longest_row, plugins, setup.seed, layers, setup.frozen)
    model.kernels = setup.execution.kernels
    if isinstance(model, Transformer) and model.is_first:
        model.embedding.padding_idx = setup.padding_id
    if setup.lora:
        add_adapters(model, setup.lora)
    recompute(model, setup.execution.recompute, setup.lora.rank if setup.lora else 0)
    for name, weight in model.module.named_parameters():
        weight.requires_grad_(name in setup.groups)
    return model.eval()


def prepared_device(name: str, deterministic: bool) -> torch.device:
    device = torch.device(name)
    if device.type != "cuda":
        return device
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.cuda.set_device(device.index or 0)
    if lack := lack_of_kernels(device):  # only the first rank's has been tried
        raise Refusal(f"{lack} Or leave it out of CUDA_VISIBLE_DEVICES.", "device")
    expand_segments(device)
    if not torch.cuda.get_device_properties(device).is_integrated:  # there, cached files count as taken
        # Windows would spill into main memory and crawl, where an error leads to a smaller micro-batch.
        free, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(FREE_SHARE * (free + torch.cuda.memory_reserved()) / total)
    return device
