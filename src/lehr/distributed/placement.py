"""One rank of a mesh. It stores its own shards, and gathers what a micro-batch needs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import Shard as CutAlong
from torch.utils._pytree import tree_leaves

from lehr.config.frozen import CODES, stored_parameters
from lehr.config.mesh import AXES
from lehr.config.sharding import SHARDING, Shard, Sharding, cut, extent
from lehr.config.start import Init
from lehr.config.trainable import trains_head
from lehr.data.batch import DataRank
from lehr.distributed.axes import Groups, sum_in_place
from lehr.distributed.drawing import Drawing
from lehr.distributed.moments import copied_along, state_shards
from lehr.distributed.optimizer import REPLICA, ShardedOptimizer
from lehr.distributed.schedules import InTurnWithFsdp, Pipeline
from lehr.distributed.splitting import ModelAxes, VocabularyLoss, split_model
from lehr.distributed.team import Team
from lehr.distributed.whole_weights import WholeWeights
from lehr.engine.placement import Fetch, State, decoding, prepared_device, trainable_network
from lehr.engine.schedules import InTurn, Schedule
from lehr.engine.setup import Setup, gathers_narrow_tables
from lehr.engine.stage import Stage
from lehr.hardware import keep_few_cpu_kernels, keep_freed_memory
from lehr.kernels.divergence import chunk_divergence
from lehr.kernels.head_loss import SharedGradient, chunk_rows
from lehr.model.build import materialise
from lehr.model.custom import CustomModel
from lehr.model.experts import Experts
from lehr.model.network import Network
from lehr.model.transformer import Transformer
from lehr.objectives.head import HeadKernels
from lehr.optim import Optimizer
from lehr.plugins import Plugins
from lehr.spec.model import EMBEDDING
from lehr.spec.parameters import Parameters
from lehr.values import IGNORED

DATA_AXES = ("replicate", "shard")
SMALL_MODEL = 30_000_000
# torch 2.11's FSDP takes only floating types, so NF4's codes pass for this one. It only ever copies them.
CODES_IN_FSDP = torch.float8_e5m2


class MeshPlacement:
    def __init__(self, setup: Setup, plugins: Plugins, team: Team, rows_together: int = 1) -> None:
        execution = setup.execution
        name = f"cuda:{team.local_rank}" if execution.device == "cuda" else execution.device
        self.device = prepared_device(name, execution.deterministic)
        self._setup = setup
        self._team = team
        self._plugins = plugins
        self._whole: Network | None = None
        self._mesh = mesh = execution.mesh
        self._sharding = Sharding(mesh, setup.spec, setup.parameters, setup.longest_row, setup.frozen)
        frozen = {name: setup.parameters[name] for name in setup.frozen}
        self._narrow = stored_parameters(frozen, setup.frozen).keys()
        self._groups = Groups(mesh, self.device, timedelta(seconds=execution.timeout.seconds))
        self._rank = self._groups.rank
        self._axes = ModelAxes.of(self._groups, self._sharding, execution.dtype)
        self._everyone = self._groups(*AXES)
        self.data_rank = DataRank(mesh.index(self._rank, *DATA_AXES), mesh.count(*DATA_AXES), rows_together)
        self._expert_shards = mesh.count(*self._sharding.expert_sharding) if setup.spec.mixtures else 1
        self._has_shards = mesh.count(*SHARDING) > 1 or self._expert_shards > 1
        # Between replicas FSDP only overlaps the sums, and would hide the blocks' weights from a user's loss.
        self._uses_fsdp = self._has_shards or (mesh.replicate > 1 and not setup.has_user_code)

        indices = range(mesh.index(self._rank, "pipeline"), mesh.stages, mesh.pipeline)
        self.stages = [self._build_stage(index, plugins) for index in indices]
        self.schedule = self._build_schedule()
        # As FSDP has them between steps. It puts gathered ones in their places while it computes.
        self._parameters = {
            name: weight for stage in self.stages for name, weight in stage.model.module.named_parameters()
        }
        self._own = [name for name in self.weights() if self._sharding.stage_of(name) in indices]
        self._trained = {name: _local(self._parameters[name]) for name in setup.groups if name in self._own}
        self._sums = self._sums_left()
        has_tied_copy = setup.spec.tie_embeddings and mesh.pipeline > 1 and EMBEDDING in setup.groups
        self._ties_table = has_tied_copy and EMBEDDING in self._parameters
        self.shards: Mapping[str, Shard] = {
            name: self._sharding.shard(name, self._rank) for name in self.weights()
        }

        if self.device.type == "cpu" and not mesh.is_whole and setup.spec.parameter_count > SMALL_MODEL:
            # Gathered weights would riddle the heap, until it is as large as the model.
            keep_freed_memory(2**20)
        elif self.device.type == "cpu":
            keep_freed_memory()
        if self.device.type == "cpu" and setup.spec.mixtures:
            keep_few_cpu_kernels()

    def _build_stage(self, index: int, plugins: Plugins) -> Stage:
        model = trainable_network(self._setup, plugins, self._sharding.stages[index])
        if isinstance(model, Transformer) and self._mesh.count("context", "tensor", "expert") > 1:
            split_model(model, self._sharding, self._rank, self._axes)
        if isinstance(model, CustomModel):  # each rank's program may have drawn its own weights
            self._broadcast(list(model.to(self.device).weights().values()))
        stage = Stage(model, self._head_kernels(), index)
        if self._uses_fsdp:
            self._shard(stage)
        materialise(stage, self.device)
        return stage

    def _head_kernels(self) -> HeadKernels:
        setup = self._setup
        tensor = self._axes.tensor
        is_aligned = setup.execution.kernels.head == "aligned"
        kernels = HeadKernels.of(self.device.type, setup.execution.dtype, setup.z_loss, is_aligned)
        widest = -(-setup.spec.vocab_size // tensor.size)  # all ranks must cut the same chunks
        rows = partial(chunk_rows, widest, self.device.type, setup.spec.hidden_size)
        training_rows = rows(by_table=is_aligned and trains_head(setup.parameters, setup.groups))
        # In a pipeline, each waiting micro-batch would hold a gradient of the whole table.
        shared = SharedGradient() if self._mesh.pipeline > 1 else None
        scoring = replace(kernels.scoring, rows_per_chunk=rows())
        training = replace(
            kernels.training, rows_per_chunk=training_rows, always_sums_in_fp32=True, shared_gradient=shared
        )
        if tensor.size > 1:
            first = cut(setup.spec.vocab_size, tensor.index, tensor.size).start
            scoring = replace(scoring, loss_of=VocabularyLoss(tensor, first))
            training = replace(training, loss_of=VocabularyLoss(tensor, first, setup.z_loss))
            divergence_of = partial(chunk_divergence, gather=tensor.gather)
            kernels = replace(kernels, divergence_of=divergence_of, first_id=first)
        kernels = replace(kernels, has_whole_table=tensor.size == 1, row_parts=self._axes.context)
        return replace(kernels, scoring=scoring, training=training)

    def _shard(self, stage: Stage) -> None:
        """lehr's blocks' matrices travel in the type that autocast would give them, so no result changes.

        So do the tables, where the residual stream would round them anyway.
        Beside narrow frozen weights all travel as they are held, since FSDP would cast those too.
        """
        model = stage.model
        mesh = self._mesh
        sharding = self._sharding
        _disguise_codes(model.module)
        names = {x: name for name, x in model.module.named_parameters()}
        left_alone = {x for x, name in names.items() if not self._is_for_fsdp(name)}
        dtype = torch.float32 if model.spec.custom_layers else self._setup.execution.dtype
        shard = partial(
            fully_shard,
            shard_placement_fn=lambda x: CutAlong(sharding.shard_dim(names[x])),
            ignored_params=left_alone,
        )

        def policy_for(weights: set[nn.Parameter], dtype: torch.dtype | None) -> MixedPrecisionPolicy:
            has_narrow = any(names.get(x) in self._narrow for x in weights - left_alone)
            return MixedPrecisionPolicy(
                None if has_narrow else dtype, torch.float32, cast_forward_inputs=False
            )

        def shard_each(units: Iterable[nn.Module], devices: DeviceMesh) -> None:
            lets_go = mesh.pipeline == 1 and devices.size(devices.ndim - 1) > 1  # a pipeline gathers once
            for unit in units:
                policy = policy_for(set(unit.parameters()), dtype)
                shard(unit, mesh=devices, reshard_after_forward=lets_go, mp_policy=policy)

        if sharding.has_experts_apart:
            experts = [module for module in stage.modules() if isinstance(module, Experts)]
            if mesh.expert_replicate * self._expert_shards > 1:
                shard_each(experts, self._groups.for_sharding("expert_replicate", sharding.expert_sharding))
            else:  # no other rank has a part or a copy of them
                left_alone.update(x for module in experts for x in module.parameters())
        devices = self._groups.for_sharding("replicate", SHARDING)
        shard_each(model.own_blocks(), devices)
        tables = {x for x in stage.parameters() if not isinstance(x, DTensor)}
        has_narrow_tables = gathers_narrow_tables(
            self._setup.execution.kernels, model.spec, self._setup.has_user_code
        )
        policy = policy_for(tables, dtype if has_narrow_tables else None)
        shard(stage, mesh=devices, reshard_after_forward=False, mp_policy=policy)
        for module in stage.modules():
            if isinstance(module, FSDPModule):  # the loss is divided by the step's count already
                module.set_gradient_divide_factor(1.0)
                module.set_force_sum_reduction_for_comms(True)
                if self._setup.has_user_code:
                    _reduce_unused_too(module)

    def _is_for_fsdp(self, name: str) -> bool:
        """Of a narrow frozen weight without shards, it would only keep a second copy."""
        is_sharded = self._mesh.count(*self._sharding.sharded_along(name)) > 1
        return self._sharding.is_matrix(name) and (is_sharded or name not in self._narrow)

    def _build_schedule(self) -> Schedule:
        if self._mesh.pipeline > 1:
            return Pipeline(
                self.stages, self._mesh, self._groups("pipeline"), self.device, self.data_rank.together
            )
        if self._uses_fsdp:
            return InTurnWithFsdp(self.stages[0], self._has_shards)
        return InTurn(self.stages[0])

    def _sums_left(self) -> dict[dist.ProcessGroup, list[str]]:
        """Those that FSDP does not make. Every rank asks for every group, as they are made together."""
        sums: dict[dist.ProcessGroup, list[str]] = defaultdict(list)
        for name in self._setup.groups:
            axes = self._sharding.copied_along(name)
            if self._uses_fsdp and self._sharding.is_matrix(name):
                axes = axes[1:]
            group = self._groups(*axes)
            if name in self._trained:
                sums[group].append(name)
        return sums

    def weights(self) -> dict[str, Tensor]:
        live = {name: x for stage in self.stages for name, x in stage.model.weights().items()}
        own = {name: _local(self._parameters.get(name, x)).detach() for name, x in live.items()}
        return {name: x.view(torch.uint8) if x.dtype == CODES_IN_FSDP else x for name, x in own.items()}

    def draw_together(self, parameters: Parameters, init: Init) -> list[str]:
        drawing = Drawing(self.weights(), self._sharding, self._groups, self._team)
        return drawing.fill(parameters, self._setup.seed, init)

    def build_optimizer(self, setup: Setup, plugins: Plugins) -> Optimizer:
        optimizer = ShardedOptimizer(self._trained, setup, plugins, self._sharding, self._groups, self.device)
        self.shards = {**self.shards, **state_shards(optimizer.state(), self.shards)}
        return optimizer

    def own_targets(self, labels: Tensor, padding: int = IGNORED) -> Tensor:
        return self._axes.context.own(self._axes.padded(labels, padding))

    def sum_over_ranks(self, figures: Tensor) -> Tensor:
        """The ranks along the tensor axis all have the same."""
        dist.all_reduce(figures, group=self._everyone)
        return figures / self._mesh.tensor

    def sum_counts(self, counts: Tensor) -> Tensor:
        dist.all_reduce(counts, group=self._everyone)
        return counts

    def names_on_any_rank(self, names: list[str]) -> list[str]:
        return list(dict.fromkeys(name for found in self._team.all_gather(names) for name in found))

    def reduce_gradients(self, trained: dict[str, Tensor]) -> list[str]:
        gradients = {name: _local(x.grad) for name, x in self._parameters.items() if x.grad is not None}
        for weight in self._parameters.values():
            weight.grad = None
        unused = [name for name in trained if name not in gradients]
        gradients |= {name: torch.zeros_like(trained[name]) for name in unused}
        if self._ties_table:
            from_head = torch.zeros_like(gradients[EMBEDDING])
            self._between_ends(gradients[EMBEDDING], from_head, from_first=False)
            gradients[EMBEDDING] += from_head
        for group, names in self._sums.items():
            sum_in_place([gradients[name] for name in names], group)
        for name, shard in trained.items():
            shard.grad = gradients[name]
        return unused

    def share_updates(self) -> None:
        if self._ties_table:  # only the first stage trains it, so the last one's copy cannot come apart
            table = _local(self._parameters[EMBEDDING]).detach()
            self._between_ends(table, table, from_first=True)
        if self._setup.spec.custom_layers and self._mesh.pipeline == 1:  # all keep what a checkpoint has
            self._broadcast([x for name, x in self.weights().items() if name not in self._parameters])

    def _between_ends(self, sent: Tensor, received: Tensor, from_first: bool) -> None:
        """Of the pipeline."""
        pipeline = self._groups("pipeline")
        is_first = pipeline.rank() == 0
        other = pipeline.size() - 1 if is_first else 0
        if sent.numel() and is_first == from_first:
            dist.send(sent, group=pipeline, group_dst=other)
        elif sent.numel():
            dist.recv(received, group=pipeline, group_src=other)

    def _broadcast(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, group=self._everyone, group_src=0)
            tensor.detach().copy_(dense)

    def to_save(self, state: State) -> State:
        """Ranks that hold the same shard take turns. Where all hold everything, the first writes it."""
        mesh = self._mesh
        if mesh.is_whole:
            return State({}, {}) if self._rank else state
        turns = {name: turn for turn, name in enumerate(self._own)}

        def is_mine(key: str) -> bool:
            name = key.partition("/")[0]
            if name not in self._sharding.parameters:
                return self._rank == 0
            copies = copied_along(key, self._sharding) if key in self.shards else ("replicate", *REPLICA)
            return name in turns and mesh.index(self._rank, *copies) == turns[name] % mesh.count(*copies)

        return State(*({key: x for key, x in tensors.items() if is_mine(key)} for tensors in state))

    def whole_weights(self) -> Fetch:
        return decoding(self._setup, WholeWeights(self.weights(), self._sharding, self._team).fetch)

    def serve_weights(self) -> None:
        WholeWeights(self.weights(), self._sharding, self._team).serve()

    @contextmanager
    def whole_model(self) -> Iterator[Network]:
        """A second model, which has weights only meanwhile. Those that every rank has whole are shared."""
        if self._whole is None:
            self._whole = trainable_network(self._setup, self._plugins)
            materialise(self._whole, self.device)
        self._whole.kernels = self.stages[0].model.kernels
        own = self.weights()
        weights = self._whole.weights()
        try:
            for name, weight in weights.items():
                weight.data = own[name] if self._mesh.is_whole else self._gathered(name, own, weight.dtype)
            yield self._whole
        finally:
            for weight in weights.values():
                weight.data = weight.new_empty(0)

    def _gathered(self, name: str, own: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        sharding = self._sharding
        holders = sharding.holders(name)
        if len(holders) == 1 and self._mesh.pipeline == 1:
            return own[name]
        whole = torch.empty(sharding.parameters[name].shape, dtype=dtype, device=self.device)
        for rank in holders:
            shard = sharding.shard(name, rank)
            if all(extent(shard)):
                part = own[name].contiguous() if rank == self._rank else whole.new_empty(extent(shard))
                dist.broadcast(part, group=self._everyone, group_src=rank)
                whole[shard] = part
        return whole


def _disguise_codes(model: nn.Module) -> None:
    """Of a model on the meta device."""
    for name, codes in list(model.named_parameters()):
        if name.endswith(CODES) and codes.dtype == torch.uint8:
            path, _, key = name.rpartition(".")
            disguised = nn.Parameter(codes.view(CODES_IN_FSDP), requires_grad=False)
            model.get_submodule(path).register_parameter(key, disguised)


def _reduce_unused_too(unit: nn.Module) -> None:
    """FSDP reduces the gradients that there are. If ranks had different ones, it would mix them up."""
    gathered: list[Tensor] = []

    def before_forward(*_: object) -> None:
        gathered[:] = [x for x in unit.parameters() if x.requires_grad and not isinstance(x, DTensor)]

    def before_backward(_: Tensor) -> None:
        for weight in gathered:
            if weight.grad is None:
                weight.grad = torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device)

    def after_forward(module: nn.Module, inputs: object, outputs: object) -> None:
        for output in tree_leaves(outputs):
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(before_backward)

    unit.register_forward_pre_hook(before_forward)
    unit.register_forward_hook(after_forward)


def _local(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]
