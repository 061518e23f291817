"""A phase's teacher on this rank's device. It is verified again, as the phase may begin days later."""

from lehr.config.plan import PlannedPhase
from lehr.config.run import Kernels
from lehr.config.teachers import teacher_types
from lehr.engine.engine import Engine
from lehr.errors import Refusal
from lehr.formats.holding import Holding
from lehr.formats.teacher import TeacherWeights
from lehr.hardware import release_freed_memory
from lehr.history.edits import name_before_edits
from lehr.model.prefixes import can_share_prefixes
from lehr.objectives.teacher import Teacher
from lehr.plugins import Plugins
from lehr.resolve.job import Job
from lehr.resolve.teachers import names_phase, open_teacher
from lehr.values import decided


def load_teacher(job: Job, engine: Engine, phase: PlannedPhase, plugins: Plugins) -> Teacher:
    settings = job.setup.objectives[phase.name]
    place = decided(settings.teacher)
    is_own = names_phase(job.run, place)
    saved = open_teacher(_export_of(job, place) if is_own else place, plugins)
    execution = engine.execution
    weights = TeacherWeights(saved.reader)
    frozen = teacher_types(saved.spec.parameters(), settings, execution.precision)
    model = saved.load(str(engine.device), Holding(frozen, weights.lora, weights))
    if not is_own and weights.identity() != job.record.teachers[name_before_edits(phase.name)]:
        raise Refusal(
            f"The teacher {place} is not the one that this launch began with. Bring that back, on every "
            "node, and run the same command again."
        )
    release_freed_memory()
    model.kernels = Kernels(cpu=execution.kernels.cpu)  # the others were tried on the student's layers alone
    shares_prefixes = execution.kernels.prefixes == "shared" and can_share_prefixes(saved.spec, phase.seq_len)
    return Teacher(model, execution.dtype, shares_prefixes)


def _export_of(job: Job, phase: str) -> str:
    """An edit may have cut it into several."""
    last = [name for name in job.run.phase_names if name_before_edits(name) == phase][-1]
    path = job.folder.phases / last
    if damage := job.folder.sealed_model(path).damage():
        raise Refusal(f"The teacher {path} is not as it was written: {damage}. Bring it back.")
    return str(path)
