"""The signals that ask a run to stop, as far as the platform has them."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGBREAK")


def stop_signals() -> list[int]:
    """Only the main thread can listen; in any other there are none."""
    if threading.current_thread() is not threading.main_thread():
        return []
    numbers = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)  # a lost terminal, unless under nohup
    return numbers


@contextmanager
def handling_signals(
    handler: Callable[[int, FrameType | None], None], numbers: list[int] | None = None
) -> Iterator[None]:
    if numbers is None:
        numbers = stop_signals()
    earlier = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous)
