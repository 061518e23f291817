"""Arguments in, exit status out. A command imports what it needs only once its arguments are sound."""

import json
import logging
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from types import FrameType
from typing import TYPE_CHECKING

from lehr.cli.arguments import parse
from lehr.cli.streams import OutputLost, Stream, tolerant_streams
from lehr.errors import FAILED, REFUSED, STOPPED, Failure, Refusal, explained
from lehr.signals import handling_signals, stop_signals
from lehr.text import printable

if TYPE_CHECKING:
    from lehr.distributed.team import Team

__all__ = ["FAILED", "REFUSED", "STOPPED", "main"]

TRAINING_COMMANDS = ("train", "sweep", "anneal", "demo", "hermes")  # what they print is only a log


class _Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        is_notice = record.levelno >= logging.WARNING
        if message in self._shown:  # a command may read its input twice
            return
        if is_notice:
            self._shown.add(message)
        print(printable(f"Note: {message}" if is_notice else message), file=sys.stderr, flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    with tolerant_streams() as output:
        output.is_needed = True
        try:
            try:
                status = _main(argv, output)
            finally:  # also after --help
                output.flush()
        except OutputLost:
            status = FAILED
        if output.error and not isinstance(output.error, BrokenPipeError):  # which `| head` causes
            print(f"lehr: Cannot write to standard output: {output.error.strerror}.", file=sys.stderr)
        return status


def _main(argv: Sequence[str] | None, output: Stream) -> int:
    arguments = parse(argv)
    from lehr.cli.launch import Launched  # it brings the whole run file with it, which --help can do without

    output.is_needed = arguments.command not in TRAINING_COMMANDS
    arguments.words = list(sys.argv[1:] if argv is None else argv)
    log = logging.getLogger("lehr")
    notices = _Notices()
    log.setLevel(logging.INFO)
    log.addHandler(notices)
    try:
        return _run(arguments)
    except Launched as launch:
        return launch.status
    except (Refusal, Failure, KeyboardInterrupt) as error:
        status, message = explained(error)
        print(f"lehr: {printable(message)}", file=sys.stderr)
        return status
    finally:
        log.removeHandler(notices)


def _run(arguments: Namespace) -> int:
    from lehr.cli import commands
    from lehr.distributed.team import Team
    from lehr.plugins import Plugins

    heard = list[int]()
    numbers = stop_signals()
    team = _join(heard) if arguments.command in ("train", "anneal") else Team()
    with handling_signals(signal.default_int_handler, numbers), team.reporting():
        if heard:
            raise KeyboardInterrupt
        with redirect_stdout(sys.stderr) if arguments.json else nullcontext():
            arguments.plugins = Plugins.from_files(arguments.plugin)
            result = getattr(commands, arguments.command)(arguments)
        if arguments.json and team.is_first:
            print(json.dumps(result), flush=True)
        team.stop_watching()  # a launcher ends all processes when one leaves with another status than 0
    if result.get("interrupted_by"):
        return STOPPED
    return FAILED if result.get("state") == "failed" else 0


def _join(heard: list[int]) -> "Team":
    """A first signal waits until the others can be told of it."""
    from lehr.distributed.team import join_team

    def hear(number: int, frame: FrameType | None) -> None:
        heard.append(number)
        if len(heard) > 1:
            raise KeyboardInterrupt

    with handling_signals(hear):
        team = join_team()
        team.watch()
    if team.size > 1:  # after the command, a signal would only spoil the exit status
        for number in stop_signals():
            signal.signal(number, signal.SIG_IGN)
    return team
