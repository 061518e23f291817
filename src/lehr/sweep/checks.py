"""Every run of a sweep is resolved as `lehr train` would, so that none is refused after others have trained.

This also prepares the data, once for all of them.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from lehr.checkpoint.record import Record
from lehr.config import Run
from lehr.errors import Refusal
from lehr.files import lack_of_disk
from lehr.history.edits import SCHEDULED
from lehr.history.past import PastChanged, changes
from lehr.resolve.inputs import Devices, Inputs
from lehr.resolve.job import Job
from lehr.resolve.resolver import resolve
from lehr.sweep.folder import Member
from lehr.sweep.measure import Measure
from lehr.text import shell_word
from lehr.training.summary import summarise

log = logging.getLogger(__name__)

START_SECONDS = 5  # for a process to import torch, build the model and export it


@dataclass(frozen=True)
class Checked:
    """What is known of a run before it starts. It is plain data, as another process may have found it."""

    step: int  # that it goes on from
    steps: int
    is_over: bool  # it has finished, or has diverged and would do so again
    measure: Measure
    parameters: int
    seconds: float  # that are left, by an estimate
    memory_share: float  # of its device's
    disk_bytes: int


def check_all(members: Sequence[Member], processes_for: Callable[[Run], int]) -> list[Checked]:
    checked = []
    noted: dict[str, list[str]] = defaultdict(list)
    for member in members:
        with _collecting_notices() as notices:
            checked.append(_check(member, processes_for(member.run)))
        for notice in dict.fromkeys(notices):
            noted[notice].append(member.label)
    for notice, labels in noted.items():
        others = f" and {len(labels) - 1} more" if labels[1:] else ""
        log.warning(notice if len(labels) == len(members) else f"{labels[0]}{others}: {notice}")
    needed = sum(each.disk_bytes for each in checked if not (each.step or each.is_over))
    if lack := lack_of_disk(members[0].folder.path.parent, needed):
        way_out = "Make room, lower `checkpoint.keep`, give fewer values, or choose another `output`."
        raise Refusal(f"The runs' checkpoints and models {lack} {way_out}")
    return checked


@contextmanager
def naming(label: str) -> Iterator[None]:
    """A refusal leaves here with the combination that it is about."""
    try:
        yield
    except Refusal as refusal:
        key = f"{refusal.key}: " if refusal.key else ""
        raise Refusal(f"With {label}: {key}{refusal}") from None


def _check(member: Member, processes: int) -> Checked:
    with naming(member.label):
        try:
            job = resolve(member.run, Inputs("train", Devices(processes, processes)))
        except PastChanged as changed:
            raise _edited(member, changed.setting, changed.change) from None
        before = member.folder.record() if job.step or member.has_given_up else None
        if before and job.step:
            _check_unspliced(member, before, job)
    summary = summarise(job)
    estimates = summary["estimates"]
    return Checked(
        step=job.step,
        steps=job.plan.steps,
        is_over=job.finished or bool(before and member.has_given_up and _is_same(before, job.record)),
        measure=Measure.of(job),
        parameters=summary["parameters"],
        seconds=START_SECONDS + estimates["seconds"],
        memory_share=estimates["memory_bytes"] / job.hardware.memory,
        disk_bytes=estimates["disk_bytes"],
    )


def _check_unspliced(member: Member, before: Record, job: Job) -> None:
    """`lehr train` would apply such an edit from here on, and the run would not be what its values say."""
    edits = changes(before.request, job.record.request)
    for key, change in edits.items():
        if key.partition(".")[0] in (*SCHEDULED, "skip_steps"):
            raise _edited(member, key, change)


def _edited(member: Member, key: str, change: str) -> Refusal:
    return Refusal(
        f"{change}, but {shell_word(member.folder.path)} has been trained the earlier way. Undo the edit, "
        "give the key both values to compare them, or choose another `output`.",
        key,
    )


def _is_same(before: Record, now: Record) -> bool:
    return not changes(before.asked, now.asked) and (before.data, before.plugins) == (now.data, now.plugins)


@contextmanager
def _collecting_notices() -> Iterator[list[str]]:
    """In place of showing them, as most would come once for each run."""
    notices: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            notices.append(record.getMessage())
        return record.levelno < logging.WARNING

    handlers = list(logging.getLogger("lehr").handlers)
    for handler in handlers:
        handler.addFilter(collect)
    try:
        yield notices
    finally:
        for handler in handlers:
            handler.removeFilter(collect)
