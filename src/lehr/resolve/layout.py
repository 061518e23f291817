"""The layout that a launch asks for, beside the one that its run folder has."""

import logging
from dataclasses import dataclass, replace

from lehr.checkpoint.record import Record
from lehr.config import ModelSpec, Run
from lehr.config.document import COMMAND_LINE
from lehr.config.mesh import Mesh, Parallel
from lehr.config.paths import is_run_folder
from lehr.errors import Refusal
from lehr.history.past import Past
from lehr.planning import layouts

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    parallel: Parallel | None  # None where lehr is to choose
    misfit: Refusal | None = None  # of the one that was asked for; it matters once there is a step to train


def choose_layout(run: Run, spec: ModelSpec, devices: int, past: Past | None) -> Layout:
    parallel = _wanted(run, devices, past.record if past else None)
    try:
        layouts.check(replace(run, parallel=parallel), spec, devices)
    except Refusal as misfit:
        return Layout(None, misfit)
    return Layout(parallel)


def _wanted(run: Run, devices: int, record: Record | None) -> Parallel | None:
    """A run folder's own run.yaml names the layout of its last launch, which binds no later one."""
    document = run.document
    parallel = run.parallel
    if parallel and parallel.adapt and not (parallel.is_left_open or parallel.over(devices)):
        adapted = parallel.adapted(devices)
        named = "1 device" if run.mesh.size == 1 else f"{run.mesh.size} devices"
        outcome = "accumulating" if devices < run.mesh.size else "sharing it out"
        if devices > 1:
            outcome += f", as {Mesh.of(adapted)}"
        log.warning(
            f"The layout names {named}, and this launch has {devices}. "
            f"The same global batch is trained by {outcome}."
        )
        return adapted
    is_folders = document.path is not None and is_run_folder(document.path.parent)
    if not (is_folders and parallel and record and record.run.parallel) or parallel.over(devices):
        return parallel
    own: dict = {
        key: value
        for key, value in vars(parallel).items()
        if key in ("timeout", "heartbeat")
        or value != getattr(record.run.parallel, key)
        or document.origin(("parallel", key)).label == COMMAND_LINE
    }
    return Parallel(**own) if any(own.values()) else None


def keeps(run: Run, devices: int, record: Record) -> bool:
    """Whether this launch has the layout of the one before."""
    if record.run.mesh.size != devices:
        return False
    if _is_open(run.parallel):
        return devices == 1 or _is_open(record.asked.parallel)
    return run.parallel is not None and run.parallel.over(devices) == record.run.mesh


def _is_open(parallel: Parallel | None) -> bool:
    return parallel is None or parallel.is_left_open
