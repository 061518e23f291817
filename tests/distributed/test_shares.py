"""Ranks share the drawing of initial weights, the check of a checkpoint and the writing of an export.

No step is trained, so every layout must give the very bytes that one process gives.
"""

import errno
import hashlib
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lehr
from lehr.checkpoint import shards
from lehr.checkpoint.folder import RunFolder
from lehr.distributed.team import Team
from lehr.formats import hf_weights
from lehr.formats.writers import Writers
from lehr.model.initialise import initial_weights
from lehr.training import journal, trainer
from tests.support import ranks
from tests.support.files import contents
from tests.support.general_models import save_general
from tests.support.matrix import in_full_matrix
from tests.support.ranks import Launch, needs_ranks
from tests.support.tensors import assert_same_tensors

pytestmark = needs_ranks
slow = partial(pytest.param, marks=pytest.mark.slow)

DENSE = {"hidden_size": 24, "layers": 4, "heads": 4, "kv_heads": 2, "head_dim": 6, "ffn_size": 91}
MIXTURE = DENSE | {"layers": 2, "experts": 4, "active_experts": 2, "expert_size": 60}
MODELS = {
    "dense": DENSE | {"vocab_size": 263},
    "hybrid": DENSE | {"pattern": ["mamba", "attention"], "state_size": 3, "tie_embeddings": False},
    "mixture": MIXTURE,
    "few experts": MIXTURE | {"experts": 3},  # so each is cut
}
UNTRAINED = {"phases": [{"name": "main", "steps": 3, "seq_len": 16}], "skip_steps": "1-3", "eval": "off"}
UNTRAINED |= {"report": {"tensorboard": False, "sample_tokens": 0}, "checkpoint": {"every": 1, "keep": 9}}
PARTS = ("drawn", "checked", "written", "read back", "sealed")


def after(owner, name, action):
    """Calls `action(result, *arguments)` after each call."""
    original = getattr(owner, name)

    def patched(*arguments, **keywords):
        result = original(*arguments, **keywords)
        action(result, *arguments)
        return result

    setattr(owner, name, patched)


def assert_starts_as_one_process(started):
    """Copies too, which no export shows."""
    job = started.job
    whole = dict(initial_weights(job.setup.parameters, job.run.seed, job.run.init))
    own = started.engine.weights()
    places = started.engine.placement.shards
    assert_same_tensors(own, {name: whole[name][places[name]] for name in own})


def count_work(layout, rank):
    """In a new run, its resume and its final export."""
    work = []

    def note_hashed(_, file, kind):
        if file.name.endswith(".safetensors"):
            work.append(("checked" if kind == "sha256" else "sealed", file.tell()))

    def done(part):
        return sum(amount for name, amount in work if name == part)

    after(sys.modules["lehr.model.initialise"], "_draw", lambda x, *_: work.append(("drawn", x.numel())))
    after(hashlib, "file_digest", note_hashed)
    after(shards, "_bytes_of", lambda data, *_: work.append(("written", len(data))))
    after(hf_weights.StoredWeights, "shard", lambda x, *_: work.append(("read back", x.nbytes)))
    run = lehr.load_run("run.yaml", *ranks.overrides_of(layout))
    started = lehr.Trainer(run)
    found = {"drawn": done("drawn")}
    assert_starts_as_one_process(started)
    started.train(stop_after=1)
    work.clear()
    resumed = lehr.Trainer(run)
    found["checked"] = done("checked")
    after(trainer.Trainer, "_save", lambda *_: work.clear())
    resumed.train()
    ranks.note(rank, **{part: done(part) for part in PARTS} | found)


def size_of_tensors(folder):
    return sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))


def assert_same_exports(left="out", right="one"):
    """But for the card, which names the run. The seals have each file's checksum."""
    for model in ("final", "phases/main"):
        found, expected = (contents(Path(run, model)) | {Path("README.md"): b""} for run in (left, right))
        assert found == expected
        sealed = RunFolder(Path(left)).sealed_model(Path(left, model))
        assert set(map(Path, sealed.sealed_files)) == found.keys() and not sealed.damage()


@pytest.mark.parametrize(
    ("model", "layout", "nodes"),
    [
        slow("few experts", "replicate=2 shard=2", 2),
        in_full_matrix("dense", "shard=2", 1),
        in_full_matrix("dense", "replicate=2 pipeline=2", 2),
        in_full_matrix("dense", "replicate=3", 1),
        in_full_matrix("hybrid", "shard=2 tensor=2", 2),
        in_full_matrix("hybrid", "context=2 pipeline=2 schedule=interleaved", 1),
        in_full_matrix("mixture", "replicate=4 expert=2", 1),
        in_full_matrix("mixture", "shard=2 tensor=2 expert=2", 1),
        in_full_matrix("mixture", "replicate=2 tensor=2", 1),
        in_full_matrix("few experts", "tensor=2 pipeline=2", 1),
    ],
)
def test_each_rank_does_its_share_and_the_bytes_are_those_of_one_process(space, model, layout, nodes):
    settings = UNTRAINED | {"model": MODELS[model], "export": {"shard_bytes": 30_000}}
    space.write(**settings, init={"std": 0.1})  # so that no matrix is zero
    space.train("output=one")
    count = ranks.size_of(layout)
    Launch(count, plant=partial(count_work, layout), nodes=nodes).finish()
    assert_same_exports()

    values = sum(
        x.numel() for file in Path("out/final").glob("*.safetensors") for x in load_file(file).values()
    )
    wholes = {"drawn": values, "written": 4 * values, "read back": 4 * values}
    wholes |= {"checked": size_of_tensors("out/checkpoints/step-1"), "sealed": size_of_tensors("out/final")}
    notes = ranks.notes()
    assert len(notes) == count
    for part, whole in wholes.items():
        amounts = [note[part] for note in notes]
        # No constant is drawn. Each rank draws the routers, and both ends of a pipeline a tied table.
        assert sum(amounts) == pytest.approx(whole, rel=0.2 if part == "drawn" else 0), part
        if part != "checked" or layout != "replicate=3":  # whose checkpoint has two files
            assert max(amounts) < 1.6 * whole / count, part


@pytest.mark.parametrize(
    ("base", "layout"), [in_full_matrix("mixture", "shard=3"), in_full_matrix("ernie4_5_moe", "shard=2")]
)
def test_a_base_in_nf4_is_exported_as_by_one_process(space, base, layout):
    if base in MODELS:
        space.write(**UNTRAINED, model=MODELS[base], output="hf", init={"std": 0.1})
        space.train()
    else:
        save_general(base)
    lora = {"rank": 3, "base": "nf4", "tables": "bf16"}
    space.write(**UNTRAINED, model="hf", tokenizer=None, lora=lora, export={"dtype": "bf16"})
    space.train("output=one")
    ranks.train(layout)
    assert_same_exports()


def test_no_file_is_written_from_two_nodes_and_no_source_is_fetched_twice_on_one():
    files = {name: [f"{name}{n}" for n in range(6)] for name in "abcd"}
    sizes = {key: 1 + n for keys in files.values() for n, key in enumerate(keys)}
    nodes = [[0, 2], [1, 3]]

    def source(key):
        return key[0], int(key[1]) // 2

    owners = {}
    for rank in range(5):
        team = Team()
        team.rank = rank
        for key in Writers(team, nodes).own_keys(files, sizes, source):
            assert owners.setdefault(key, rank) == rank
    assert owners.keys() == sizes.keys() and set(owners.values()) == {0, 1, 2, 3}
    assert all(len({owners[key] % 2 for key in keys}) == 1 for keys in files.values())
    assert len({(source(key), rank) for key, rank in owners.items()}) == len(set(map(source, sizes)))


def test_shares_that_are_written_in_any_order_make_the_same_file():
    tensors = {"a": torch.randn(3).half(), "b": torch.randn(2, 5), "c": torch.randn(0), "d": torch.randn(())}
    shards.write_in_turn(Path("whole"), tensors, tensors.get)
    for share in (["a"], ["c", "b"], ["d"]):
        shards.write_in_turn(Path("shared"), tensors, tensors.get, share=share)
    assert Path("shared").read_bytes() == Path("whole").read_bytes()


def flip_last_byte(path):
    content = bytearray(Path(path).read_bytes())
    content[-1] ^= 1
    Path(path).write_bytes(content)


def note_start(rank):
    after(trainer.Trainer, "__init__", lambda _, started, *__: ranks.note(rank, step=started.step))


@pytest.mark.slow
def test_damage_in_any_ranks_share_is_told_once_and_all_resume_the_same_step(space):
    """A checkpoint of one process has two large files, and so one for each rank."""
    phases = [{"name": "main", "steps": 4, "seq_len": 16}]
    space.write(**UNTRAINED | {"phases": phases, "skip_steps": "1-4"})
    space.train("--stop-after", 3)
    damaged = {3: "model.safetensors", 2: "optimizer.safetensors"}
    for step, name in damaged.items():
        flip_last_byte(f"out/checkpoints/step-{step}/{name}")
    told = ranks.train("shard=2", plant=note_start).err
    for step, name in damaged.items():
        assert told.count(f"step-{step}: {name} fails its checksum") == 1
    assert ranks.notes() == [{"step": 1}] * 2


def see_a_damaged_copy(rank):
    """As a node with a disk of its own does."""

    def redirect(name):
        original = getattr(Path, name)

        def redirected(path, *arguments, **keywords):
            return original(Path(str(path.absolute()).replace(theirs, own)), *arguments, **keywords)

        setattr(Path, name, redirected)

    theirs = f"{Path.cwd()}/out/"
    own = f"{Path.cwd()}/copy/"
    journal.SHARED_FOLDER_SECONDS = 0
    if rank:
        redirect("open")
        redirect("stat")


@pytest.mark.slow
def test_a_node_with_a_copy_of_its_own_costs_no_checkpoint(space):
    space.write(**UNTRAINED)
    space.train("--stop-after", 1)
    shutil.copytree("out", "copy")
    for path in Path("copy/checkpoints/step-1").glob("*.safetensors"):
        flip_last_byte(path)
    told = ranks.train("replicate=2", plant=see_a_damaged_copy, expect=1).err
    assert told.count("Put `output` on a shared disk") == 1 and "damaged" not in told
    assert space.checkpoints() == ["step-1"]


def spoil_export(fault, culprit, rank):
    def write(path, outline, fetch, **share):
        if ".final" not in str(path):
            return shards.write_in_turn(path, outline, fetch, **share)
        if fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "full":
            raise OSError(errno.ENOSPC, "No space left on device")
        return shards.write_in_turn(path, outline, lambda key: fetch(key) + 1, **share)

    if rank == culprit:
        hf_weights.write_in_turn = write


@pytest.mark.parametrize(
    ("fault", "culprit", "message"),
    [
        slow("full", 1, "No space left on device. What was saved before is intact."),
        in_full_matrix("wrong", 1, "has the wrong weights"),
        in_full_matrix("full", 0, "No space left on device. What was saved before is intact."),
        in_full_matrix("killed", 1, "Lost contact"),
    ],
)
def test_a_fault_of_one_writer_ends_all_with_one_message(space, fault, culprit, message):
    space.write(**UNTRAINED)
    launch = Launch(2, "train", "run.yaml", "parallel.shard=2", plant=partial(spoil_export, fault, culprit))
    told = launch.finish([1, -signal.SIGKILL if fault == "killed" else 1], seconds=120).err
    assert told.count("lehr: ") == told.count(message) == 1 and "Traceback" not in told
    assert space.status()["state"] == "failed" and Path("out/final").exists() == (fault == "wrong")
    space.train()
    space.train("output=one")
    assert_same_exports()


def differ_in_kind(rank):
    torch.backends.cpu.get_cpu_capability = lambda: ("AVX2", "DEFAULT")[rank]
    after(hf_weights, "write_in_turn", lambda *_: ranks.note(rank, writer=rank))


@pytest.mark.parametrize("layout", [in_full_matrix("shard=2")])
def test_among_machines_of_different_kinds_the_first_writes_alone(space, layout):
    space.write(**UNTRAINED)
    space.train("output=one")
    ranks.train(layout, plant=differ_in_kind)
    assert ranks.notes() == [{"writer": 0}]
    assert_same_exports()
