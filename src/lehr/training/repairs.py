"""Puts right what is damaged in a run folder, from checkpoints and other copies. Old files are kept."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from lehr.checkpoint.checkpoint import Checkpoint
from lehr.checkpoint.folder import RunFolder
from lehr.checkpoint.record_file import lost_run_file
from lehr.checkpoint.seals import CARD, SealedFolder
from lehr.distributed.team import Team
from lehr.errors import Failure, Refusal
from lehr.files import explaining_write, move, writing_folder
from lehr.formats.base_place import present_place, recorded_place
from lehr.formats.hf_config import mismatch
from lehr.history.base import with_base_at
from lehr.resolve.job import Job
from lehr.saved import SavedModel
from lehr.training.giving_up import describe_runaway
from lehr.values import decided

log = logging.getLogger(__name__)

Repair = Callable[[], None]

CHANGING_FILES = (CARD, "config.json")  # of a model's settings, those that a longer run may write otherwise


def repair_finished(job: Job) -> None:
    """A folder that is whole is only read, so it need not be writable."""
    folder = job.folder
    repairs = list(_of_finished(job))
    if repairs:
        with folder.locked(), explaining_write(folder.path):
            for repair in repairs:
                repair()
    final = _final(job, job.step)
    for model in (*(folder.sealed_model(folder.phases / name) for name in job.run.phase_names), final):
        if edits := [name for name in model.edits() if name != CARD]:
            log.warning(
                f"{model.path} has edits of {', '.join(edits)}, which stay. "
                "To undo them, remove the files and run this again."
            )
    if final.path.exists() and not final.sealed_files:
        _check_weights(job)


def repair_unfinished(job: Job) -> None:
    """For a launch that holds the lock, and writes the record and the status anyway."""
    status = job.folder.status()
    if job.step and not status:
        log.warning(f"{job.folder.status_file} is missing or damaged, and is written again.")
    own = job.folder.sealed_tokenizer()
    if job.corpus.tokenizer and (not job.step or own.damage()):
        _write_tokenizer(job)
    elif job.corpus.tokenizer and not own.sealed_files:
        own.seal(own.needs)
    if status.get("state") == "finished" and status["step"] <= job.plan.steps and job.folder.final.exists():
        _final(job, status["step"]).seal_as_twin()
    for repair in _of_models(job):
        repair()


@contextmanager
def rewriting(folder: RunFolder, sealed: SealedFolder, team: Team | None = None) -> Iterator[None]:
    """Seals what is written meanwhile. A user's edit stays, unless lehr has something new for that file."""
    if damaged := [name for name in sealed.faults(team=team) if (sealed.path / name).exists()]:
        for name in damaged:
            folder.set_aside(sealed.path / name)
        log.warning(f"{sealed.path} is written again. Its {', '.join(damaged)} is kept in damaged/.")
    sealed.seal_as_twin()
    before = sealed.sealed_files
    edited = {name: folder.keep_edited(sealed.path / name) for name in sealed.edits()}
    with sealed.sealing(team):
        yield
    after = sealed.sealed_files
    for name, kept in edited.items():
        path = sealed.path / name
        if name not in CHANGING_FILES or before.get(name) == after.get(name):
            path.parent.mkdir(exist_ok=True)
            move(kept, path)
            with suppress(OSError):
                os.removedirs(kept.parent)  # as far as they are empty
            log.warning(f"{path} keeps your edits.")
        else:
            log.warning(f"{path} is written anew. It had edits, so it is kept as {kept}.")


def _final(job: Job, step: int) -> SealedFolder:
    """Of a run that finished at `step`."""
    return job.folder.sealed_model(job.folder.final, twin=job.folder.phases / job.plan.phase(step).name)


def _check_weights(job: Job) -> None:
    """An earlier lehr exported whatever a run ended with."""
    with suppress(Refusal):  # a config that has been edited for another program
        for name, tensor in SavedModel.open(str(job.folder.final), job.run.plugins).tensors():
            if runaway := describe_runaway({name: tensor}, job, Team()):
                raise Failure(
                    f"This run has diverged, and {job.folder.final} is no usable model: {runaway}. "
                    "Check `lr` and the `optimizer`, and train with another `output`."
                )


def _of_finished(job: Job) -> Iterator[Repair]:
    folder = job.folder
    if folder.record_json()[1] or lost_run_file(folder.path):
        yield partial(_write_record, folder)
    if job.record.base and (place := recorded_place(job.record)) != present_place(folder.record(), folder):
        yield partial(_write_base, folder, place)
    if folder.status().get("state") != "finished":
        yield partial(_write_status, job)
    if job.corpus.tokenizer and folder.sealed_tokenizer().damage():
        yield partial(_write_tokenizer, job)
    yield from _of_models(job)


def _write_record(folder: RunFolder) -> None:
    folder.write_record(folder.record())
    log.warning(f"{folder.record_file} and {folder.run_file.name} are written again.")


def _write_base(folder: RunFolder, place: str) -> None:
    folder.write_record(with_base_at(place, folder.record()))


def _write_status(job: Job) -> None:
    job.folder.write_status(
        "finished", job.step, world_size=job.run.mesh.size, steps=job.step, peak_memory={}
    )
    log.warning(f"{job.folder.status_file} is missing or damaged, and is written again.")


def _write_tokenizer(job: Job) -> None:
    own = job.folder.sealed_tokenizer()
    # Before the first checkpoint it may be another run's, which is no damage.
    with rewriting(job.folder, own) if job.step else own.sealing(), writing_folder(own.path) as path:
        job.tokenizer.save(path)


def _of_models(job: Job) -> Iterator[Repair]:
    """Of those that stay as they are. A phase's that is gone may have been removed to make room."""
    folder = job.folder
    models = [
        (folder.sealed_model(folder.phases / phase.name), phase.last_step)
        for phase in job.plan.phases
        if phase.last_step <= job.step
    ]
    if job.finished:
        last = models.pop()[0].path
        models.append((folder.sealed_model(last, twin=folder.final), job.step))
        models.append((_final(job, job.step), job.step))
    for model, step in models:
        is_wanted = model.path.exists() or (model.path == folder.final and model.twin and model.twin.exists())
        if is_wanted and (damage := model.damage(thorough=job.finished)):
            yield partial(_write_model, job, model, step, damage)


def _added_to(model: SealedFolder, folder: str, names: list[str]) -> set[str]:
    """What a user has put there, which may be large."""
    ours = {name.partition("/")[0] for name in model.sealed_files}
    return set(names) - ours if ours and Path(folder) == model.path else set()


def _readable(job: Job, checkpoint: Checkpoint) -> SavedModel | None:
    """Refuses a thin one whose base has gone or changed."""
    if checkpoint.damage():
        return None
    base = decided(job.run.model).base if checkpoint.is_thin else None
    saved = SavedModel.open(str(checkpoint.path), job.run.plugins, base)
    saved.reader.check_base()
    return saved


def _write_model(job: Job, model: SealedFolder, step: int, damage: str) -> None:
    folder = job.folder
    checkpoint = folder.checkpoint(step)
    twin = model.twin and folder.sealed_model(model.twin, twin=model.path)
    problem = f"{model.path} is damaged: {damage}." if model.path.exists() else f"{model.path} is gone."
    try:
        saved = _readable(job, checkpoint)
    except Refusal as lack:
        if model.path == folder.final and not (twin and not twin.damage()):
            raise Refusal(f"{problem} {lack}") from None
        saved = None
    if saved:
        log.warning(f"{problem} It is restored from {checkpoint.path}.")
        export = checkpoint.describe()[1].run.export
        with rewriting(folder, model):
            saved.export(model.path, "lehr" if mismatch(job.spec) else "hf", export.dtype, export.shard_bytes)
    elif twin and not twin.damage():
        log.warning(f"{problem} It is restored from {twin.path}.")
        with rewriting(folder, model), writing_folder(model.path) as path:
            shutil.copytree(twin.path, path, dirs_exist_ok=True, ignore=partial(_added_to, twin))
    elif model.path == folder.final:
        raise Failure(f"{problem} No copy is left. To train it again, choose another `output`.")
    else:
        lost = "checkpoint" if checkpoint.damage() else "base"
        log.warning(f"{problem} Its {lost} is gone, so it cannot be restored.")
