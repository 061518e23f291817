"""A team of several processes. Hosts talk over gloo, so that no word between them waits for a GPU."""

import atexit
import copy
import os
import socket
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from lehr.config.mesh import HEARTBEAT, TIMEOUT, Parallel
from lehr.distributed.connections import allow_connections, open_store
from lehr.distributed.team import Team, launched_processes
from lehr.distributed.watchdog import Watchdog, is_lost_contact, lost_contact
from lehr.errors import Failure, Refusal
from lehr.hardware import gpu_count
from lehr.kernels.trials import first_line

T = TypeVar("T")

ENDLESS = timedelta(days=30)  # the watchdog, and not a timeout, ends a wait for a process that is gone
VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class _Shares(NamedTuple):
    """What the others hear from the first process in place of its result, while it wants their help."""

    works: Sequence[Callable[[], Any]]


@cache
def joined() -> "ProcessTeam":
    """In the process group that the caller's program has made, or else in a new one."""
    missing = [name for name in VARIABLES if name not in os.environ]
    if missing and not dist.is_initialized():
        raise Refusal(f"WORLD_SIZE is set, but {missing[0]} is not. Start lehr with torchrun or `--nproc`.")
    if sys.platform == "linux" and not gpu_count() and os.sched_getscheduler(0) == os.SCHED_OTHER:
        # Else gloo's threads, on waking, push the one aside whose lock they then spin on: 2 ms a message.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    allow_connections(launched_processes())
    try:
        return ProcessTeam(_gloo_group() if dist.is_initialized() else _first_group())
    except (RuntimeError, TypeError, ValueError) as error:
        raise Failure(
            f"The processes did not find each other ({first_line(error)}). Check MASTER_ADDR "
            "and MASTER_PORT, and name the network interface between the nodes in GLOO_SOCKET_IFNAME."
        ) from None


def _first_group() -> dist.ProcessGroup:
    rank = int(os.environ["RANK"])
    size = launched_processes()
    timeout = timedelta(seconds=TIMEOUT.seconds)
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    shared = open_store(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), serves, timeout)
    store = _of_this_launch(shared, rank, size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    atexit.register(_leave_group)
    return cast(dist.ProcessGroup, dist.group.WORLD)


def _gloo_group() -> dist.ProcessGroup:
    return dist.new_group(backend="gloo", timeout=timedelta(seconds=TIMEOUT.seconds))


def _leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _of_this_launch(store: dist.Store, rank: int, size: int) -> dist.Store:
    """torchrun keeps its store over restarts, with the dead processes' addresses and their error in it."""
    if rank:
        launch = store.get(f"lehr/answer/{store.add('lehr/question', 1)}").decode()
        store.add(f"{launch}/arrived", 1)
        return dist.PrefixStore(launch, store)
    launch = f"lehr/{uuid.uuid4().hex}"
    answered = 0
    deadline = time.monotonic() + TIMEOUT.seconds
    while (arrived := store.add(f"{launch}/arrived", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise RuntimeError(f"only {arrived + 1} of {size} came within {TIMEOUT}")
        asked = store.add("lehr/question", 0)
        while answered < asked:
            answered += 1
            store.set(f"lehr/answer/{answered}", launch)
        time.sleep(0.01)
    return dist.PrefixStore(launch, store)


class ProcessTeam(Team):
    """A group costs a socket for every other process, so a thread has one, and each call its own timeout."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._group = group
        self._timeout = ENDLESS  # of a wait within a step
        self._for_thread: ProcessTeam | None = None
        hosts = self.all_gather(socket.gethostname())
        self.local_rank = int(os.environ.get("LOCAL_RANK", hosts[: self.rank].count(hosts[self.rank])))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1 + max(self.all_gather(self.local_rank))))
        if "OMP_NUM_THREADS" not in os.environ:  # else each would take all cores of its node
            cores = psutil.cpu_count(logical=False) or 1
            torch.set_num_threads(max(1, min(torch.get_num_threads(), cores // self.local_size)))
        store = dist.distributed_c10d._get_default_store()
        own = store.clone()  # type: ignore[attr-defined]  # a connection serves one thread at a time
        self._watchdog = Watchdog(own, self.rank, self.size, self.local_rank)

    def run_on_first(self, work: Callable[[], T]) -> T:
        with self.reporting():
            try:
                outcome: Any = work() if self.is_first else None
            except Refusal as refusal:
                outcome = refusal
            while isinstance(outcome := self.broadcast(outcome), _Shares):
                self.all_gather(outcome.works[self.rank]())
        if isinstance(outcome, Refusal):
            raise outcome
        return outcome

    def share_out(self, works: Sequence[Callable[[], T]]) -> list[T]:
        self.broadcast(_Shares(works))
        return self.all_gather(works[0]())

    def broadcast(self, value: T) -> T:
        self._meet()
        values = [value]
        dist.broadcast_object_list(values, 0, self._group)
        return value if self.is_first else values[0]

    def all_gather(self, value: T) -> list[T]:
        self._meet()
        values = [value] * self.size
        dist.all_gather_object(values, value, self._group)
        return values

    def all_reduce_sum(self, count: int) -> int:
        return self._reduced(count, dist.ReduceOp.SUM)

    def all_reduce_max(self, count: int) -> int:
        return self._reduced(count, dist.ReduceOp.MAX)

    def exchange(self, sent: Mapping[int, Tensor], into: Mapping[int, Tensor]) -> None:
        """Not as an all-to-all, which would need a copy of everything in one buffer on either side."""

        def travelling(tensors: Mapping[int, Tensor]) -> list[tuple[int, Tensor]]:
            return [(rank, x) for rank, x in tensors.items() if rank != self.rank and x.numel()]

        outgoing = {rank: x.cpu().contiguous() for rank, x in travelling(sent)}
        incoming = {rank: _room_for(x) for rank, x in travelling(into)}
        transfers = [dist.P2POp(dist.irecv, x, rank, self._group) for rank, x in incoming.items()]
        transfers += [dist.P2POp(dist.isend, x, rank, self._group) for rank, x in outgoing.items()]
        super().exchange(sent, into)
        for transfer in dist.batch_isend_irecv(transfers) if transfers else ():
            transfer.wait()
        for rank, x in incoming.items():
            into[rank].copy_(x)

    def send(self, tensor: Tensor) -> None:
        dist.send(tensor.cpu().contiguous(), 0, self._group)

    def receive(self, shape: tuple[int, ...], rank: int, kind: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=kind)
        dist.recv(tensor, rank, self._group)
        return tensor

    def for_thread(self) -> "ProcessTeam":
        if self._for_thread is None:
            self._for_thread = copy.copy(self)
            self._for_thread._group = _gloo_group()
        return self._for_thread

    def watch(self, limits: Parallel | None = None, on_abort: Callable[[bool], None] | None = None) -> None:
        heartbeat = limits.heartbeat if limits else None
        self._watchdog.watch((heartbeat or HEARTBEAT).seconds, on_abort)
        if limits is not None:
            self._timeout = timedelta(seconds=(limits.timeout or TIMEOUT).seconds)

    def stop_watching(self) -> None:
        self._meet()
        self._watchdog.rest()
        self._meet()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            shown = lost_contact(error) if is_lost_contact(error) else error
            self._watchdog.report(shown)
            if shown is error:
                raise
            raise shown from None

    def _meet(self) -> None:
        """Waits without a limit and in Python, where a signal is heard."""
        options = dist.BarrierOptions()
        options.timeout = ENDLESS
        options.device = torch.device("cpu")
        meeting = self._group.barrier(options)
        pause = 1e-4
        while not meeting.is_completed():
            pause = min(0.02, 1.3 * pause)
            time.sleep(pause)
        meeting.wait()

    def _reduced(self, count: int, operation: Any) -> int:
        tensor = torch.tensor(count)
        options = dist.AllreduceOptions()
        options.reduceOp = operation
        options.timeout = self._timeout
        self._group.allreduce([tensor], options).wait()
        return int(tensor)


def _room_for(tensor: Tensor) -> Tensor:
    """Itself, if gloo can write to it."""
    return (
        tensor if tensor.is_cpu and tensor.is_contiguous() else torch.empty(tensor.shape, dtype=tensor.dtype)
    )
