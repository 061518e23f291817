"""An engine in the state that a launch begins in: a checkpoint's, another model's, or a new one."""

from itertools import chain

from lehr.checkpoint.checkpoint import OPTIMIZER, WEIGHTS
from lehr.config.trainable import all_parameters
from lehr.distributed.team import Team
from lehr.engine.engine import Engine
from lehr.model.initialise import initial_weights
from lehr.resolve.job import Job


def start_engine(job: Job, team: Team, may_shrink: bool) -> Engine:
    if team.size == 1:
        engine = Engine(job.run, job.spec, may_shrink)
    else:
        from lehr.distributed.engine import MeshEngine

        engine = MeshEngine(job.run, job.spec, team)
    if job.step:
        checkpoint = job.folder.checkpoint(job.step)
        checkpoint.load(WEIGHTS, engine.weights(), engine.boxes)
        checkpoint.load(OPTIMIZER, engine.optimizer.state(), engine.boxes)
    else:
        _fill(job, engine)
    if job.handover:
        state = engine.optimizer.state()
        for key, whole in job.handover.checkpoint.moments(job.spec):
            if key in state:
                state[key].copy_(whole[engine.boxes.get(key, ())])
    return engine


def _fill(job: Job, engine: Engine) -> None:
    weights, parameters = engine.weights(), all_parameters(job.run, job.spec)
    given = job.spec.parameters() if job.base else {}
    new = {name: part for name, part in parameters.items() if name in weights and name not in given}
    for name, whole in chain(
        job.base.fitted(given) if job.base else (), initial_weights(job.spec, new, job.run.seed, job.run.init)
    ):
        if name in weights:
            weights[name].copy_(whole[engine.boxes.get(name, ())])
