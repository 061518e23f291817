"""What earlier versions stored still opens, and what a later one stores is refused clearly.

Each folder in tests/stored was written by a release, the first for each format, and is never written again.
A run there is stopped after 3 of 6 steps; expected.json has the losses with which that release went on.
"""

import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest

from tests.support import ranks
from tests.support.files import REPOSITORY, snapshot
from tests.support.ranks import needs_ranks

STORED = REPOSITORY / "tests/stored"
RUNS = {"checkpoint-1": 1, "checkpoint-1-samples": 1, "checkpoint-2": 2, "checkpoint-3": 3}
RUNS |= {"hybrid": 1, "lora-chats": 1}  # Mamba, attention and DeltaNet with dropout; adapters and new tokens
RUNS |= {"store-2": 1}  # checksums of a store and of the run folder; the second rules, and a barred turn
RUNS |= {"general": 1}  # a model that transformers computes; its base is gone
RUNS |= {"checkpoint-4": 4}  # thin, on NF4, with new tokens in a frozen table; its base has moved with it
RUNS |= {"8bit-state": 4}  # of AdamW and Muon
HERMES = (
    "hermes train --config model.mal -t bytes.json -d input.jsonl -o out --seq-len 16 -b 2 --grad-accum 2 "
    "--max-steps 6 --warmup-steps 2 --lr 0.01 device=cpu precision=fp32 cache=cache --resume"
)


def unpack(name):
    """Its paths lead to where it was made, so they are given anew, as after any move."""
    shutil.copytree(STORED / name, ".", dirs_exist_ok=True)
    return "train", "out", f"sources.data.path={next(Path().glob('input.*'))}", "cache=cache"


def assert_ends_as_it_did(space):
    assert space.column("loss") == pytest.approx(json.loads(Path("expected.json").read_text()), abs=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes_on_its_stored_tokens(space, name):
    command = unpack(name)
    assert json.loads(Path("out/checkpoints/step-3/checkpoint.json").read_text())["format"] == RUNS[name]
    stores, past = snapshot("cache/stores"), space.metrics()
    own_format = ["--format", "lehr"] if name == "hybrid" else []  # transformers has nothing like it
    space.lehr("export", "out/checkpoints/step-3", "exported", *own_format)
    assert "Training loss" in Path(space.json("report", "out")["output"]).read_text(encoding="utf-8")
    result = space.lehr(*command)
    assert "Resuming after step 3" in result.out and "Tokenizing" not in result.err
    assert snapshot("cache/stores") == stores and space.metrics()[:3] == past
    assert_ends_as_it_did(space)


@pytest.mark.parametrize("name", ["checkpoint-1", "checkpoint-1-samples", "lora-chats", "store-2"])
def test_a_stored_run_whose_cache_is_gone_gets_the_same_tokens_again(space, name):
    command = unpack(name)
    (old,) = Path("cache").rename("old").glob("stores/*/")
    space.lehr(*command)
    (new,) = Path("cache").glob("stores/*/")
    for path in old.glob("*.bin"):
        assert (new / path.name).read_bytes() == path.read_bytes()
    assert_ends_as_it_did(space)


@needs_ranks
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("checkpoint-2", "shard=2"),
        ("checkpoint-2", "shard=3"),
        ("hybrid", "shard=2 pipeline=2"),
        ("lora-chats", "tensor=2"),
    ],
)
def test_a_stored_run_resumes_on_ranks(space, name, layout):
    size = ranks.size_of(layout)
    result = ranks.Launch(size, *unpack(name), *ranks.overrides_of(layout)).finish()
    assert "Resuming after step 3" in result.out
    assert space.status()["world_size"] == size
    assert_ends_as_it_did(space)


@pytest.mark.slow
def test_a_stored_run_with_adapters_goes_on_without_its_base(space):
    command = unpack("lora-chats")
    shutil.rmtree("base")
    space.lehr(*command, "--stop-after", 4, "lora.base=fp32", "checkpoint.self_contained=false")
    assert json.loads(Path("out/checkpoints/step-4/checkpoint.json").read_text())["format"] == 1
    assert "Edits" not in space.lehr(*command).err
    assert_ends_as_it_did(space)


def test_a_stored_run_of_hermes_train_resumes_with_its_optimizer(space):
    unpack("hermes")
    stores = snapshot("cache/stores")
    result = space.lehr(*HERMES.split())
    assert re.findall(r" step=(\d)/6", result.out) == ["4", "5", "6"]
    assert "starts fresh" not in result.err
    assert snapshot("cache/stores") == stores
    assert_ends_as_it_did(space)


@pytest.mark.slow
def test_a_stored_run_of_dpo_finds_its_references_values_and_weights(space):
    command = unpack("reference-1")
    shutil.rmtree("out/phases/first")
    assert "the reference's" not in space.lehr(*command, "--stop-after", 4).err
    shutil.move("out/reference/step-1.safetensors", "values")
    assert "Computing the reference's" in space.lehr(*command).err
    assert_ends_as_it_did(space)


def test_a_stored_run_resumes_with_its_plugins_optimizer(space):
    result = space.lehr(*unpack("plugin-optimizer"), "--plugin", "plugin.py")
    assert "Resuming after step 3" in result.out and "Note" not in result.err.replace("Note: Edits", "")
    assert_ends_as_it_did(space)


def test_a_stored_run_of_grpo_shows_its_answers_and_samples_on_as_it_did(space):
    command = unpack("answers-1")
    groups = space.json("batch", *command[1:], "--step", 3)["groups"]
    rewards = [answer["reward"] for group in groups for answer in group["answers"]]
    assert sum(rewards) / len(rewards) == space.column("reward")[2]
    assert "Resuming after step 3" in space.lehr(*command).out
    assert_ends_as_it_did(space)


@pytest.mark.parametrize("name", ["model-1", "model-2"])
def test_a_stored_model_in_lehrs_own_format_gives_its_loss(space, name):
    unpack(name)
    expected = json.loads(Path("expected.json").read_text())
    assert space.json("eval", "model", "--data", "input.jsonl")["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "pattern", "command"),
    [
        ("checkpoint-1", "out/record.json", ()),
        ("checkpoint-1", "out/checkpoints/step-3/checkpoint.json", ()),
        ("checkpoint-1", "cache/stores/*/store.json", ()),
        ("checkpoint-3", "out/events.jsonl", ("report", "out")),
        ("model-1", "model/config.json", ("generate", "model")),
    ],
)
@pytest.mark.parametrize("has_new_files", [False, True])
def test_a_newer_format_is_refused_and_left_alone(space, name, pattern, command, has_new_files):
    train, (path,) = unpack(name), Path().glob(pattern)
    path.write_text(path.read_text().replace('"format": 1', '"format": 99', 1))
    if (checksums := path.with_name("checksums.json")).exists():
        changed = {path.name: hashlib.sha256(path.read_bytes()).hexdigest()}
        checksums.write_text(json.dumps(json.loads(checksums.read_text()) | changed))
    for file in [*path.parent.glob("*.safetensors"), *path.parent.glob("*.bin")] if has_new_files else ():
        file.rename(f"{file}.new")
    before = snapshot("out")
    message = space.lehr(*command or train, expect=2).err
    assert "has format 99" in message and "Upgrade lehr" in message and snapshot("out") == before
