"""Checkpoints that hold only what is trained, and the base that has the rest."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from lehr import load_run
from lehr.checkpoint.checkpoint import Checkpoint
from lehr.config.model import Model
from lehr.distributed.team import Team
from lehr.resolve.export import with_export_type
from lehr.saved import SavedModel
from lehr.training import frozen_watch
from tests.support import ranks
from tests.support.chats import chats, write_base
from tests.support.fake_model_hub import serving_model_hub
from tests.support.files import snapshot
from tests.support.general_models import save_general
from tests.support.inputs import write_jsonl
from tests.support.mixtures import save_mixture
from tests.support.tensors import assert_same_tensors

slow = pytest.mark.slow
HALFWAY = "out/checkpoints/step-2"
WHOLE = "checkpoint.self_contained=true"
HERMES = (
    "hermes train --config first/config.json -t first/tokenizer.json -d data.jsonl --seq-len 32 -b 2 "
    "--max-steps 4 --warmup-steps 1 freeze=[blocks.0] device=cpu precision=fp32"
)
READERS = {
    "eval": (HALFWAY, "--data", "data.jsonl"),
    "generate": ("out", "--max-tokens", 2),
    "export": (HALFWAY, "new"),
}


@pytest.fixture(autouse=True)
def tuning(space):
    def write(**settings):
        usual = {"model": "base", "tokenizer": None, "lora": 2, "lr": 0.01, "eval": "off"}
        usual |= {"phases": [{"steps": 4, "seq_len": 32}], "report": {"sample_tokens": 0}}
        space.write(**usual | settings)

    write_base()
    write()
    return write


def tensors_of(reference):
    return {name: tensor.clone() for name, tensor in SavedModel.open(reference).tensors()}


def is_thin(step, output="out"):
    return Checkpoint(Path(f"{output}/checkpoints/step-{step}")).is_thin


def change_a_weight(folder="base", ending="up_proj.weight"):
    files = {path: load_file(path) for path in Path(folder).glob("*.safetensors")}
    path, key = max((path, key) for path in files for key in files[path] if key.endswith(ending))
    tensors = {name: tensor.clone() for name, tensor in files[path].items()}
    tensors[key].view(-1)[-1] += 0.01
    path.unlink()
    save_file(tensors, path)


def with_new_tokens(tuning):
    write_jsonl("chats.jsonl", chats(20))
    phases = [{"steps": 4, "seq_len": 128}]
    tuning(sources={"chats": "chats.jsonl"}, phases=phases, lora={"rank": 2, "train": [], "base": "bf16"})


def with_balance_biases(tuning):
    save_mixture("GLM-4.5-Air")
    tuning(model={"base": "hf", "balance_rate": 0.01}, lora={"rank": 2, "train": ["*.router"]})


def with_transformers(tuning):
    save_general("gpt_neox", dtype=torch.bfloat16)
    tuning(model="hf")


@pytest.mark.parametrize(
    "arrange",
    [
        pytest.param(lambda tuning: tuning(lora={"rank": 2, "base": "nf4"}), id="nf4"),
        pytest.param(lambda tuning: tuning(lora=None, freeze=["blocks.0"]), id="freeze", marks=slow),
        pytest.param(with_new_tokens, marks=slow),
        pytest.param(with_balance_biases, marks=slow),
        pytest.param(with_transformers, marks=slow),
    ],
)
def test_a_thin_checkpoint_gives_what_a_self_contained_one_does(space, tuning, arrange):
    arrange(tuning)
    space.train("output=whole", WHOLE, "checkpoint.every=2")
    space.train("--stop-after", 2)
    assert_same_tensors(tensors_of(HALFWAY), tensors_of("whole/checkpoints/step-2"))
    saved = load_file(f"{HALFWAY}/model.safetensors").keys()
    trainer = space.trainer()
    buffers = {name for name, part in trainer.job.setup.parameters.items() if part.role == "buffer"}
    assert saved == trainer.job.setup.groups.keys() | buffers
    trainer.train()
    space.assert_same_run("out", "whole")
    assert_same_tensors(tensors_of("out/checkpoints/step-4"), tensors_of("whole/final"))


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda: shutil.rmtree("base"), "is gone"),
        (change_a_weight, "`blocks.1.ffn.up.weight` has other values"),
        pytest.param(lambda: write_base(layers=1), "it has no `blocks.1", marks=slow),
        pytest.param(lambda: write_base(hidden_size=16), "has other values", marks=slow),
        pytest.param(lambda: Path("base/model.safetensors").unlink(), "cannot be read", marks=slow),
        pytest.param(
            lambda: shutil.rmtree("base") or shutil.copytree("out", "base"), "this very", marks=slow
        ),
    ],
)
def test_a_base_that_has_gone_or_changed_is_refused_before_anything_is_written(space, spoil, problem):
    space.train("--stop-after", 2)
    spoil()
    before = snapshot("out")
    commands = [
        *((command, *arguments) for command, arguments in READERS.items()),
        ("train", "run.yaml"),
        ("train", "run.yaml", "--model", HALFWAY, "--output", "new"),
        ("anneal", "out", "--tokens", 128, "--output", "new"),
    ]
    for command in commands:
        message = space.lehr(*command, expect=2).err
        assert problem in message and "`model=PATH`" in message and "`--base PATH`" in message, command
        assert snapshot("out") == before and not list(Path().glob("*new*"))
    assert space.json("model", "out") == space.json("model", HALFWAY)  # which read no weights


@slow
def test_a_base_that_has_moved_is_known_by_its_tensors_in_any_files(space):
    space.lehr("export", "base", "half", "--dtype", "bf16")
    shutil.rmtree("base")
    Path("half").rename("base")
    space.train("output=unbroken")
    space.train("--stop-after", 2)
    expected = tensors_of(HALFWAY)
    space.lehr("export", "base", "moved", "--dtype", "fp32", "--shard-bytes", 20_000)
    shutil.rmtree("base")
    write_base("other")

    assert "is gone" in space.lehr("plan", "run.yaml").err
    assert "has other values" in space.refusal("model=other")
    for command, arguments in READERS.items():
        space.lehr(command, *arguments, "--base", "moved")
    assert_same_tensors(tensors_of("new"), expected)
    space.lehr("anneal", "out", "--tokens", 128, "model=moved")
    assert "Edits" not in space.lehr("train", "out", "model=moved", "--stop-after", 3).err
    assert_same_tensors(tensors_of(HALFWAY), expected)  # an older checkpoint follows its folder
    space.train()  # and so does the first command
    space.assert_same_run("out", "unbroken")


@slow
def test_a_finished_run_needs_its_base_only_for_its_checkpoints(space):
    space.train("export=bf16")
    exact = tensors_of("out")
    rounded = tensors_of("out/final")
    Path("base").rename("moved")
    assert "rounded" in space.lehr("generate", "out", "--max-tokens", 2).err
    assert_same_tensors(tensors_of("out"), rounded)
    Path("out/final/model.safetensors").write_bytes(b"")
    assert "restored from" in space.lehr("train", "out").err

    shutil.rmtree("out/phases")
    Path("out/final/model.safetensors").write_bytes(b"")
    assert "is gone" in space.refusal("export=bf16")
    write_base("other")
    assert "has other values" in space.refusal("export=bf16", "model=other")
    space.lehr("train", "out", "model=moved")
    assert_same_tensors(tensors_of("out/final"), rounded)
    assert_same_tensors(tensors_of("out"), exact)


@slow
def test_the_form_may_change_and_a_self_contained_run_needs_no_base(space, tuning):
    tuning(lora={"rank": 2, "base": "nf4"}, phases=[{"steps": 5, "seq_len": 32}], checkpoint={"keep": 5})
    space.train("output=unbroken")
    space.train("--stop-after", 1)
    space.train("--stop-after", 2, WHOLE)
    Path("base").rename("moved")
    assert "keep the frozen" not in space.train("--stop-after", 3, WHOLE).err
    assert "keep the frozen" in space.train("--stop-after", 4).err
    Path("moved").rename("base")
    space.train()
    assert [is_thin(step) for step in range(1, 6)] == [True, False, False, False, True]
    space.assert_same_run("out", "unbroken")


@slow
def test_a_hubs_base_is_fetched_again_at_its_commit(space, tuning, monkeypatch, tmp_path):
    with serving_model_hub(monkeypatch, tmp_path / "hub") as hub:
        commit = hub.push("base")
        tuning(model="org/model")
        space.train("output=unbroken")
        space.train("--stop-after", 2)
        named = json.loads(Path(HALFWAY, "checkpoint.json").read_text())["base"]
        assert named["reference"] == f"org/model@{commit}"
        change_a_weight()
        hub.push("base")
        shutil.rmtree("hub")
        space.train()
        space.assert_same_run("out", "unbroken")
        shutil.rmtree("hub")
        del hub.references[commit]
        assert "cannot be read" in space.lehr("export", HALFWAY, "new", expect=2).err


@slow
def test_a_base_that_is_a_run_may_be_trained_further(space):
    first = ("model=base", "lora=", "output=first", "checkpoint.keep=1")
    space.train(*first, "--stop-after", 2)
    assert "may not last" in space.train("model=first", "output=early", "--stop-after", 2).err
    space.train(*first)
    space.train("model=first", "output=unbroken")
    space.train("model=first", "--stop-after", 2)
    space.train("model=first/final", "output=by-final", "--stop-after", 2)
    assert is_thin(2) and is_thin(2, "by-final") and not is_thin(2, "early")
    space.train(*first, "phases.0.steps=6")
    space.train("model=first")
    space.train("model=first", "output=early")
    space.train("model=first/final", "output=by-final")
    space.assert_same_run("out", "unbroken")
    space.assert_same_run("by-final", "unbroken")


@slow
def test_no_run_relies_on_weights_that_hermes_train_replaces(space):
    space.lehr("export", "base", "first", "--format", "hermes")
    hermes = HERMES.split()
    space.lehr(*hermes, "-o", "unbroken", "--checkpoint", "first")
    space.lehr(*hermes, "-o", "theirs", "--checkpoint", "first", "--stop-after", 2)
    assert is_thin(2, "theirs/lehr")
    assert "may not last" in space.train("model=theirs", "--stop-after", 2).err
    space.lehr(*hermes, "-o", "theirs", "--checkpoint", "theirs", "--stop-after", 1)  # sets the first aside
    space.lehr(*hermes, "-o", "theirs-previous-1", "--resume")
    space.assert_same_run("theirs-previous-1/lehr", "unbroken/lehr")
    space.train("model=theirs")


@slow
def test_frozen_weights_that_a_program_has_changed_are_saved(space):
    trainer = space.trainer()
    trainer.train(stop_after=1)
    table = trainer.model.embedding.weight.data
    table[[3, 4]] = table[[4, 3]]
    trainer.train(stop_after=2)
    space.train()
    assert [is_thin(step) for step in (1, 2, 4)] == [True, False, False]
    assert torch.equal(tensors_of("out/checkpoints/step-4")["embedding.weight"], table)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "edit",
    [torch.neg, lambda x: 2 * x, lambda x: x.flip(0), lambda x: x.roll(1, 1), lambda x: x.roll(64, 0)],
    ids=["negated", "doubled", "flipped", "shifted", "pieces swapped"],
)
def test_edits_that_keep_the_sum_of_the_bits_are_noticed(monkeypatch, dtype, edit):
    monkeypatch.setattr(frozen_watch, "PIECE", 64 * 256 * dtype.itemsize // 4)
    weights = {"weight": torch.randn(128, 256, dtype=dtype)}
    watch = frozen_watch.FrozenWatch(SimpleNamespace(weights=lambda: weights), ["weight"], Team())
    assert not watch.has_changed()
    weights["weight"] = edit(weights["weight"])
    assert watch.has_changed()


@slow
@ranks.needs_ranks
def test_ranks_that_each_read_a_part_of_the_base_know_it_as_one_device_does(space, tuning):
    save_mixture("Qwen3-MoE")
    tuning(model="hf")
    space.train("output=unbroken")
    ranks.train("expert=2 pipeline=2", "--stop-after", 2)
    space.train("--stop-after", 3)
    shutil.copytree("hf", "other")
    change_a_weight("other")
    assert "has other values" in ranks.train("expert=2", "model=other", expect=2).err
    ranks.train("shard=2")
    ranks.assert_agree(space, "out", "unbroken")


def test_what_decides_the_result_is_fixed_and_the_word_for_off_is_no_edit(space):
    space.train("--stop-after", 1)
    for edit in ("lora.base=nf4", "lora.tables=bf16", "optimizer.state=8bit"):
        assert edit.replace("=", ": ").split()[0] in (message := space.refusal(edit))
        assert "the earlier way" in message
    off = ("optimizer.state=fp32", "optimizer.offload=false", "checkpoint.self_contained=false")
    assert "Edits" not in space.train("--stop-after", 2, *off, "lora.base=fp32").err
    assert "Edits" not in space.train("--stop-after", 3).err


@pytest.mark.parametrize(
    ("size", "settings", "dtype"),
    [
        ("8b", ["lora.base=nf4"], "bf16"),
        ("8b", ["lora.base=nf4", "export=fp32"], "fp32"),
        ("8b", ["lora.base=bf16"], "fp32"),
        ("1b", ["lora.base=nf4"], "fp32"),
    ],
)
def test_a_large_model_on_nf4_is_exported_in_bf16_unless_asked(size, settings, dtype):
    run = load_run("run.yaml", *settings)
    assert with_export_type(run, Model(size).spec(), None).export.dtype == dtype
