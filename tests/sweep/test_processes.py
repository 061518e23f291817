"""Sweeps with real processes: side by side, on several devices, stopped and killed."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.matrix import IS_FULL, in_full_matrix
from tests.support.processes import wait_for
from tests.support.ranks import needs_ranks
from tests.support.sweeps import Sweeps

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="sends signals")]
in_matrix = pytest.mark.skipif(not IS_FULL, reason="runs with FULL_MATRIX=1")

# While the file `hold` exists, a run stays in its sixth step until a signal comes.
HOLDING = """
import os, signal
import torch

class Held(torch.optim.SGD):
    def step(self, closure=None):
        self.calls = getattr(self, "calls", 0) + 1
        if self.calls == 6 and os.path.exists("hold"):
            reader, writer = os.pipe()
            os.set_blocking(writer, False)
            signal.set_wakeup_fd(writer)
            open(f"held-{os.getpid()}", "w").close()
            os.read(reader, 1)
        return super().step(closure)
"""
WORDS = ("sweep", "run.yaml", "lr=1e-3,3e-3", "optimizer=held", "--plugin", "plugin.py", "--json")


def start_held(space, *options, runs=1):
    """The sweep, and the processes of its runs."""
    Path("plugin.py").write_text(HOLDING)
    Path("hold").touch()
    process = space.start(*WORDS, *options)
    wait_for(lambda: len(list(Path().glob("held-*"))) == runs, process)
    Path("hold").unlink()
    return process, [psutil.Process(int(path.name.removeprefix("held-"))) for path in Path().glob("held-*")]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_goes_on(space, monkeypatch):
    assert Sweeps(space, monkeypatch)(*WORDS[2:])["state"] == "finished"
    space.train("lr=1e-3", "optimizer=held", "--plugin", "plugin.py")
    space.assert_same_run("out", "out-sweep/lr=1e-3")


@pytest.mark.parametrize("number", [signal.SIGTERM, in_full_matrix(signal.SIGINT)])
def test_a_signal_saves_the_run_and_starts_no_other(space, monkeypatch, number):
    process, _ = start_held(space)
    assert "Another process is training" in space.lehr(*WORDS, expect=2).err
    process.send_signal(number)
    result = json.loads(process.communicate(timeout=300)[0])
    assert process.returncode == 75 and result["interrupted_by"] == number.name
    assert [(run["state"], run["step"]) for run in result["runs"]] == [("stopped", 6), ("waiting", 0)]
    assert_goes_on(space, monkeypatch)


@in_matrix
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_killed_sweep_leaves_no_run_training(space, monkeypatch, jobs):
    process, runs = start_held(space, "--jobs", jobs, runs=jobs)
    process.kill()
    process.communicate(timeout=300)
    wait_for(lambda: all(map(is_gone, runs)))
    assert space.status("out-sweep/lr=1e-3")["state"] == "stopped"
    assert_goes_on(space, monkeypatch)


@in_matrix
def test_a_killed_run_fails_alone(space, monkeypatch):
    process, (run,) = start_held(space)
    run.kill()
    finished, failed = json.loads(process.communicate(timeout=300)[0])["runs"]
    assert process.returncode == 1 and finished["rank"] == 1 and "killed by SIGKILL" in failed["reason"]
    assert_goes_on(space, monkeypatch)


@in_matrix
def test_a_check_in_another_process_refuses_as_well(space):
    result = space.process("sweep", "run.yaml", "model.heads=4,5", "--jobs", 2, expect=2)
    assert "lehr: With model.heads=5: " in result.err and not Path("out-sweep").exists()


@needs_ranks
@in_matrix
def test_runs_on_several_devices_are_those_of_train(space):
    space.process("sweep", "run.yaml", "seed=1", "--nproc", 2)
    space.process("train", "run.yaml", "seed=1", "--nproc", 2)
    assert space.status("out-sweep/seed=1")["world_size"] == 2
    space.assert_same_run("out", "out-sweep/seed=1")
