"""A run that diverges says so, a healthy one does not, and weights that no model can have are never saved."""

import json
import math
import random
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from lehr.checkpoint.record import Record
from lehr.config import run_from_mapping
from lehr.history.divergence import DivergenceWatch
from lehr.objectives.head import Head

GUESSING = math.log(50_000)


def watched(*phases, source=(), **settings):
    """Each phase is its losses, on a source of its own."""
    run = run_from_mapping(
        {
            "model": {"hidden_size": 64, "layers": 1, "vocab_size": 50_000},
            "sources": {f"s{n}": {"path": "text", **dict(source)} for n in range(len(phases))},
            "tokens_per_step": 8,
            "lr": {"peak": 0.5, "decay": "none"},
            "phases": [
                {"steps": len(own), "seq_len": 8, "mix": {f"s{n}": 1}} for n, own in enumerate(phases)
            ],
            **settings,
        }
    )
    watch = DivergenceWatch(Record(run, run, run, {}, "", "", 0))
    for step, loss in enumerate((loss for own in phases for loss in own), 1):
        watch.see({"step": step, "loss": loss})
    return watch.divergence


def falling(start, end, steps=200, noise=0.05):
    rng = random.Random(0)
    return [(end + (start - end) * 0.95**step) * rng.lognormvariate(0, noise) for step in range(steps)]


@pytest.mark.parametrize(
    "phases",
    [
        [falling(GUESSING, 3)],
        [falling(GUESSING, GUESSING, 5000, noise=0.02)],  # random data
        [[0.05, *falling(2.5, 1.0, 5000, noise=0.8)]],  # a fine-tune with one short answer a step
        [[*falling(GUESSING, 3), 12.0, 9.0, 5.0, *falling(4, 3)]],  # a spike
        [falling(GUESSING, 0.2), falling(25, 7), falling(1, 0.5)],  # other data in each phase
        [falling(40, 12)],  # large initial weights
    ],
)
def test_healthy_runs_raise_no_alarm(phases):
    assert watched(*phases) is None


def test_text_in_order_may_get_harder_and_an_objective_has_its_own_scale():
    losses = [*falling(GUESSING, 1), *falling(14, 7)]
    assert watched(losses).step == 201
    assert watched(losses, source={"shuffle": False}) is None
    assert watched([-3.0, *falling(20, 25)], objective="own") is None
    assert "a change in the text" in watched([*losses, *[90.0] * 5], source={"shuffle": False}).cause


@pytest.mark.parametrize(
    ("phases", "step"),
    [
        ([[GUESSING, 300.0, 900.0]], 2),
        ([[GUESSING, *falling(14, 13)]], 2),
        ([[GUESSING, 1e8, *[GUESSING] * 20]], 2),  # dead after one step
        ([[2.5, *falling(9, 5)]], 2),  # a fine-tune that wrecks its base
        ([[*falling(GUESSING, 2.5), *falling(8, 7)]], 201),  # back to counting words
        ([[GUESSING, *[500.0] * 20], [500.0] * 20], 2),  # a new phase is no recovery
        ([falling(GUESSING, 3), [3.0, 70.0, 80.0]], 202),
    ],
)
def test_a_divergence_is_dated(phases, step):
    divergence = watched(*phases)
    assert (divergence.step, divergence.recovered_at) == (step, None)
    assert divergence.cause == "too high a learning rate (`lr` is 0.5)"


def test_a_recovery_and_the_users_own_settings_are_told():
    divergence = watched([GUESSING, 50.0, 60.0, *[4.0] * 20], optimizer={"name": "adamw", "clip": 0})
    assert (divergence.recovered_at, divergence.highest_loss) == (13, 60.0)
    assert divergence.cause.endswith("or else the setting of `optimizer.clip`")
    assert "has diverged since" in replace(divergence, recovered_at=None).message


def test_it_is_said_early_at_the_end_and_in_the_report_and_alike_after_a_resume(space):
    space.write(lr=1)
    whole = space.json("train", "run.yaml", "output=unbroken")["diverged"]
    assert whole["highest_loss"] == max(space.column("loss", "unbroken")) > 100
    assert f"has diverged since step {whole['step']}" in space.train("--stop-after", 5).err
    end = space.train().out
    assert whole["message"] in end and "Try it" not in end
    assert space.json("train", "run.yaml")["diverged"] == whole
    assert whole["message"] in Path(space.json("report", "out")["output"]).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "overrides",
    [
        ["lr=1e33", "optimizer.weight_decay=0"],
        ["lr=1e33", "optimizer=sgd", "guard.patience=2"],
        ["lr=1e20", "optimizer=adamw", "phases.0.steps=1", "export=bf16"],
    ],
)
def test_runaway_weights_fail_the_run_and_its_advice_leads_on(space, overrides):
    message = space.train(*overrides, expect=1).err.partition("lehr: ")[2]
    assert "has diverged" in message and "`lr` is 1e+" in message and "skip_steps" not in message
    assert not list(Path("out").rglob("*.safetensors")) and space.status()["state"] == "failed"
    assert message.endswith("Change that, and run again.\n")
    space.train(*overrides[1:], "--stop-after", 1)


def test_a_run_without_one_good_step_leaves_no_model(space):
    assert "init: " in space.refusal("init=1e30")
    assert "No loss or gradient has been" in space.train("z_loss=1e38", "phases.0.steps=2", expect=1).err
    assert not Path("out/final").exists()


def test_a_base_that_is_not_finite_is_refused(space):
    space.train("output=base", "phases.0.steps=1")
    weights = load_file("base/final/model.safetensors")
    weights["model.norm.weight"][3] = torch.nan
    save_file(weights, "base/final/model.safetensors")
    space.write(model="base/final")
    assert "`norm.weight` holds the value nan" in space.refusal()


def test_skipping_is_advised_with_the_earlier_skips_and_only_once(space, monkeypatch):
    sound = Head.loss

    def spoiled(*arguments):
        loss = sound(*arguments)
        return loss._replace(total=loss.total * torch.nan) if space.steps_logged() >= 3 else loss

    monkeypatch.setattr(Head, "loss", spoiled)
    space.write(guard={"patience": 2}, checkpoint={"every": 3}, skip_steps=1)
    advice = space.train(expect=1).err.split("run again with ")[1].split(". ")[0]
    assert shlex.split(advice) == ["skip_steps=[1-1,4-5]"]
    message = space.train(*shlex.split(advice), expect=1).err.partition("lehr: ")[2]
    assert "has not helped" in message and "skip_steps" not in message and "another `output`" in message
    assert json.loads(Path("out/status.json").read_text())["state"] == "failed"


def test_a_preference_is_held_against_the_loss_with_which_it_began():
    dpo = {"objective": {"name": "dpo", "beta": 0.1}}
    assert watched([0.69] + [0.01] * 20 + [12.0] + [0.6, 2.5] * 10, **dpo) is None
    assert watched([0.69] + [0.3] * 20 + [4.0] * 10, **dpo).step == 22
    assert watched([0.69] + [4.0] * 10 + [0.6] * 10, **dpo).recovered_at
    # IPO starts at 1 / (2 beta)², and a phase with a new reference starts there again.
    phases = [{"steps": 21, "seq_len": 8, "mix": {"s0": 1}}] * 2
    assert watched([2500.0] + [1.0] * 20, [2500.0] * 21, phases=phases, **dpo) is None
