"""`--nproc`: the same command again in several processes, started by the code that torchrun uses."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from lehr.config import Run
from lehr.distributed.team import launched_processes, require_distributed
from lehr.errors import Failure, Refusal
from lehr.signals import handling_signals

SWEEP_BEGAN = "LEHR_SWEEP_BEGAN"  # so that one `time_limit` spans all of its runs


class Launched(Exception):
    """The command has run in other processes, which have said all there is to say."""

    def __init__(self, status: int) -> None:
        self.status = status


def usual_processes(run: Run) -> int | None:
    """One for each GPU, unless `parallel` leaves no axis open and takes fewer. None without GPUs to count."""
    if run.device not in (None, "cuda"):
        return None
    import torch.distributed

    from lehr.hardware import gpu_count

    if (
        (gpus := gpu_count()) < 2
        or not torch.distributed.is_available()
        or not torch.distributed.is_nccl_available()
    ):
        return None
    is_closed = run.parallel and run.parallel.shard and run.parallel.replicate
    return min(gpus, run.mesh.size) if is_closed else gpus


def launch_time() -> float:
    """When the user's command began: this process, its launcher (torchrun or `--nproc`), or its sweep."""
    import psutil

    if began := os.environ.get(SWEEP_BEGAN):
        return float(began)
    process = psutil.Process()
    return ((process.parent() if "TORCHELASTIC_RUN_ID" in os.environ else None) or process).create_time()


def start_processes(run: Run, asked: int | None, words: list[str]) -> None:
    """Returns only where this process is itself to train."""
    if "WORLD_SIZE" in os.environ and "RANK" in os.environ:
        if asked and asked != int(os.environ.get("LOCAL_WORLD_SIZE", launched_processes())):
            raise Refusal("A launcher has started the processes already. Leave out --nproc.")
    elif (count := asked or usual_processes(run) or 1) > 1:
        require_distributed()
        raise Launched(_run_in_processes(count, words, Path(run.output or "")))


def _run_in_processes(count: int, words: list[str], output: Path) -> int:
    passed_on: set[int] = set()
    logging.disable(logging.ERROR)  # of the launcher's own doings
    try:
        with _started(count, words) as processes, _passing_signals(processes.pids(), passed_on):
            result = processes.wait(period=0.05)
    finally:
        logging.disable(logging.NOTSET)
    statuses = {rank: failure.exitcode for rank, failure in result.failures.items()}
    if -statuses.get(0, 0) in passed_on:  # it came before Python could listen
        raise KeyboardInterrupt
    told = [status for status in statuses.values() if status > 0]
    for rank, status in statuses.items():
        if status < 0 and not (told and status == -signal.SIGTERM):  # with which the launcher ends the rest
            _mark_failed(output)
            hint = ", which often means that memory ran out" if status == -signal.SIGKILL else ""
            raise Failure(
                f"Process {rank} was killed by {signal.Signals(-status).name}{hint}. "
                "Run the same command again to carry on from the last checkpoint."
            )
    return told[0] if told else 0


@contextmanager
def _started(count: int, words: list[str]) -> Iterator[Any]:
    """The store is this process's, so the others notice at once when it is killed."""
    from torch.distributed.elastic import multiprocessing as elastic

    from lehr.distributed.connections import open_store
    from lehr.hardware import core_count

    store = open_store("127.0.0.1", 0, serves=True)
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, core_count() // count))),
        "TORCHELASTIC_RUN_ID": "lehr",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    arguments = dict.fromkeys(range(count), ("-P", "-m", "lehr", *words))
    environments = {rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)}
    numbers = (getattr(signal, name, None) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"))
    handlers = {number: signal.getsignal(number) for number in numbers if number}
    with tempfile.TemporaryDirectory() as logs:
        processes = elastic.start_processes(
            "lehr", sys.executable, arguments, environments, elastic.DefaultLogsSpecs(logs)
        )
        for number, handler in handlers.items():  # torch's would kill a save after 30 s
            signal.signal(number, handler)
        yield processes


@contextmanager
def _passing_signals(pids: dict[int, int], passed_on: set[int]) -> Iterator[None]:
    """The processes are in sessions of their own, which the terminal's keys do not reach."""

    def send(number: int, *ranks: int) -> None:
        if os.name != "posix":  # a Windows console tells all its processes
            return
        for rank in ranks:
            with suppress(ProcessLookupError):
                os.kill(pids[rank], number)

    def stop(number: int, frame: FrameType | None) -> None:
        passed_on.add(number)
        send(number, 0)

    def suspend(number: int, frame: FrameType | None) -> None:
        send(signal.SIGSTOP, *pids)
        os.kill(os.getpid(), signal.SIGSTOP)
        send(signal.SIGCONT, *pids)

    with handling_signals(stop), handling_signals(suspend, [signal.SIGTSTP] if os.name == "posix" else []):
        yield


def _mark_failed(output: Path) -> None:
    """Where the process that keeps status.json is the one that died."""
    from lehr.checkpoint.folder import RunFolder

    if (status := (folder := RunFolder(output)).status()).get("state") == "running":
        with suppress(Refusal, OSError), folder.locked():
            folder.write_status("failed", **{key: status[key] for key in status if key != "state"})
