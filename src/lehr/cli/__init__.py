"""Arguments in, exit status out. A command imports what it needs only once its arguments are sound."""

import io
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout, suppress

from lehr.cli.arguments import parse
from lehr.errors import Failure, Refusal
from lehr.signals import handling_signals
from lehr.text import printable

REFUSED, FAILED, STOPPED = 2, 1, 75


class _Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message, is_notice = record.getMessage(), record.levelno >= logging.WARNING
        if message in self._shown:  # a command may read its input twice
            return
        self._shown |= {message} if is_notice else set()
        with suppress(OSError):
            print("Note: " * is_notice + printable(message), file=sys.stderr, flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    arguments = parse(argv)
    log, notices = logging.getLogger("lehr"), _Notices()
    log.setLevel(logging.INFO)
    log.addHandler(notices)
    try:
        from lehr.cli import commands

        output = redirect_stdout(sys.stderr) if arguments.json else nullcontext()
        with handling_signals(signal.default_int_handler), output:
            result = getattr(commands, arguments.command)(arguments)
        if arguments.json:
            print(json.dumps(result), flush=True)
        return STOPPED if result.get("interrupted_by") else 0
    except (Refusal, Failure) as error:
        place = f"{error.key}: " if isinstance(error, Refusal) and error.key else ""
        print(f"lehr: {printable(place + str(error))}", file=sys.stderr)
        return REFUSED if isinstance(error, Refusal) else FAILED
    except KeyboardInterrupt:
        print("lehr: stopped. Run the same command to carry on from what was saved.", file=sys.stderr)
        return STOPPED
    except BrokenPipeError:  # as under `| head`
        return FAILED
    finally:
        log.removeHandler(notices)
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:  # nobody reads it any more, and Python would fail on it again at exit
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
