"""The engine for one device of a mesh. It stores its own boxes, and gathers what a pass needs."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.profiler import record_function

from lehr.config import ModelSpec, Run
from lehr.config.mesh import TIMEOUT
from lehr.config.parameter_groups import parameter_groups
from lehr.config.sharding import SHARDING, TABLE, Sharding, extent
from lehr.data.batch import Batch
from lehr.distributed.axes import Groups, sum_in_place
from lehr.distributed.optimizer import REPLICA, ShardedOptimizer
from lehr.distributed.scorer import MeshScorer
from lehr.distributed.splitting import Split, split_model
from lehr.distributed.stage import Stage
from lehr.distributed.team import Team
from lehr.engine.engine import Engine, model_for
from lehr.kernels.trials import compiler_fault
from lehr.optim import Verdict


class MeshEngine(Engine):
    """Unlike one device, it tries nothing again after a fault: the others would be left in mid-pass."""

    scorer: MeshScorer

    def __init__(self, run: Run, spec: ModelSpec, team: Team) -> None:
        self._team = team
        device = f"cuda:{team.local_rank}" if run.device == "cuda" else run.device
        super().__init__(replace(run, device=device), spec, may_shrink=False)
        if self.compiles and (
            fault := next(filter(None, team.all_gather(compiler_fault(self.device))), None)
        ):
            self._give_up_compiling(fault)
        if self.compiles:
            self.scorer.compile()

    def _build(self, run: Run, spec: ModelSpec) -> None:
        assert run.parallel
        self._sharding = sharding = Sharding.of(run, spec)
        groups = Groups(run.mesh, self.device, timedelta(seconds=(run.parallel.timeout or TIMEOUT).seconds))
        mesh, self._rank = run.mesh, groups.rank
        dtype = torch.bfloat16 if run.precision == "bf16" else torch.float32
        split = Split(groups.axis("tensor"), groups.axis("context"), groups.axis("context", "tensor"), dtype)

        with torch.device("meta"):
            self.model = model_for(run, spec)
        if split.both.size > 1:
            split_model(self.model, sharding, self._rank, split)
        indices = range(mesh.index(self._rank, "pipeline"), mesh.stages, mesh.pipeline)
        stages = [Stage(self.model, index, sharding.stages[index], split) for index in indices]
        for stage in stages:
            if mesh.count("replicate", *SHARDING) > 1:
                _shard(stage, sharding, groups, dtype)
            stage.to_empty(device=self.device)

        self._parameters = {name: weight for stage in stages for name, weight in stage.named_parameters()}
        self._weights = {name: _local(weight) for name, weight in self._parameters.items()}
        self._own = [name for name in self._weights if sharding.stage_of(name) in indices]
        self.scorer = MeshScorer(run, self.model, stages, split, groups, self.device)
        self.share, table = self.scorer.share, parameter_groups(run, spec)
        trained = {name: self._weights[name] for name in table if name in self._own}
        settings = table, run.optimizer, run.guard.skip_spikes, dtype, self.device
        self.optimizer = ShardedOptimizer(sharding, groups, trained, *settings)
        self.boxes = {name: sharding.box(name, self._rank) for name in self._weights}
        state = self.optimizer.state()
        self.boxes |= {key: self.boxes[key.partition("/")[0]] for key in state if state[key].ndim}

        # FSDP adds up the gradients of matrices over its axes. These are the sums that are left.
        self._sums: dict[dist.ProcessGroup, list[str]] = defaultdict(list)
        for name in table:
            axes = set(sharding.copied_along(name)) - ({"replicate"} if sharding.is_matrix(name) else set())
            self._sums[groups(*axes)] += [name] * (name in trained)
        is_apart = spec.tie_embeddings and mesh.pipeline > 1 and TABLE in table and TABLE in self._weights
        self._line = groups("pipeline") if is_apart else None

    def weights(self) -> dict[str, Tensor]:
        return self._weights

    def to_save(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Devices that hold the same box take turns. Where all hold everything, the first writes it."""
        mesh, turns = self._sharding.mesh, {name: turn for turn, name in enumerate(self._own)}
        state = self.optimizer.state()
        if mesh.is_whole:
            return ({}, {}) if self._rank else (self._weights, state)

        def is_mine(key: str) -> bool:
            if (name := key.partition("/")[0]) not in self._sharding.parameters:
                return self._rank == 0
            copies = self._sharding.copied_along(name) if key in self.boxes else ("replicate", *REPLICA)
            return name in turns and mesh.index(self._rank, *copies) == turns[name] % mesh.count(*copies)

        weights, state = ({key: part[key] for key in part if is_mine(key)} for part in (self._weights, state))
        return weights, state

    def with_whole_weights(self, work: Callable[[Callable[[str], Tensor]], None]) -> None:
        """The first process does the work, and the others send it their boxes of one weight at a time."""
        team, sharding = self._team, self._sharding

        def fetch(name: str) -> Tensor:
            team.broadcast(name)
            whole = torch.empty(sharding.parameters[name].shape)
            for rank in sharding.holders(name):
                if all(extent(box := sharding.box(name, rank))):
                    whole[box] = team.receive(extent(box), rank) if rank else self._weights[name]
            return whole

        if team.is_first:
            work(fetch)
            team.broadcast(None)
            return
        while name := team.broadcast(None):
            if self._rank in sharding.holders(name) and self._weights[name].numel():
                team.send(self._weights[name])

    def _train(self, batch: Batch, rate: float, supervised: int) -> tuple[Tensor, Verdict]:
        self._tally = []
        with record_function("lehr.passes"), nullcontext() if self.compiles else self.scorer.uncompiled():
            loss = self.scorer.accumulate(batch, supervised, self._tally)
            self._complete_gradients()
        with record_function("lehr.optimizer"):
            verdict = self.optimizer.step(rate, loss)
        if self._line:  # only the first stage trains a tied table, so the copy cannot come apart
            self._pass_on(self._weights[TABLE], self._weights[TABLE], from_first=True)
        return loss, verdict

    def _complete_gradients(self) -> None:
        gradients = {}
        for name, weight in self._parameters.items():
            if weight.grad is not None:
                gradients[name], weight.grad = _local(weight.grad), None
        if self._line:
            heads = torch.zeros_like(gradients[TABLE])
            self._pass_on(gradients[TABLE], heads, from_first=False)
            gradients[TABLE] += heads
        for group, names in self._sums.items():
            sum_in_place([gradients[name] for name in names], group)
        for name, box in self.optimizer.parameters.items():
            box.grad = gradients[name]

    def _pass_on(self, sent: Tensor, received: Tensor, from_first: bool) -> None:
        """Between the two ends of the pipeline."""
        assert self._line
        other = self._line.size() - 1 - self._line.rank()
        if sent.numel() and (other > 0) == from_first:
            dist.send(sent, group=self._line, group_dst=other)
        elif sent.numel():
            dist.recv(received, group=self._line, group_src=other)


def _shard(stage: Stage, sharding: Sharding, groups: Groups, dtype: torch.dtype) -> None:
    """A block's matrices travel in the type that autocast would give them anyway, so no result changes."""
    mesh, devices = groups.mesh, groups.for_sharding()
    whole: set[nn.Parameter] = {w for name, w in stage.named_parameters() if not sharding.is_matrix(name)}
    lets_go = mesh.pipeline == 1 and mesh.count(*SHARDING) > 1  # a pipeline would gather for every pass
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for block in stage.blocks.values():
        fully_shard(
            block, mesh=devices, reshard_after_forward=lets_go, mp_policy=policy, ignored_params=whole
        )
    fully_shard(stage, mesh=devices, reshard_after_forward=False, ignored_params=whole)
    for module in stage.modules():
        if isinstance(module, FSDPModule):  # the loss is divided by the step's targets already
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)


def _local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
