"""Ends this process when another has failed or fallen silent, whatever its main thread is waiting in.

The first error is kept in the launch's store. Its process shows it; the others end with its exit status and,
but for the first of each other node, in silence. Each process watches the heartbeat of the next. The first
process, in which the store may live, stays until all have read the error. Where the store itself is lost,
one process of each node says so.
"""

import atexit
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch.distributed as dist

from lehr.errors import STOPPED, Failure, explained
from lehr.kernels.trials import first_line
from lehr.signals import handling_signals
from lehr.text import printable

BEAT_SECONDS = 0.5
GRACE_SECONDS = 15  # for the failed process to end by itself
LINGER_SECONDS = 5  # for the others to read an error
_LOST = re.compile(r"gloo[/\\]|\bNCCL\b|Connection (closed|reset) by peer|Timed out waiting")


class LostContact(Failure):
    """What follows from a failure elsewhere, and may befall all processes at once."""


def is_lost_contact(error: BaseException | None) -> bool:
    if error is None or isinstance(error, Failure):
        return False
    said = isinstance(error, RuntimeError) and bool(_LOST.search(str(error)))
    return said or isinstance(error, dist.DistError) or is_lost_contact(error.__cause__)


def lost_contact(cause: BaseException | str) -> LostContact:
    while isinstance(cause, BaseException) and cause.__cause__:
        cause = cause.__cause__
    detail = re.sub(r"^\[.*?\] *", "", first_line(cause)) if isinstance(cause, Exception) else cause
    if said := re.search(r"(?s)NCCL.*Last error:\s*(\S.*)", str(cause)):
        return LostContact(
            f"NCCL failed: {said[1]:.300} NCCL_DEBUG=INFO tells more; check NCCL_SOCKET_IFNAME too."
        )
    return LostContact(
        f"Lost contact with another process ({detail}). Run the same command again to carry on from the last "
        "checkpoint. If it was only slow, raise `parallel.timeout` and `parallel.heartbeat`."
    )


class Watchdog:
    def __init__(self, store: dist.Store, rank: int, size: int, local_rank: int) -> None:
        self._store = store
        self._rank = rank
        self._next = (rank + 1) % size
        self._node = rank - local_rank
        self._size = size
        self._store_is_the_firsts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._first: dict[str, Any] | None = None  # the launch's first error, once it has been read
        self._limit: float | None = None  # of silence, in seconds; None while it rests
        self._on_abort: Callable[[bool], None] | None = None
        self._silence = 0.0
        self._own: dict[str, Any] | None = None  # the error that this process is showing
        self._ending = threading.RLock()
        self._closed = threading.Event()
        self._listener = threading.Thread(target=self._listen, name="lehr-listener", daemon=True)
        self._listener.start()
        threading.Thread(target=self._count, name="lehr-watchdog", daemon=True).start()
        atexit.register(self._close)

    def watch(self, limit: float, on_abort: Callable[[bool], None] | None) -> None:
        self._silence = 0.0
        self._limit = limit
        self._on_abort = on_abort

    def rest(self) -> None:
        self._limit = None

    def report(self, error: BaseException) -> None:
        """Returns only if this is the first error, and in the main thread, which goes on to show it."""
        # A launcher signals the rest when one has ended, which must not pass for an error of their own.
        with handling_signals(lambda number, frame: None):
            with self._ending:  # nor must one that the ending itself brings about
                pass
            if self._own is None:
                verdict = self._post(error)
                is_own = verdict["rank"] == self._rank
                if not is_own or threading.current_thread() is not threading.main_thread():
                    self._end(verdict, is_own)
                self._linger()
                with self._ending:
                    self._silence = 0.0
                    self._own = verdict

    def _close(self) -> None:
        """A thread that is inside torch when Python shuts down would abort the process."""
        self._closed.set()
        self._listener.join(GRACE_SECONDS)

    def _take_note(self, posted: bytes) -> dict[str, Any]:
        first = json.loads(posted)
        self._first = first
        self._store.set(f"lehr/told/{self._rank}", "")
        return first

    def _linger(self) -> None:
        """Else the others would see the store go, and end as if they had lost contact."""
        if self._rank == 0 and self._first and "TORCHELASTIC_RUN_ID" not in os.environ:
            keys = [f"lehr/told/{rank}" for rank in range(self._size)]
            deadline = time.monotonic() + LINGER_SECONDS
            with suppress(dist.DistError):
                while not self._store.check(keys) and time.monotonic() < deadline:
                    time.sleep(0.05)

    def _verdict(self, error: BaseException) -> dict[str, Any]:
        status, message = explained(error)
        return {"rank": self._rank, "node": self._node, "status": status, "message": message}

    def _verdict_without_store(self, error: BaseException) -> dict[str, Any]:
        """Lost contact is for the node's first process to tell, unless that one went with the store."""
        speaker = 1 if self._node == 0 and self._store_is_the_firsts else self._node
        verdict = self._verdict(error)
        if isinstance(error, LostContact):
            verdict["rank"] = speaker
        return verdict

    def _post(self, error: BaseException) -> dict[str, Any]:
        """Returns the first that was posted."""
        own = json.dumps(self._verdict(error))
        with suppress(dist.DistError):
            self._take_note(self._store.compare_set("lehr/failure", "", own))
        return self._first or self._verdict_without_store(error)

    def _listen(self) -> None:
        heard = None
        while self._own is None and not self._closed.is_set():
            try:
                self._store.add(f"lehr/beat/{self._rank}", 1)
                beats = self._store.add(f"lehr/beat/{self._next}", 0)
                if beats != heard:
                    heard = beats
                    self._silence = 0.0
                if self._limit and self._store.check(["lehr/failure"]):
                    self._take_note(self._store.get("lehr/failure"))
            except dist.DistError as error:
                if self._limit and not self._first:
                    self._end_unless_showing(self._verdict_without_store(lost_contact(error)))
                self._closed.set()
            if self._first and self._first["rank"] != self._rank:
                self._end(self._first)
            self._closed.wait(BEAT_SECONDS)

    def _count(self) -> None:
        """In a thread of its own, as a cut link leaves `_listen` waiting. A suspended job counts nothing."""
        while True:
            time.sleep(BEAT_SECONDS)
            self._silence += BEAT_SECONDS
            if self._own:
                if self._silence > GRACE_SECONDS:
                    self._end(self._own)
            elif self._limit and self._silence > self._limit:
                error = lost_contact(f"nothing was heard of process {self._next} for {self._limit:g} s")
                self._end_unless_showing(self._post_without_waiting(error))

    def _post_without_waiting(self, error: BaseException) -> dict[str, Any]:
        """The store may be what has fallen silent."""
        posted: list[dict[str, Any]] = []
        posting = threading.Thread(target=lambda: posted.append(self._post(error)), daemon=True)
        posting.start()
        posting.join(2)
        return posted[0] if posted else self._verdict_without_store(error)

    def _end_unless_showing(self, verdict: dict[str, Any]) -> None:
        """The main thread may have met the same trouble a moment before."""
        with self._ending:
            if self._own is None:
                self._end(verdict, is_own=verdict["rank"] == self._rank)

    def _end(self, verdict: dict[str, Any], is_own: bool = False) -> NoReturn:
        """No exception reaches a thread that waits for a collective, so the process ends from here."""
        self._ending.acquire()
        try:
            if self._on_abort:
                with suppress(OSError):
                    self._on_abort(verdict["status"] == STOPPED)
            if is_own or self._rank == self._node != verdict["node"]:
                origin = "" if is_own else f"process {verdict['rank']}: "
                print(f"lehr: {origin}{printable(verdict['message'])}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            self._linger()
            if not is_own:  # a launcher that sees this process end would cut off the one with the message
                time.sleep(1)
        finally:
            os._exit(verdict["status"])
