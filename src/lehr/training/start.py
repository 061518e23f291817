"""An engine in the state that a launch begins in: a checkpoint's, another model's, or a new one."""

from lehr.checkpoint.checkpoint import OPTIMIZER, WEIGHTS
from lehr.distributed.team import Team
from lehr.engine.engine import Engine
from lehr.engine.placement import OneDevice, Placement
from lehr.hardware import explaining_memory
from lehr.model.initialise import initial_weights
from lehr.plugins import Plugins
from lehr.resolve.job import Job
from lehr.resolve.new_tokens import inherited_shards
from lehr.training.fallbacks import try_compiler


def start_engine(job: Job, team: Team, plugins: Plugins, rows_together: int) -> Engine:
    with explaining_memory():
        placement = _placement(job, team, plugins, rows_together)
        if job.step:
            job.folder.checkpoint(job.step).load(WEIGHTS, placement.weights(), placement.shards)
        else:
            _fill(job, placement)
        engine = Engine(job.setup, placement, plugins)  # only now, as an optimizer may copy the weights
    try_compiler(engine, team)

    state = engine.state()
    if job.step:
        checkpoint = job.folder.checkpoint(job.step)
        checkpoint.load(OPTIMIZER, state, placement.shards)
        engine.optimizer.load_plugin_state(checkpoint.tensors(OPTIMIZER).whole)
    if job.handover:
        for key, whole in job.handover.checkpoint.moments(job.spec):
            if key in state:
                state[key].copy_(whole[placement.shards.get(key, ())])
    return engine


def _placement(job: Job, team: Team, plugins: Plugins, rows_together: int) -> Placement:
    if team.size == 1:
        return OneDevice.for_training(job.setup, plugins, rows_together)
    from lehr.distributed.placement import MeshPlacement

    return MeshPlacement(job.setup, plugins, team, rows_together)


def _fill(job: Job, placement: Placement) -> None:
    weights = placement.weights()
    inherited = job.spec.parameters() if job.base else {}
    new = {
        name: part for name, part in job.setup.parameters.items() if name in weights and name not in inherited
    }
    if job.base:
        shards = {name: placement.shards.get(name, ()) for name in inherited if name in weights}
        for name, shard in inherited_shards(job.run, job.spec, job.base, job.corpus, shards):
            weights[name].copy_(shard)
    for name, shard in initial_weights(new, job.run.seed, job.run.init, placement.shards):
        weights[name].copy_(shard)
