"""What a teacher adds to the memory of each device that has the student's head. It is whole on each."""

from typing import NamedTuple

from lehr.config import ModelSpec, Run
from lehr.config.frozen import BYTES_PER_WEIGHT
from lehr.config.objective import Objective
from lehr.config.teachers import lessons, teacher_types
from lehr.kernels.frozen_products import CPU_SLICE, GPU_SLICE
from lehr.spec.layer import Workload


class TeacherMemory(NamedTuple):
    weights: int = 0
    per_token: float = 0  # of a whole row, while one of its blocks is at work
    widened: int = 0  # of matrices that are held in another type than the products have


def teacher_memory(run: Run, device_kind: str) -> TeacherMemory:
    """Of the largest, as a phase's makes room for the next."""
    found = [
        _of(run, lesson.settings, spec, run.phases[lesson.place].seq_len or 1, device_kind)
        for lesson in lessons(run)
        if (spec := lesson.settings.teacher_spec)
    ]
    return max(found, default=TeacherMemory())


def _of(run: Run, settings: Objective, spec: ModelSpec, seq_len: int, device_kind: str) -> TeacherMemory:
    precision = run.product_type
    itemsize = int(BYTES_PER_WEIGHT[precision])
    parameters = spec.parameters()
    types = teacher_types(parameters, settings, precision)
    held = {name: types.get(name, "fp32") for name in parameters}
    workload = Workload(seq_len, itemsize, False, run.isolates, device_kind)
    most = 2 * (CPU_SLICE if device_kind == "cpu" else GPU_SLICE)
    widened = (min(part.size, most) for name, part in parameters.items() if held[name] != precision)
    return TeacherMemory(
        weights=int(sum(part.size * BYTES_PER_WEIGHT[held[name]] for name, part in parameters.items())),
        per_token=max(block.activation_bytes(spec.hidden_size, workload) for block in spec.cycle),
        widened=itemsize * max(widened, default=0),
    )
