"""Runs `lehr train` again and again in forked children that are killed, until one gets through.

Forking from a process that has only imported torch makes a launch cost milliseconds. Usage:
`crashing.py calls` kills at the first, second, ... call that changes the disk, each time in a fresh
copy of the folder `start`, and resumes once; `crashing.py random` kills one run at seeded moments.
"""

import os
import random
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import tensorboardX  # noqa: F401, imported once for all children
import torch.fx.experimental.symbolic_shapes  # noqa: F401, likewise

import lehr.training.journal
from lehr.cli import main
from lehr.data import build


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def launch(output, prepare=lambda: None):
    """Whether the run finished."""
    if (child := os.fork()) == 0:
        prepare()
        os._exit(main(["train", "run.yaml", f"output={output}"]))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), status
    return status == 0


def die_at_call(number):
    left = [number]

    def counted(function):
        def call(*arguments, **keywords):
            left[0] -= 1
            return die() if left[0] == 0 else function(*arguments, **keywords)

        return call

    for name in ("fsync", "rename", "replace", "rmdir", "truncate"):
        setattr(os, name, counted(getattr(os, name)))


def die_soon(seconds, after_first_step):
    timer = threading.Timer(seconds, die)
    write = lehr.training.journal.Journal.write

    def starting(*arguments):
        lehr.training.journal.Journal.write = write
        timer.start()
        write(*arguments)

    if after_first_step:
        lehr.training.journal.Journal.write = starting
    else:
        timer.start()


def kill_at_every_call():
    for number in range(1, 1000):
        output = shutil.copytree("start", f"killed-{number}")
        if launch(output, lambda number=number: die_at_call(number)):
            return
        assert list(Path(output).glob("checkpoints/step-*")), "no checkpoint is left"
        assert launch(output)


def kill_at_random():
    rng, kills = random.Random(0), 0
    build.COMMIT_SECONDS, build.BATCH_CHARS = 0, 5000
    started = time.monotonic()
    os.environ["LEHR_CACHE"] = "cache-unbroken"
    assert launch("unbroken")
    # The moments scale with this machine's speed, so that a run takes about 100 kills on any.
    pause = (time.monotonic() - started) / 60
    os.environ["LEHR_CACHE"] = "cache-killed"
    while True:
        in_set_up = kills < 12 or rng.random() < 0.2
        seconds = rng.uniform(0, pause * (4 if in_set_up else 1.5))
        if launch("killed", lambda seconds=seconds, in_set_up=in_set_up: die_soon(seconds, not in_set_up)):
            break
        kills += 1
        assert kills < 1000
    print(f"kills: {kills}")


if __name__ == "__main__":
    {"calls": kill_at_every_call, "random": kill_at_random}[sys.argv[1]]()
