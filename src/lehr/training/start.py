"""An engine in the state that a launch begins in: a checkpoint's, another model's, or a new one."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from lehr.checkpoint.base import Base
from lehr.checkpoint.checkpoint import OPTIMIZER, WEIGHTS
from lehr.checkpoint.shards import StoredTensors
from lehr.checkpoint.thin import keys_of, unchanging
from lehr.config.frozen import stored_as
from lehr.config.sharding import Shard
from lehr.distributed.team import Team
from lehr.engine.engine import Engine
from lehr.engine.loss_scale import LossScale
from lehr.engine.placement import OneDevice, Placement
from lehr.model.frozen import encoded
from lehr.model.initialise import initial_weights
from lehr.plugins import Plugins
from lehr.resolve.adapter import continued_adapters
from lehr.resolve.job import Job
from lehr.spec.parameters import Parameters
from lehr.training.fallbacks import explaining_memory, try_compiler
from lehr.training.inheritance import Inheritance


class Started(NamedTuple):
    engine: Engine
    base: Base | None  # what the run remembers of it


def start_engine(job: Job, team: Team, plugins: Plugins, rows_together: int) -> Started:
    inheritance = Inheritance(job, job.base) if job.base else None
    with explaining_memory(job):
        placement = _placement(job, team, plugins, rows_together)
        _fill(job, placement, inheritance)
        base = inheritance.verified(team) if inheritance else job.record.base
        if job.step:
            _load(job, placement)
        engine = Engine(job.setup, placement, plugins)  # only now, as an optimizer may copy the weights
    try_compiler(engine, team)

    state = engine.state()
    if job.step:
        checkpoint = job.folder.checkpoint(job.step)
        checkpoint.load(OPTIMIZER, state, placement.shards)
        engine.optimizer.load_plugin_state(checkpoint.tensors(OPTIMIZER).whole)
        if engine.loss_scale:
            _restore(engine.loss_scale, checkpoint.tensors(OPTIMIZER))
    if job.handover:
        for key, whole in job.handover.checkpoint.moments(job.spec):
            engine.optimizer.take_over(key, whole)
    return Started(engine, base)


def _restore(loss_scale: LossScale, stored: StoredTensors) -> None:
    """A checkpoint of another precision has none, and the scale starts afresh."""
    for key, tensor in loss_scale.state().items():
        if key in stored:
            stored.read(key, tensor)


def _placement(job: Job, team: Team, plugins: Plugins, rows_together: int) -> Placement:
    if team.size == 1:
        return OneDevice.for_training(job.setup, plugins, rows_together)
    from lehr.distributed.placement import MeshPlacement

    return MeshPlacement(job.setup, plugins, team, rows_together)


def _load(job: Job, placement: Placement) -> None:
    checkpoint = job.folder.checkpoint(job.step)
    left_out = keys_of(unchanging(job.run, job.spec), job.run, job.spec) if checkpoint.is_thin else ()
    saved = {key: x for key, x in placement.weights().items() if key not in left_out}
    checkpoint.load(WEIGHTS, saved, placement.shards)


def _fill(job: Job, placement: Placement, inheritance: Inheritance | None) -> None:
    """A tensor at a time. One for NF4 is quantized whole, or expert by expert, and only then cut."""
    weights = placement.weights()
    frozen = job.setup.frozen
    shards: dict[str, Shard] = {}
    for name, part in job.setup.parameters.items():
        key = next(iter(stored_as(name, part, frozen.get(name))))
        if key in weights:
            shard = placement.shards.get(key, ())
            shards[name] = shard if key == name else shard[:1] if part.is_stack else ()

    drawn = placement.draw_together(_new_parameters(job, inheritance), job.run.init)
    for name, values in first_values(job, shards, inheritance, drawn):
        for key, tensor in encoded(name, values, frozen.get(name)).items():
            shard = () if key == name else placement.shards.get(key, ())
            weights[key].copy_(tensor[:, *shard[1:]] if shards[name] and shard else tensor[shard])


def first_values(
    job: Job, shards: Mapping[str, Shard], inheritance: Inheritance | None, drawn: Collection[str] = ()
) -> Iterator[tuple[str, Tensor]]:
    """Of what no checkpoint gives. Those that have been `drawn` are not drawn again."""
    if inheritance:
        yield from inheritance.shards(shards)
    if not job.step:
        new = _new_parameters(job, inheritance)
        own = {name: new[name] for name in shards if name in new and name not in drawn}
        yield from initial_weights(own, job.run.seed, job.run.init, shards)
        yield from continued_adapters(job.run, job.base, shards)


def _new_parameters(job: Job, inheritance: Inheritance | None) -> Parameters:
    """None of them is held in a narrow type, which only a base's weights are."""
    if job.step:
        return {}
    inherited = job.spec.parameters() if inheritance else {}
    return {name: part for name, part in job.setup.parameters.items() if name not in inherited}
