"""A user's reward called in this process, where it shares all with the program that has passed it."""

import signal
import threading
import time
import traceback
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from types import FrameType

from lehr.rewards import calls
from lehr.rewards.calls import Call, Function, Outcome, Outcomes, hung, outcome_of, place_in

AGAIN_SECONDS = 0.05  # for a reward that catches everything


def has_alarm() -> bool:
    return hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()


class _TimedOut(BaseException):
    """No `except Exception` catches it."""


class WithAlarm:
    """A signal interrupts Python code, waits, and C code that looks for signals, as `re` does."""

    def __init__(self, function: Function, seconds: float) -> None:
        self._function = function
        self._seconds = seconds
        self._stuck_at: str | None = None

    def outcomes(self, calls: Sequence[Call]) -> Outcomes:
        began = time.monotonic()
        handler = signal.getsignal(signal.SIGALRM)
        delay, interval = signal.setitimer(signal.ITIMER_REAL, 0)  # the program's own
        try:
            yield from map(self._outcome, calls)
        finally:
            signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
            if delay:
                signal.setitimer(signal.ITIMER_REAL, max(1e-6, began + delay - time.monotonic()), interval)

    def close(self) -> None:
        """It holds nothing."""

    def _outcome(self, call: Call) -> Outcome:
        self._stuck_at = None
        signal.signal(signal.SIGALRM, self._interrupt)  # each time, as a reward may set its own
        signal.setitimer(signal.ITIMER_REAL, self._seconds, AGAIN_SECONDS)
        try:
            outcome = outcome_of(self._function, call)
        except _TimedOut:
            outcome = ""
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        return outcome if self._stuck_at is None else hung(self._seconds, self._stuck_at)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        frames = [(each.filename, each.lineno or 0) for each in traceback.extract_stack(frame)]
        entries = [index for index, (file, _) in enumerate(frames) if file == calls.__file__]
        if entries:  # else the call is over
            self._stuck_at = self._stuck_at or place_in(frames[entries[0] + 1 :])
            raise _TimedOut


class InThread:
    """The last resort. A call that hangs is left behind, and C code that holds the GIL stops all else."""

    def __init__(self, function: Function, seconds: float) -> None:
        self._function = function
        self._seconds = seconds

    def outcomes(self, calls: Sequence[Call]) -> Outcomes:
        for call in calls:
            done: SimpleQueue[Outcome] = SimpleQueue()
            threading.Thread(target=self._call, args=(call, done), name="lehr-reward", daemon=True).start()
            try:
                yield done.get(timeout=self._seconds)
            except Empty:
                yield hung(self._seconds)

    def close(self) -> None:
        """It holds nothing that can be ended."""

    def _call(self, call: Call, done: SimpleQueue[Outcome]) -> None:
        done.put(outcome_of(self._function, call))
