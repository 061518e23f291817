"""Stopped runs against unbroken ones, and what happens to settings that were edited in between."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

from lehr.planning import sizing
from lehr.resolve import optimizer as resolve_optimizer
from lehr.resolve import recipe
from tests.support.files import snapshot
from tests.support.inputs import THREE_PHASES, sentences, write_jsonl
from tests.support.tensors import assert_same_tensors

slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def phased(space):
    write_jsonl("other.jsonl", [text.upper() for text in sentences(300, seed=1)])
    space.write(sources={"data": "data.jsonl", "other": "other.jsonl"}, phases=THREE_PHASES)
    return space


def rows(space, steps, run="out"):
    found = (space.json("batch", run, "--step", step)["rows"] for step in steps)
    return [(row["source"], tuple(row["input_ids"])) for step_rows in found for row in step_rows]


@pytest.mark.parametrize("optimizer", ["muon", pytest.param("adamw", marks=pytest.mark.slow)])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_stopped_anywhere_equals_an_unbroken_one(space, bf16_cpu, optimizer, precision):
    write_jsonl("data.jsonl", [f"{n:031}" for n in range(16)])  # an epoch is four steps
    write_jsonl("held.jsonl", sentences(3))
    phases, held_out = [{"steps": 14, "seq_len": 32}], {"sources": {"held": "held.jsonl"}, "every": 3}
    space.write(phases=phases, eval=held_out, optimizer=optimizer, precision=precision, micro_batch=3)
    space.train("output=unbroken")
    for step in (2, 4, 9, 9, 10):
        space.train("--stop-after", step)
        assert (space.status()["state"], space.status()["step"]) == ("stopped", step)
    kept = Path("out/metrics.jsonl").read_bytes()
    space.train()
    assert Path("out/metrics.jsonl").read_bytes().startswith(kept)
    space.assert_same_run("out", "unbroken")
    assert_same_tensors(
        *(load_file(f"{run}/checkpoints/step-14/optimizer.safetensors") for run in ("out", "unbroken"))
    )


def test_stops_around_the_boundaries_of_phases(phased):
    phased.train("output=unbroken")
    for step in (3, 4, 5, 7, 8, 9):
        shown = phased.train("--stop-after", step).out
    phased.train()
    phased.assert_same_run("out", "unbroken")
    assert_same_tensors(phased.weights("out", "phases/two"), phased.weights("unbroken", "phases/two"))
    assert "taken so far" in shown
    assert [line.split()[-1] for line in shown.splitlines() if line.startswith(("data", "other"))] == [
        "512",
        "512",
    ]


def test_lost_steps_are_logged_once(space):
    space.train("output=unbroken")
    space.train("--stop-after", 6, "checkpoint.every=4")
    shutil.rmtree("out/checkpoints/step-6")
    with Path("out/metrics.jsonl").open("ab") as file:
        file.write(b'{"step": 7, "lo\0\0\n{"st')
    assert "Resuming after step 4" in space.train().out
    space.assert_same_run("out", "unbroken")


def test_choices_are_made_once(space, monkeypatch):
    space.write(tokenizer=None, model=None, tokens_per_step=None, phases=[{"steps": 4}])
    space.train("output=unbroken")
    space.train("--stop-after", 2)
    shutil.rmtree("cache")
    monkeypatch.setattr(sizing, "choose_preset", lambda *_: "5m")
    monkeypatch.setattr(sizing, "usual_seq_len", lambda _: 16)
    monkeypatch.setattr(recipe, "BASE_RATE", 0.5)
    monkeypatch.setattr(
        resolve_optimizer, "MUON_MULTIPLES", dict.fromkeys(resolve_optimizer.MUON_MULTIPLES, 1.0)
    )
    notices = space.train().err
    assert "Training a tokenizer" not in notices
    assert "Edits" not in notices
    space.assert_same_run("out", "unbroken")


def test_a_moved_run_and_moved_data_carry_on(space):
    space.write(tokenizer={"train": 300})
    space.train("output=unbroken")
    space.train("--stop-after", 3)
    Path("out").rename("elsewhere")
    Path("data.jsonl").rename("moved.jsonl")
    space.lehr("train", "elsewhere", "sources.data.path=moved.jsonl")
    space.assert_same_run("elsewhere", "unbroken")


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ("seed=1", "seed: 42 → 1"),
        ("model.layers=3", "model.layers: 2 → 3"),
        ("tokenizer={train: 300}", "tokenizer: this is another tokenizer"),
        ("optimizer=adamw", "optimizer.name: muon → adamw"),
        ("optimizer.clip=2", "optimizer.clip: 1.0 → 2.0"),
        ("isolate_documents=true", "isolate_documents: False → True"),
        ("tokens_per_step=256", "tokens_per_step: 128 → 256"),
        ("eval.holdout=10%", "eval.holdout: 5% → 10%"),
        ("sources.data.shuffle=false", "sources.data.shuffle"),
        ("sources.data=other.jsonl", "sources.data: its files"),
        ("skip_steps=6-7", "whether step 6 is skipped"),
        ("phases.0.steps=5", "phases.0.steps: 4 → 5"),
        ("phases.0.mix.other=1", "phases.0.mix.other: not set → 1.0"),
        ("phases.0.lr=0.1", "phases.0.lr"),
        ("phases.1.steps=1", "phases.1.steps: 4 → 1"),
        ("phases.1.seq_len=16", "phases.1.seq_len: 32 → 16"),
        ("phases.1.name=other", "phases.1.name"),
        ("phases.1.reset_optimizer=false", "phases.1.reset_optimizer"),
    ],
)
def test_changing_the_past_is_refused_by_name(phased, edit, named):
    phased.train("--stop-after", 6)
    assert named in phased.refusal(edit)
    assert "would refuse" in phased.lehr("plan", "run.yaml", edit).err


@pytest.mark.parametrize("edit", ["seed=1", "lr.peak=0.5", "phases.0.steps=4", "optimizer.weight_decay=0"])
def test_a_finished_run_is_not_overwritten_by_another(space, edit):
    space.train()
    assert edit.partition("=")[0] in space.refusal(edit)


def test_intervals_may_always_change(space):
    space.train("output=unbroken")
    space.train("--stop-after", 3)
    notices = space.train("eval.every=2", "checkpoint.every=1", "checkpoint.keep=2").err
    assert all(
        edit in notices for edit in ("eval.every: 100 → 2", "checkpoint.every: 10min → 1", "keep: 3 → 2")
    )
    assert space.column("loss") == space.column("loss", "unbroken")
    assert space.checkpoints() == ["step-7", "step-8"]


@pytest.mark.parametrize(
    ("edits", "reported", "phases"),
    [
        (["phases.1.mix={data: 1}"], "phases.1.mix.data: not set → 1.0", ["two", "two-from-7", "three"]),
        slow(["phases.1.steps=7"], "phases.1.steps: 4 → 7", ["two", "two-from-7", "three"]),
        slow(["phases.1.steps=2"], "phases.1.steps: 4 → 2", ["two", "three"]),
        (["lr.peak=0.0005"], "the rate of step 7: ", ["two", "two-from-7", "three"]),
        slow(["phases.2.lr.peak=0.0005"], "phases.2.lr.peak: 0.0001 → 0.0005", ["two", "three"]),
        slow(["skip_steps=7"], "skip_steps: [] → ['7-7']", ["two", "three"]),
        slow(
            ["sources.new=new.jsonl", "phases.3={name: four, steps: 2, seq_len: 32, mix: {new: 1}}"],
            "phases.3.name: not set → four",
            ["two", "two-from-7", "three", "four"],  # the overall schedule has grown
        ),
    ],
)
def test_an_edit_applies_from_now_on_and_run_yaml_repeats_it(phased, edits, reported, phases):
    write_jsonl("new.jsonl", sentences(100, seed=2))
    phased.train("tokenizer={train: 300}", "--stop-after", 6)
    edits, before = ["tokenizer={train: 300}", *edits], phased.metrics()
    assert reported in phased.train(*edits, "--stop-after", 7).err
    assert "Edits" not in phased.lehr("train", "out", "--stop-after", 8).err
    assert "Edits" not in phased.train(*edits, "--stop-after", 9).err
    phased.train(*edits)
    assert phased.metrics()[:6] == before
    assert [phase["name"] for phase in yaml.safe_load(Path("out/run.yaml").read_text())["phases"]] == [
        "one",
        *phases,
    ]
    assert {path.name for path in Path("out/phases").iterdir()} == {"one", *phases}

    phased.lehr("train", "out/run.yaml", "output=again")
    for key in ("loss", "lr", "phase"):
        assert phased.column(key) == phased.column(key, "again")
    assert_same_tensors(phased.weights(), phased.weights("again"))
    trained_on = rows(phased, range(1, len(phased.metrics()) + 1))
    assert len(set(trained_on)) == len(trained_on)


def test_a_finished_run_is_extended_twice_and_keeps_its_earlier_models(space):
    space.write(lr={"peak": 1e-3, "warmup": 2, "decay": "none"})
    space.train("phases.0.steps=14", "output=unbroken")
    space.train()
    first = space.weights()
    space.train("phases.0.steps=11")
    space.train("phases.0.steps=14")
    assert space.column("loss") == space.column("loss", "unbroken")
    assert_same_tensors(space.weights(), space.weights("unbroken"))
    assert_same_tensors(space.weights(model="phases/main"), first)
    assert space.column("phase")[7:12:2] == ["main", "main-from-9", "main-from-12"]
    shutil.rmtree("out/checkpoints")
    assert "no checkpoint left" in space.refusal("phases.0.steps=20")


def test_a_folder_of_a_newer_format_is_refused(space):
    space.train("--stop-after", 2)
    record = Path("out/record.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 99}))
    assert "Upgrade lehr" in space.refusal()


def test_a_cool_down_branches_off_and_leaves_its_parent(space):
    lr = {"peak": 1e-3, "warmup": 2, "decay": "none"}
    space.write(lr=lr, checkpoint={"every": 4})
    space.train()
    before = snapshot("out")
    assert "Edits" not in space.lehr("anneal", "out/checkpoints/step-4", "--tokens", 512).err
    assert snapshot("out") == before
    assert "already finished" in space.lehr("anneal", "out/checkpoints/step-4", "--tokens", 512).out
    assert rows(space, range(5, 9), "out-anneal-4") == rows(space, range(5, 9))

    cool_down = {"name": "anneal", "steps": 4, "seq_len": 32, "lr": {"peak": 1e-3, "decay": "1-sqrt"}}
    space.write(phases=[{"name": "main", "steps": 4, "seq_len": 32, "lr": lr}, cool_down])
    space.train("output=planned")
    assert space.column("loss", "out-anneal-4") == space.column("loss", "planned")
    assert_same_tensors(space.weights("out-anneal-4"), space.weights("planned"))

    for arguments, message in (
        (["--output", "out/inside"], "untouched"),
        (["--output", "planned"], "is another run"),
        (["--output", "new", "seed=1"], "seed: 42 → 1"),
        (["output=out"], "--output"),
    ):
        assert message in space.lehr("anneal", "out", "--tokens", 512, *arguments, expect=2).err
    assert "is another run" in space.lehr("anneal", "out/checkpoints/step-4", "--tokens", 640, expect=2).err
    shutil.rmtree("out/checkpoints/step-4")
    assert "already finished" in space.lehr("anneal", "out/checkpoints/step-4", "--tokens", 512).out


def test_a_phase_inherits_nothing_from_the_one_whose_place_it_takes(phased):
    sources, last = (
        {"data": "data.jsonl", "other": "other.jsonl"},
        {"name": "last", "steps": 2, "lr": {"warmup": 1}},
    )
    phased.write(sources=sources, phases=[THREE_PHASES[0], THREE_PHASES[2], last])
    before = phased.json("plan", "run.yaml")["phases"][2]
    phased.train("--stop-after", 2)
    phased.write(sources=sources, phases=[THREE_PHASES[0], last])
    assert phased.json("plan", "run.yaml")["phases"][-1] == before


def test_a_dropped_override_is_an_edit_and_one_taken_back_in_time_changes_nothing(phased):
    phased.write(sources={"data": "data.jsonl", "other": "other.jsonl"})
    phased.train("output=unbroken")
    phased.train("--stop-after", 3)
    phased.train("--stop-after", 3, "lr.peak=0.5", "micro_batch=1", "phases.0.mix={data: 1}")
    notices = phased.train().err
    assert all(edit in notices for edit in ("lr.peak: 0.5 → ", "micro_batch: 1 → 4", "mix.other: not set → "))
    assert phased.column("loss") == phased.column("loss", "unbroken")


def test_a_copied_folders_run_file_means_the_copy(space):
    space.train("--stop-after", 3)
    shutil.copytree("out", "copy")
    space.lehr("train", "copy/run.yaml")
    assert (space.status()["step"], space.status("copy")["step"]) == (3, 8)


def test_an_edit_of_the_folders_run_file_is_run_or_kept(space):
    def edit(old, new):
        Path("out/run.yaml").write_text(Path("out/run.yaml").read_text().replace(old, new))

    space.train("--stop-after", 3)
    edit("steps: 8", "steps: 20")
    assert "run.edited.yaml" in space.train("--stop-after", 4).err
    assert "steps: 20" in Path("out/run.edited.yaml").read_text()
    edit("steps: 8", "steps: 10")
    assert "run.edited.yaml" not in space.lehr("train", "out").err
    assert space.status()["step"] == 10


def test_without_a_whole_checkpoint_the_same_past_is_trained_again(space):
    space.write(checkpoint={"keep": 1})
    space.train()
    first = space.weights()
    space.train("phases.0.steps=12", "--stop-after", 10)
    before = space.metrics()
    Path("out/checkpoints/step-10/model.safetensors").write_bytes(b"")
    assert "seed: 42 → 7" in space.refusal("phases.0.steps=12", "seed=7")
    space.train("phases.0.steps=12")
    assert space.metrics()[:10] == before
    assert_same_tensors(space.weights(model="phases/main"), first)


def test_a_run_cut_short_is_evaluated_and_a_deleted_model_is_written_again(space):
    space.train("--stop-after", 3)
    space.train("phases.0.steps=3")
    assert space.column("eval_loss")[2] > 0
    shutil.rmtree("out/final")
    space.train("phases.0.steps=3")
    assert_same_tensors(space.weights(), space.weights(model="phases/main"))


def test_settings_that_could_have_no_effect_are_named(phased):
    assert "past the schedule's end" in phased.refusal("phases.2.lr.length=3")
    assert (
        "`lr` has no effect" in phased.lehr("plan", "run.yaml", "lr=1", "phases.0.lr=1", "phases.1.lr=1").err
    )
    phased.train("--stop-after", 9)
    assert "lr.peak" in phased.refusal("lr.peak=0.5")  # only phases that are over use it


def test_a_run_file_with_fewer_keys_is_no_edit(space):
    space.train("--stop-after", 3)
    Path("out/run.yaml").write_text(Path("out/run.yaml").read_text().replace("freeze: []\n", ""))
    assert "Note" not in space.train().err
    assert "phases.0.steps=" in space.lehr("train", "out", "phases.0.epochs=9").err
