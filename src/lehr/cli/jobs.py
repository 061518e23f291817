"""A sweep's runs, each as `lehr train` in a process of its own, so that none can change or end another."""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import IO

from lehr.cli.launch import SWEEP_BEGAN, launch_time
from lehr.errors import FAILED, STOPPED, Refusal
from lehr.hardware import core_count, gpu_count
from lehr.signals import handling_signals
from lehr.sweep import logs
from lehr.sweep.folder import Member
from lehr.training.stopping import MIN_PREPARATION_SECONDS

POLL_SECONDS = 0.1

Slot = Mapping[str, str]  # the variables that give a job its share of the machine


@dataclass(frozen=True)
class Running:
    member: Member
    slot: Slot
    process: subprocess.Popen[bytes]


@dataclass
class Ending:
    stopped_by: str | None = None  # a signal's name, or "time_limit"
    has_left_some: bool = False  # that it did not start
    failures: dict[str, str] = field(default_factory=dict)  # the reasons, by the runs' names


class Watcher:
    def on_start(self, member: Member) -> None: ...

    def on_wait(self, running: Sequence[Member], is_stopping: bool) -> None: ...

    def on_end(self, member: Member, failure: str | None) -> None: ...


def slots_for(jobs: int, processes: int | None, uses_gpus: bool) -> list[Slot]:
    """They do not depend on how many runs are left, as a run's rounding depends on its threads."""
    if jobs == 1:
        return [{}]
    each = (gpu_count() // jobs if uses_gpus else 1) if processes is None else processes
    threads = max(1, core_count() // (jobs * max(1, each)))
    shared = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}
    if not uses_gpus:
        return [shared for _ in range(jobs)]
    if not 0 < jobs * each <= gpu_count():
        raise Refusal(
            f"--jobs {jobs} needs {jobs * max(1, each)} GPUs, and there are {gpu_count()}. "
            "Lower it, or use `device=cpu`."
        )
    variable = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    visible = os.environ.get(variable, ",".join(map(str, range(gpu_count())))).split(",")
    return [shared | {variable: ",".join(visible[job * each : (job + 1) * each])} for job in range(jobs)]


def start(
    words: Sequence[str], slot: Slot, output: IO[bytes] | int, errors: int | None = subprocess.STDOUT
) -> subprocess.Popen[bytes]:
    """Closing its `stdin` stops it."""
    environment = {**os.environ, **slot, SWEEP_BEGAN: str(launch_time()), "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, "-P", "-m", "lehr.cli.tethered", *words]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=errors, env=environment)


def release(process: subprocess.Popen[bytes]) -> None:
    if process.stdin:
        process.stdin.close()


def train_all(
    members: Sequence[Member],
    words_for: Callable[[Member], list[str]],
    slots: Sequence[Slot],
    watcher: Watcher,
) -> Ending:
    """Returns once no process is left. After a signal, those that run save and stop, and no other starts."""
    ending = Ending()
    waiting = deque(members)
    free = list(slots)
    running: list[Running] = []

    def hear(number: int, frame: FrameType | None) -> None:
        ending.stopped_by = ending.stopped_by or signal.Signals(number).name

    with handling_signals(hear):
        try:
            while running or (waiting and not ending.stopped_by):
                if free and waiting and not ending.stopped_by:
                    if len(waiting) < len(members) and _is_too_late(waiting[0]):
                        ending.stopped_by = "time_limit"
                        continue
                    member = waiting.popleft()
                    running.append(_launch(member, words_for(member), free.pop(0)))
                    watcher.on_start(member)
                    continue
                for each in [each for each in running if each.process.poll() is not None]:
                    running.remove(each)
                    free.append(each.slot)
                    _note_end(each, ending)
                    watcher.on_end(each.member, ending.failures.get(each.member.name))
                if ending.stopped_by not in (None, "time_limit"):  # which each run minds by itself
                    for each in running:
                        release(each.process)
                if running:
                    watcher.on_wait([each.member for each in running], bool(ending.stopped_by))
                    time.sleep(POLL_SECONDS)
        finally:
            for each in running:
                release(each.process)
            for each in running:
                each.process.wait()
    ending.has_left_some = bool(waiting)
    return ending


def _launch(member: Member, words: list[str], slot: Slot) -> Running:
    with logs.open_log(member, words) as file:
        return Running(member, slot, start(words, slot, file))


def _is_too_late(member: Member) -> bool:
    """A launch prepares for some seconds, whatever its limit."""
    limit = member.run.time_limit
    return limit is not None and time.time() + MIN_PREPARATION_SECONDS > launch_time() + limit.seconds


def _note_end(ended: Running, ending: Ending) -> None:
    release(ended.process)
    status = ended.process.returncode
    if status == STOPPED and ended.member.run.time_limit:
        ending.stopped_by = ending.stopped_by or "time_limit"
    if status in (0, STOPPED) or (ending.stopped_by and status != FAILED):  # stopped before it could listen
        return
    if status < 0:
        hint = ", which often means that memory ran out" if status == -signal.SIGKILL else ""
        reason = f"It was killed by {signal.Signals(-status).name}{hint}."
    else:
        reason = logs.last_words(ended.member) or f"It ended with the status {status}."
    ending.failures[ended.member.name] = reason
