"""Kills, signals, damage, full disks and bad steps."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from lehr.checkpoint import checkpoint
from lehr.data import prepare
from lehr.engine.engine import Engine
from lehr.engine.scorer import Scorer
from lehr.objectives.head import Head
from lehr.training import exports, stopping
from tests.support.files import REPOSITORY
from tests.support.inputs import THREE_PHASES, sentences, write_jsonl
from tests.support.processes import wait_for
from tests.support.tensors import assert_same_tensors

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
forking = pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch")
ENDLESS = "phases.0.steps=100000"


def crash(mode):
    command = [sys.executable, str(REPOSITORY / "tests/support/crashing.py"), mode]
    result = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "damaged" not in result.stderr
    return result.stdout


@forking
@pytest.mark.slow
def test_a_kill_at_any_point_of_saving_and_finishing_loses_nothing(space):
    space.write(phases=[{"steps": 3, "seq_len": 32}], checkpoint={"every": 1, "keep": 1})
    space.train()
    space.train("output=start", "--stop-after", 1)
    crash("calls")
    folders = list(Path().glob("killed-*"))
    assert len(folders) > 40
    for folder in folders:
        space.assert_same_run(folder, "out")
        assert space.checkpoints(folder) == ["step-3"]


@forking
@pytest.mark.slow
def test_a_three_phase_run_survives_fifty_random_kills(space):
    write_jsonl("data.jsonl", sentences(3000))
    write_jsonl("other.jsonl", [text.upper() for text in sentences(3000, seed=1)])
    space.write(
        tokenizer={"train": 320},
        sources={"data": "data.jsonl", "other": "other.jsonl"},
        phases=[phase | {"steps": 190} for phase in THREE_PHASES],
        eval={"every": 7, "tokens": 256},
        checkpoint={"every": 3, "keep": 1},
    )
    assert int(crash("random").rpartition("kills: ")[2]) >= 50
    space.assert_same_run("killed", "unbroken")
    for name in ("one", "two", "three"):
        assert_same_tensors(
            space.weights("killed", f"phases/{name}"), space.weights("unbroken", f"phases/{name}")
        )


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "optimizer.safetensors", "checkpoint.json", "checksums.json"]
)
@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: os.truncate(path, 5)])
def test_a_damaged_checkpoint_is_named_and_passed_over(space, name, damage):
    space.train("output=unbroken")
    space.train("--stop-after", 6, "checkpoint.every=3")
    damage(Path("out/checkpoints/step-6") / name)
    assert "not a whole checkpoint" in space.lehr("export", "out/checkpoints/step-6", "hf", expect=2).err
    result = space.train("checkpoint.every=3")
    assert f"damaged checkpoint {Path('out/checkpoints/step-6').absolute()}" in result.err
    assert "Resuming after step 3" in result.out
    assert Path("out/damaged/step-6").is_dir()
    space.assert_same_run("out", "unbroken")


def test_pruning_touches_nothing_that_lehr_did_not_write(space):
    space.write(checkpoint={"every": 1, "keep": 1})
    space.train("--stop-after", 2)
    Path("out/checkpoints/step-2/notes.txt").write_text("mine")
    shutil.copytree("out/checkpoints/step-2", "out/checkpoints/best")
    Path("out/checkpoints/step-1").mkdir()
    space.train("--stop-after", 4)
    Path("out/checkpoints/step-4/.DS_Store").touch()
    space.train()
    assert space.checkpoints() == ["best", "step-1", "step-2", "step-8"]


def test_a_full_disk_keeps_the_previous_checkpoint(space, monkeypatch):
    space.write(checkpoint={"every": 2, "keep": 1})
    space.train("output=unbroken")
    space.train("--stop-after", 2)

    def filling(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save_tensors", filling)
        assert f"Cannot write {Path('out/checkpoints/step-4').absolute()}" in space.train(expect=1).err
    assert (space.checkpoints(), space.status()["state"]) == (["step-2"], "failed")
    space.train()
    space.assert_same_run("out", "unbroken")


@pytest.mark.slow
@posix
def test_a_real_write_error_gets_one_message(space):
    space.train("--stop-after", 2)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    message = space.process("train", "run.yaml", "--stop-after", 4, prelude=limit, expect=1).err
    assert "step-4" in message
    assert "Traceback" not in message
    assert space.checkpoints() == ["step-2"]


def test_a_background_save_holds_the_state_of_its_own_step(space, monkeypatch):
    space.train("output=stopped", "--stop-after", 4)
    write = checkpoint.Checkpoint.write

    def late(self, step, *rest):
        wait_for(lambda: space.steps_logged() >= min(8, step + 2))  # training has gone on meanwhile
        write(self, step, *rest)

    monkeypatch.setattr(checkpoint.Checkpoint, "write", late)
    space.train("checkpoint.every=4")
    assert_same_tensors(*(space.weights(run, "checkpoints/step-4") for run in ("out", "stopped")))


@posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT", "SIGHUP"])
def test_a_signal_saves_and_exits_with_75(space, name):
    not_ignored = "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)"  # tests may run under nohup
    with space.start("train", "run.yaml", ENDLESS, prelude=not_ignored) as process:
        try:
            wait_for(lambda: space.steps_logged() > 2, process)
            assert "Another process is training" in space.train(ENDLESS, expect=2).err
            process.send_signal(getattr(signal, name))
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    step = space.steps_logged()
    assert process.returncode == 75, err
    assert f"Stopped by {name}" in out
    assert (space.status()["state"], space.status()["step"], space.checkpoints()) == (
        "stopped",
        step,
        [f"step-{step}"],
    )


@pytest.mark.parametrize("step", [4, 8])
def test_a_signal_is_heard_during_evaluation_which_is_made_up_later(space, monkeypatch, step):
    space.write(eval={"every": 4, "tokens": 1024, "holdout": "10%"})
    space.train("output=unbroken")
    evaluate, calls = Scorer.evaluate, []

    def interrupted(scorer, batch):
        if space.steps_logged() == step - 1:
            calls.append(signal.raise_signal(signal.SIGTERM))
        return evaluate(scorer, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Scorer, "evaluate", interrupted)
        space.train(expect=75)
    assert (len(calls), space.checkpoints(), space.status()["state"]) == (1, [f"step-{step}"], "stopped")
    space.train()
    space.assert_same_run("out", "unbroken")


def test_saves_by_time_and_stops_before_the_time_limit(space, monkeypatch):
    steps = []
    update = Engine.update
    wall = time.time
    monotonic = time.monotonic

    def counted(*arguments):
        steps.append(None)
        return update(*arguments)

    monkeypatch.setattr(Engine, "update", counted)
    monkeypatch.setattr(time, "time", lambda: wall() + 60 * len(steps))  # every step takes a minute
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 60 * len(steps))
    outcome = space.trainer(ENDLESS, "time_limit=10.9min", "checkpoint={every: 4min, keep: 9}").train()
    assert (outcome.state, outcome.interrupted_by, outcome.step) == ("stopped", "time_limit", 10)
    assert space.checkpoints() == ["step-10", "step-4", "step-8"]


def test_a_time_limit_exits_with_75(space):
    assert "Stopped by time_limit" in space.train(ENDLESS, "time_limit=1s", expect=75).out


def poison(monkeypatch, space, steps, spoil):
    sound = Head.loss

    def spoiled(*arguments):
        loss = sound(*arguments)
        is_bad = space.steps_logged() + 1 in steps
        return loss._replace(total=spoil(loss.total)) if is_bad else loss

    monkeypatch.setattr(Head, "loss", spoiled)


def test_a_non_finite_step_is_skipped_and_reported_with_its_text(space, monkeypatch):
    space.train("output=skipping", "skip_steps=3")
    poison(monkeypatch, space, {3}, lambda loss: loss * torch.nan)
    command = space.train().err.split("See its text with: lehr ")[1].splitlines()[0].split()
    assert space.column("skipped")[2] == "non-finite"
    assert_same_tensors(space.weights(), space.weights("skipping"))
    assert command == ["batch", "out", "--step", "3"]
    assert "data.jsonl:" in space.lehr(*command).out


def test_bad_steps_in_a_row_end_the_run_and_can_be_skipped(space, monkeypatch):
    space.write(guard={"patience": 3}, checkpoint={"every": 2})
    poison(monkeypatch, space, {1, 4, 5, 6}, lambda loss: loss * torch.inf)
    way_out = space.train(expect=1).err.split("run again with ")[1].split(". ")[0]
    assert (space.status()["state"], space.steps_logged()) == ("failed", 6)
    assert "2 of 8 steps made no update: non-finite" in space.train(way_out).out
    assert space.status()["state"] == "finished"


@pytest.mark.parametrize("skip_spikes", [False, True])
def test_a_spike_is_reported_and_skipped_on_request_also_after_a_resume(space, monkeypatch, skip_spikes):
    space.write(phases=[{"steps": 34, "seq_len": 32}], guard={"skip_spikes": skip_spikes})
    poison(monkeypatch, space, {31}, lambda loss: loss * 3)
    assert "spiked" not in space.train("--stop-after", 30).err
    assert "Step 31: the loss spiked" in space.train().err
    assert [step for step, spike in enumerate(space.column("spike"), 1) if spike] == [31]
    assert space.column("skipped")[30] == ("spike" if skip_spikes else None)


@pytest.mark.parametrize("fault", ["norm.weight", "context"])
def test_a_wrong_export_fails_the_run(space, monkeypatch, fault):
    export = exports.hf_weights.export

    def faulty(path, spec, weights, tokenizer, context_length, packing, **options):
        weights = {name: weight for name, weight in weights.items() if name != fault}
        export(path, spec, weights, tokenizer, context_length + (fault == "context"), packing, **options)

    monkeypatch.setattr(exports.hf_weights, "export", faulty)
    assert fault in space.train(expect=1).err
    assert space.status()["state"] == "failed"


@pytest.mark.slow
@posix
def test_a_closed_pipe_does_not_keep_a_run_from_saving(space):
    every_step = "import lehr.report.progress as p; p.LINE_SECONDS = 0"
    # Python's shutdown writes to the pipe too.
    with space.start("train", "run.yaml", ENDLESS, prelude=every_step, cold=True) as process:
        try:
            next(line for line in process.stdout if line.startswith("step 2/"))
            process.stdout.close()
            seen = space.steps_logged()
            wait_for(lambda: space.steps_logged() > seen + 2, process)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 75
        finally:
            process.kill()
    assert space.checkpoints() == [f"step-{space.steps_logged()}"]


def test_the_time_limit_also_ends_preparation(space, monkeypatch):
    monkeypatch.setattr(stopping, "MIN_PREPARATION_SECONDS", 0)
    monkeypatch.setattr(prepare, "build", lambda *_: wait_for(lambda: False))
    assert "stopped" in space.train("time_limit=1s", expect=75).err


def test_a_file_that_is_open_elsewhere_for_a_moment_does_not_end_the_run(space, monkeypatch):
    replace, refusals = os.replace, itertools.cycle([True, False])

    def as_on_windows(source, target):
        if next(refusals):
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", as_on_windows)
    space.train()
    assert space.checkpoints() == ["step-8"]
