"""The layout that a launch asks for, beside the one that its run folder has."""

import logging

from lehr.checkpoint.record import Record
from lehr.config import Run
from lehr.config.mesh import Mesh, Parallel
from lehr.config.paths import is_run_folder

log = logging.getLogger(__name__)


def wanted(run: Run, devices: int, record: Record | None) -> Parallel | None:
    """A run folder's own run.yaml names the layout of its last launch, which binds no later one."""
    document, parallel = run.document, run.parallel
    if parallel and parallel.adapt and not (parallel.is_left_open or parallel.over(devices)):
        adapted, named = parallel.adapted(devices), run.mesh.size
        outcome = "accumulating" if devices < named else "sharing it out"
        log.warning(
            f"The layout names {named} device{'s' * (named > 1)}, and this launch has {devices}. "
            f"The same global batch is trained by {outcome}{f', as {Mesh.of(adapted)}' * (devices > 1)}."
        )
        return adapted
    is_folders = document.path and is_run_folder(document.path.parent)
    if not (is_folders and parallel and record and record.run.parallel) or parallel.over(devices):
        return parallel
    own: dict = {
        key: value
        for key, value in vars(parallel).items()
        if key in ("timeout", "heartbeat")
        or value != getattr(record.run.parallel, key)
        or document.origin(("parallel", key)).label == "command line"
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
