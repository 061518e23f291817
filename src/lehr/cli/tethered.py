"""`python -m lehr.cli.tethered COMMAND`: the command, which gets a SIGTERM once its standard input closes.

So a sweep stops its runs on any platform, and a sweep that is killed leaves none of them training.
"""

import os
import signal
import sys
import threading

from lehr.cli import main


def _stop_at_end_of(descriptor: int) -> None:
    os.read(descriptor, 1)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    # On Windows, whatever else touched the pipe would wait for the thread's read.
    tether = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_stop_at_end_of, args=(tether,), daemon=True).start()
    status = main()
    exec("")  # as in lehr/__main__.py
    sys.exit(status)
