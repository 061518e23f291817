"""The process in which a user's reward runs. It reads pickles from the trainer, and answers in lines of JSON.

It ends itself if a call takes too long: `faulthandler` keeps its clock in a thread that needs no GIL, on
every platform, and first writes where the call is stuck. So a trainer that is killed leaves nothing spinning.
"""

import faulthandler
import json
import os
import pickle
import signal
import sys
import time
from typing import IO

from lehr.errors import Refusal
from lehr.plugins import Plugins
from lehr.rewards.calls import Call, Function, Outcome, outcome_of
from lehr.signals import stop_signals

READY = "ready"
SLACK = 0.05  # of the timeout. Setting the clock takes longer than most calls, so it serves several.


def serve() -> None:
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "w", encoding="ascii", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the reward prints
    if hasattr(os, "register_at_fork"):  # or its children would keep the pipe open when it has ended
        os.register_at_fork(after_in_child=replies.close)
    for number in stop_signals():  # a scheduler sends them to every process, and the trainer ends its step
        signal.signal(number, lambda *_: None)
    try:
        load, seconds = pickle.load(requests)
        function = load()
    except Exception as error:
        print(json.dumps(f"{type(error).__name__}: {error}"), file=replies)
        return
    print(json.dumps(READY), file=replies)
    while requests.peek(1):
        _answer(function, pickle.load(requests), seconds, replies)


def from_file(file: str, name: str, digest: str) -> Function:
    plugin = Plugins.from_files([file]).find(name)
    if plugin.digest != digest:
        raise Refusal(f"{file} has changed since this command began")
    return plugin.code


def _answer(function: Function, calls: list[Call], seconds: float, replies: IO[str]) -> None:
    valid_until = 0.0
    for call in calls:
        if time.monotonic() > valid_until:
            faulthandler.dump_traceback_later(seconds * (1 + SLACK), exit=True, file=replies)
            valid_until = time.monotonic() + seconds * SLACK
        outcome: Outcome = outcome_of(function, call)
        sys.stdout.flush()
        replies.write(json.dumps(outcome) + "\n")
    faulthandler.cancel_dump_traceback_later()
