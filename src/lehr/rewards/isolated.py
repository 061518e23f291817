"""A user's reward called in a process of its own, which may hang or crash and leave this one whole."""

import json
import os
import re
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, cast

import cloudpickle

from lehr.rewards import calls as calling
from lehr.rewards.calls import Call, Function, Outcome, Outcomes, hung, place_in
from lehr.rewards.worker import READY

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from lehr.rewards.worker import serve; serve()"
)
_FRAME = re.compile(r'File "(.*)", line (\d+)')


class CannotIsolate(Exception):
    pass


class Isolated:
    def __init__(self, load: Callable[[], Function], seconds: float) -> None:
        """`load` gives the reward in the other process."""
        self._seconds = seconds
        self._greeting = _pickled((load, seconds))
        self._worker: _Worker | None = _Worker(self._greeting)

    def outcomes(self, calls: Sequence[Call]) -> Outcomes:
        done = 0
        try:
            while done < len(calls):
                worker = self._worker = self._worker or _Worker(self._greeting)
                worker.send(_pickled(list(calls[done:])))
                while self._worker and done < len(calls):
                    outcome = self._receive(worker)
                    done += 1
                    yield outcome
        finally:
            if done < len(calls):  # or its replies would be taken for those to later calls
                self.close()

    def close(self) -> None:
        if self._worker:
            self._worker.end()
        self._worker = None

    def _receive(self, worker: "_Worker") -> Outcome:
        line = worker.replies.readline()
        if line.endswith(b"\n") and not line.startswith(b"Timeout"):
            return json.loads(line)
        stacks = worker.replies.read().decode(errors="replace")
        status = worker.process.wait()
        self.close()
        if line:
            return hung(self._seconds, _stuck_at(stacks))
        return f"ended its process with {f'signal {-status}' if status < 0 else f'status {status}'}"


class _Worker:
    def __init__(self, greeting: bytes) -> None:
        command = [sys.executable, "-c", _START, json.dumps(list(map(str, sys.path)))]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self.end = weakref.finalize(self, _end, self.process, os.getpid())
        self.replies = cast(IO[bytes], self.process.stdout)
        self.send(greeting)
        reply = json.loads(self.replies.readline() or '"its process has ended at once"')
        if reply != READY:
            self.end()
            raise CannotIsolate(reply)

    def send(self, message: bytes) -> None:
        requests = cast(IO[bytes], self.process.stdin)
        with suppress(OSError):  # it has ended, as reading its reply will show
            requests.write(message)
            requests.flush()


def _pickled(value: object) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:  # whatever the objects that it holds may raise
        raise CannotIsolate(f"{type(error).__name__}: {error}") from None


def _end(process: "subprocess.Popen[bytes]", parent: int) -> None:
    """With the programs that the reward has started, where the platform has groups of processes."""
    if os.getpid() != parent:
        return
    with suppress(OSError), process:
        if hasattr(os, "killpg"):
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()


def _stuck_at(stacks: str) -> str:
    """From what `faulthandler` writes: each thread's frames, the innermost first."""
    for stack in stacks.split("Thread "):
        frames = [(file, int(line)) for file, line in reversed(_FRAME.findall(stack))]
        entries = [index for index, (file, _) in enumerate(frames) if file == calling.__file__]
        if entries:
            return place_in(frames[entries[0] + 1 :])
    return ""
