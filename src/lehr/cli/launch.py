"""`--nproc`: the same command again in several processes, started by the code that torchrun uses."""

import logging
import os
import signal
import sys
import tempfile
from contextlib import suppress
from types import FrameType

from lehr.config import Run
from lehr.errors import FAILED, Failure, Refusal
from lehr.parallel.team import launched_processes, require_distributed
from lehr.signals import handling_signals


class Launched(Exception):
    """The command has run in other processes, which have said all there is to say."""

    def __init__(self, status: int) -> None:
        self.status = status


def usual_processes(run: Run) -> int | None:
    """One for each GPU, unless `parallel` leaves no axis open and takes fewer. None without GPUs to count."""
    if run.device not in (None, "cuda"):
        return None
    import torch.distributed

    from lehr.parallel.hardware import gpu_count

    if (
        (gpus := gpu_count()) < 2
        or not torch.distributed.is_available()
        or not torch.distributed.is_nccl_available()
    ):
        return None
    is_closed = run.parallel and run.parallel.shard and run.parallel.replicate
    return min(gpus, run.mesh.size) if is_closed else gpus


def launch_time() -> float:
    """When the user's command began: this process or, under torchrun and `--nproc`, its launcher."""
    import psutil

    process = psutil.Process()
    return ((process.parent() if "TORCHELASTIC_RUN_ID" in os.environ else None) or process).create_time()


def start_processes(run: Run, asked: int | None, words: list[str]) -> None:
    """Returns only where this process is itself to train."""
    if "WORLD_SIZE" in os.environ and "RANK" in os.environ:
        if asked and asked != int(os.environ.get("LOCAL_WORLD_SIZE", launched_processes())):
            raise Refusal("A launcher has started the processes already. Leave out --nproc.")
    elif (count := asked or usual_processes(run) or 1) > 1:
        require_distributed()
        raise Launched(_run_in_processes(count, words))


def _run_in_processes(count: int, words: list[str]) -> int:
    logging.disable(logging.ERROR)  # of the launcher's own doings
    try:
        from torch.distributed import TCPStore
        from torch.distributed.elastic import multiprocessing as elastic

        from lehr.parallel.hardware import core_count

        store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(store.port),
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, core_count() // count))),
            "TORCHELASTIC_RUN_ID": "lehr",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        with tempfile.TemporaryDirectory() as logs:
            processes = elastic.start_processes(
                "lehr",
                sys.executable,
                dict.fromkeys(range(count), ("-P", "-m", "lehr", *words)),
                {rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)},
                elastic.DefaultLogsSpecs(logs),
            )

            def pass_on(number: int, frame: FrameType | None) -> None:
                if os.name == "posix":  # a Windows console tells all its processes
                    with suppress(ProcessLookupError):
                        os.kill(processes.pids()[0], number)

            with handling_signals(pass_on):
                result = processes.wait(period=0.05)
    finally:
        logging.disable(logging.NOTSET)
    assert result
    statuses = {rank: failure.exitcode for rank, failure in result.failures.items()}
    for rank, status in statuses.items():
        if status < 0 and status != -signal.SIGTERM:  # with which the launcher ends the rest
            hint = ", which often means that memory ran out" * (-status == 9)
            raise Failure(
                f"Process {rank} was killed by {signal.Signals(-status).name}{hint}. "
                "Run the same command again to carry on from the last checkpoint."
            )
    return next((status for status in statuses.values() if status > 0), FAILED if statuses else 0)
