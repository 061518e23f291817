"""What ranks do together besides a step: prepare, evaluate, save, stop and fail."""

import json
import math
import os
import pickle
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lehr
from lehr import hardware
from lehr.checkpoint import checkpoint
from lehr.checkpoint.folder import RunFolder
from lehr.data.hub import Unreachable
from lehr.data.prepare import Preparer
from lehr.distributed import optimizer, watchdog
from lehr.engine.engine import Engine
from lehr.engine.scorer import Scorer
from lehr.history.past import PastChanged
from lehr.objectives.head import Head
from lehr.training.journal import Follower
from tests.support import ranks
from tests.support.files import snapshot
from tests.support.inputs import write_jsonl
from tests.support.matrix import in_full_matrix
from tests.support.models import HYBRID, TINY
from tests.support.processes import NO_COMPILER, wait_for
from tests.support.ranks import Launch, assert_agree, needs_ranks
from tests.support.tensors import assert_same_tensors

pytestmark = needs_ranks
ENDLESS = "phases.0.steps=100000"


def before(owner, name, action):
    """Calls `action(number of the call, *arguments)` before each call."""
    original, calls = getattr(owner, name), []

    def patched(*arguments, **keywords):
        calls.append(None)
        action(len(calls), *arguments)
        return original(*arguments, **keywords)

    setattr(owner, name, patched)


def count_matrices(rank):
    shapes = []
    before(
        optimizer,
        "orthogonalise_in_place",
        lambda _, stack, *settings: (
            shapes.extend([list(stack.shape[1:])] * len(stack)),
            ranks.note(rank, shapes=shapes),
        ),
    )


@pytest.mark.parametrize("layout", ["shard=3", pytest.param("replicate=2 tensor=2", marks=pytest.mark.slow)])
def test_muon_takes_each_matrix_whole_and_once(space, layout):
    """Some have fewer rows than there are ranks, and some are joined from several parameters."""
    rules = [{"match": "*.q.*|*.k.*|*.v.*", "join": True}, {"match": "*a_log", "name": "muon"}]
    space.write(model=HYBRID | {"state_size": 2, "dt_rank": 1}, optimizer={"rules": rules}, lr=2e-3)
    space.train("output=one")
    ranks.train(layout, plant=count_matrices)
    assert_agree(space, "out", "one")
    whole = [[64, 32]] * 7 + [[32, 64]] * 3 + [[2, 64]] * 2 + [[1, 64], [64, 1], [64, 2], [32, 32]]
    seen = [facts["shapes"] for facts in ranks.notes()]
    assert sorted(shape for shapes in seen for shape in shapes) == sorted(whole * 8)
    assert len(seen) == ranks.size_of(layout)


@pytest.mark.slow
def test_an_odd_tied_table_is_exported_whole_and_as_trained(space):
    import transformers  # not at the top, as every rank with a plant imports this module

    space.write(model=TINY | {"vocab_size": 261}, lr=2e-3)
    space.train("output=one")
    ranks.train("tensor=2 pipeline=2", "checkpoint.every=3")
    assert_agree(space, "out", "one")
    model = transformers.AutoModelForCausalLM.from_pretrained("out/final")
    assert model.lm_head.weight is model.model.embed_tokens.weight and len(model.lm_head.weight) == 261
    space.lehr("export", "out/checkpoints/step-8", "exported")
    assert_same_tensors(load_file("exported/model.safetensors"), space.weights())
    for origin in ("out", "one"):
        space.lehr("anneal", f"{origin}/checkpoints/step-8", "--tokens", 256, "--output", f"{origin}-cooled")
    assert_agree(space, "out-cooled", "one-cooled")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["shard=2 tensor=2", "pipeline=2 context=2"])
def test_trained_weights_are_imported_in_parts_and_adapted(space, layout):
    space.write(model=HYBRID)
    space.train("output=base")
    space.write(
        model="base/final",
        tokenizer={"add": ["<a>", "<b>"]},
        lora=3,
        lr=1e-3,
        optimizer={"name": "adamw", "eps": 1e-6},
    )
    space.train("output=one")
    ranks.train(layout)
    assert_agree(space, "out", "one")


def measure_holdings(rank):
    trainer = lehr.Trainer(lehr.load_run("run.yaml"))
    trainer.train_step()
    tensors = [*trainer.engine.weights().values(), *trainer.engine.optimizer.state().values()]
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    outcome = trainer.train()
    ranks.note(rank, held=sum(storages.values()), state=outcome.state, rank_seen=trainer.team.rank)


def test_a_shard_holds_and_saves_only_its_share(space):
    """Through the Python interface."""
    space.write(model=TINY | {"hidden_size": 64}, parallel={"shard": 4}, phases=[{"steps": 2, "seq_len": 32}])
    Launch(4, plant=measure_holdings).finish()
    space.train("output=one", "parallel=")
    whole = sum(file.stat().st_size for file in Path("one/checkpoints/step-2").glob("*.safetensors"))
    for rank, facts in enumerate(ranks.notes()):
        saved = sum(file.stat().st_size for file in Path("out/checkpoints/step-2").glob(f"*-0000{rank}.*"))
        assert (facts["state"], facts["rank_seen"]) == ("finished", rank)
        assert 0.2 * whole < facts["held"] < 0.3 * whole and 0.2 * whole < saved < 0.3 * whole
    assert rank == 3


@pytest.mark.slow
@pytest.mark.parametrize(("samples", "layout"), [(7, "shard=4"), (1, "replicate=2")])
def test_each_validation_sample_counts_once(space, samples, layout):
    write_jsonl(
        "held.jsonl", [{"prompt": "a" * n, "completion": "the kiln cools it"} for n in range(1, samples + 1)]
    )
    space.write(
        chat="bare",
        eval={"sources": {"held": "held.jsonl"}},
        micro_batch=1,
        phases=[{"steps": 1, "seq_len": 32}],
    )
    space.train("output=one")
    ranks.train(layout)
    assert space.column("eval_loss") == pytest.approx(space.column("eval_loss", "one"), rel=1e-5)


def spoil_gradient(rank):
    def spoil(call, own, *_):
        if rank == 1 and call == 3:
            next(iter(own.parameters.values())).grad.view(-1)[0] = math.nan

    before(optimizer.ShardedOptimizer, "step", spoil)


@pytest.mark.parametrize("layout", ["replicate=2", pytest.param("pipeline=2", marks=pytest.mark.slow)])
def test_a_nan_on_one_rank_is_skipped_by_all(space, layout):
    result = ranks.train(layout, plant=spoil_gradient)
    assert space.column("skipped")[2] == "non-finite" and result.err.count("not finite") == 1
    ranks.train(layout, "skip_steps=3", "output=skipping")
    assert_same_tensors(space.weights(), space.weights("skipping"))


def delay_saving(rank):
    if rank == 1:
        before(checkpoint, "save_tensors", lambda *_: time.sleep(0.1))


@pytest.mark.slow
def test_with_one_kept_and_a_slow_rank_a_whole_checkpoint_is_always_there(space):
    space.write(checkpoint={"every": 1, "keep": 1}, parallel={"shard": 2})
    launch, folder, looks = Launch(2, "train", "run.yaml", plant=delay_saving), RunFolder(Path("out")), 0
    wait_for(folder.checkpoint_steps)
    Path("out/checkpoints/mine.txt").write_text("not lehr's")
    while launch.processes[0].is_alive():
        time.sleep(0.002)
        steps = folder.checkpoint_steps()
        try:
            damage = [folder.checkpoint(step).damage() for step in steps]
        except (lehr.Refusal, FileNotFoundError) as error:
            damage = [error]
        if steps == folder.checkpoint_steps():  # none was pruned during the look
            looks += 1
            assert steps and not any(damage)
    launch.finish()
    assert looks > 10 and space.checkpoints() == ["mine.txt", "step-8"]


def test_a_checkpoint_that_lacks_a_part_is_passed_over(space):
    space.write(checkpoint={"every": 2})
    space.train("output=one")
    ranks.train("shard=2", "--stop-after", 4)
    Path("out/checkpoints/step-4/optimizer-00001.safetensors").unlink()
    assert "optimizer-00001.safetensors is missing" in space.lehr("train", "out").err
    assert_agree(space, "out", "one")


def signal_in(place, name, rank):
    if rank == 1:
        before(*place, lambda call, *_: call == 2 and os.kill(os.getpid(), getattr(signal, name)))


@pytest.mark.parametrize(
    ("place", "name"),
    [
        ((Engine, "accumulate"), "SIGTERM"),
        pytest.param((Scorer, "evaluate"), "SIGUSR1", marks=pytest.mark.slow),
        pytest.param((Engine, "accumulate"), "SIGINT", marks=pytest.mark.slow),
    ],
)
def test_a_signal_to_one_rank_saves_on_all(space, place, name):
    space.write(
        eval={"every": 2 if place[1] == "evaluate" else 4, "tokens": 512, "holdout": "5%"}, micro_batch=1
    )
    result = ranks.train("shard=2", "--json", plant=partial(signal_in, place, name), expect=75)
    assert json.loads(result.out)["interrupted_by"] == name
    assert (space.status()["state"], space.checkpoints()) == ("stopped", ["step-2"])
    assert ("eval_pending" in space.metrics()[1]) == (place[1] == "evaluate")
    space.train()
    space.train("output=one")
    assert_agree(space, "out", "one")


def run_a_fast_clock(rank):
    """On which every step takes 100 s, whatever the machine's speed."""

    def ahead(clock):
        return clock() + 100 * len(steps)

    steps = []
    if rank == 1:
        before(Engine, "accumulate", lambda *_: steps.append(None))
        time.time = partial(ahead, time.time)
        time.monotonic = partial(ahead, time.monotonic)


@pytest.mark.slow
def test_ranks_whose_clocks_differ_agree_on_when_to_save_and_stop(space):
    arguments = ENDLESS, "time_limit=30min", "checkpoint.every=5min", "checkpoint.keep=99"
    assert "time_limit" in ranks.train("shard=2", *arguments, plant=run_a_fast_clock, expect=75).out
    folder = RunFolder(Path("out"))
    assert len(folder.checkpoint_steps()) > 1 and folder.newest_whole_step() == space.steps_logged()


def prepare_slowly(rank):
    before(Preparer, "store", lambda *_: (ranks.note(rank), time.sleep(7)))


@pytest.mark.slow
def test_preparation_may_outlast_every_timeout_and_nodes_may_have_their_own_caches(space):
    space.write(tokenizer={"train": 300}, parallel={"timeout": "5s", "heartbeat": "5s"})
    result = Launch(4, "train", "run.yaml", "--stop-after", 1, plant=prepare_slowly, nodes=2).finish()
    assert sorted(path.name for path in Path().glob("rank-*")) == ["rank-0.json", "rank-2.json"]
    assert result.out.count("Stopped after step 1") == 1


def stall(rank):
    if rank == 1:
        before(Engine, "accumulate", lambda call, *_: call == 2 and time.sleep(1000))


@pytest.mark.slow
def test_a_rank_that_stalls_in_a_step_ends_the_run_after_the_timeout(space):
    """Its heart still beats, and the default timeout is longer than this test waits."""
    launch = Launch(2, "train", "run.yaml", "parallel.timeout=3s", plant=stall)
    assert "raise `parallel.timeout`" in launch.finish(expect=1, seconds=120).err
    assert space.status()["state"] == "failed"


def fail_in(place, culprit, rank):
    def fail(call, *_):
        if rank == culprit and call == 3:
            raise ValueError("the planted fault")

    before(*place, fail)


@pytest.mark.parametrize(
    ("place", "culprit", "layout"),
    [
        ((Engine, "accumulate"), 1, "shard=3"),
        pytest.param((Head, "loss"), 1, "pipeline=2", marks=pytest.mark.slow),
        pytest.param((Engine, "accumulate"), 0, "tensor=2", marks=pytest.mark.slow),
        pytest.param((checkpoint.Checkpoint, "write"), 1, "shard=2", marks=pytest.mark.slow),
    ],
)
def test_an_error_on_one_rank_ends_all_and_is_the_one_shown(space, place, culprit, layout):
    space.write(checkpoint={"every": 1})
    launch = Launch(
        ranks.size_of(layout),
        "train",
        "run.yaml",
        f"parallel.{layout}",
        ENDLESS,
        plant=partial(fail_in, place, culprit),
    )
    result = launch.finish(expect=1, seconds=60)
    assert result.err.count("ValueError: the planted fault") == 1 and "Lost contact" not in result.err
    assert space.status()["state"] == "failed"


def test_every_kind_of_refusal_reaches_another_process_whole():
    for sent in (lehr.Refusal("no", "seed"), Unreachable("no answer"), PastChanged("seed", "is now 1", 3)):
        arrived = pickle.loads(pickle.dumps(sent))
        assert (type(arrived), str(arrived), arrived.key) == (type(sent), str(sent), sent.key)


def test_bad_input_is_refused_once_by_all(space):
    Path("data.jsonl").write_text('{"text": "fine"}\n{"text": 3\n')
    result = ranks.train("shard=2", expect=2)
    assert result.err.count("lehr: ") == 1 and "data.jsonl:2" in result.err and not Path("out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
def test_a_lost_rank_ends_the_others_with_one_message(space, name):
    launch = Launch(3, "train", "run.yaml", ENDLESS, "parallel={shard: 3, heartbeat: 5s}")
    wait_for(space.steps_logged)
    os.kill(launch.processes[1].pid, getattr(signal, name))
    wait_for(lambda: not launch.processes[0].is_alive() and not launch.processes[2].is_alive())
    launch.processes[1].kill()
    result = launch.finish([1, -signal.SIGKILL, 1])
    assert result.err.count("Lost contact") == 1 and "Traceback" not in result.err
    assert name == "SIGKILL" or "for 5 s" in result.err
    assert space.status()["state"] == "failed"


def notice_late(late, rank):
    """Such a rank hears of the loss in a collective, and not from its watchdog."""
    if rank == late:
        before(Engine, "accumulate", lambda *_: setattr(watchdog, "BEAT_SECONDS", 5))


@pytest.mark.slow
@pytest.mark.parametrize("late", [0, 1])
def test_a_lost_store_ends_all_with_one_message_whoever_notices_first(space, late):
    launch = Launch(2, "train", "run.yaml", ENDLESS, plant=partial(notice_late, late))
    wait_for(lambda: space.steps_logged() > 30)
    del launch.store
    assert launch.finish(expect=1, seconds=60).err.count("Lost contact") == 1


def test_a_finished_run_is_left_alone_by_any_number_of_ranks(space):
    space.train()
    files = snapshot("out")
    assert ranks.train("shard=2").out.count("already finished") == 1
    assert snapshot("out") == files


def take_bf16(rank):
    hardware.cpu_has_bf16 = lambda: True


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["shard=2", "shard=2 tensor=2", "replicate=2 pipeline=2 context=2"])
def test_bf16_agrees_to_its_own_rounding(space, bf16_cpu, layout):
    space.write(model=HYBRID, precision="bf16", compile=False, lr=1e-3)
    space.train("output=one")
    ranks.train(layout, plant=take_bf16)
    assert space.column("loss") == pytest.approx(space.column("loss", "one"), rel=3e-3)
    assert {weight.dtype for weight in space.weights().values()} == {torch.float32}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "how"), [("shard=2 tensor=2", "selective"), in_full_matrix("pipeline=2 context=2", "full")]
)
def test_compiled_blocks_agree(space, layout, how):
    space.write(model=HYBRID, lr=2e-3)
    space.train("output=one")
    assert "does not work" not in ranks.train(layout, "compile=true", f"recompute={how}").err
    assert_agree(space, "out", "one")


@pytest.mark.slow
def test_without_a_compiler_all_ranks_do_without(space):
    result = space.process("train", "run.yaml", "--nproc", 2, "compile=true", env=NO_COMPILER)
    assert result.err.count("torch.compile does not work") == 1
    assert not lehr.load_run("out").compile


def train_own_run(output, rank):
    try:
        lehr.Trainer(lehr.load_run("run.yaml", f"output={output.format(rank)}", f"seed={rank}")).train()
    except lehr.Refusal as refusal:
        ranks.note(rank, key=refusal.key)


def test_ranks_with_runs_of_their_own_train_alone_and_never_each_others(space):
    Launch(2, plant=partial(train_own_run, "own-{}")).finish()
    space.train("seed=1")
    space.assert_same_run("own-1", "out")
    Launch(2, plant=partial(train_own_run, "shared")).finish()
    assert ranks.notes() == [{"key": "seed"}] * 2 and not Path("shared").exists()


def note_saves(rank):
    before(RunFolder, "prune", lambda *_: time.sleep(0.2))
    before(Follower, "open", lambda *_: time.sleep(0.5))
    saves = []
    watch = lehr.Callback()
    watch.on_save = lambda trainer, path: saves.append([trainer.step, path.name, path.exists()])
    trainer = lehr.Trainer(lehr.load_run("run.yaml", "checkpoint.every=3"), [watch])
    trainer.train(stop_after=7)
    trainer.train(stop_after=7)  # with nothing to do, the first rank is done at once
    ranks.note(rank, saves=saves)


@pytest.mark.slow
def test_ranks_of_unequal_speed_hear_of_a_save_at_the_same_step(space):
    Launch(2, plant=note_saves).finish()
    first, second = ranks.notes()
    assert first == second and [save[1:] for save in first["saves"]] == [
        [f"step-{n}", True] for n in (3, 6, 7)
    ]


def test_a_run_folders_own_layout_binds_no_other_launch(space):
    ranks.train("tensor=2", "--stop-after", 2)

    def layout(devices, *overrides):
        return space.json("plan", "out", "--devices", devices, *overrides).get("layout")

    assert layout(2) == "{tensor: 2}"
    assert layout(3, "parallel.shard=3") == "{shard: 3}" and layout(2, "parallel.context=2") == "{context: 2}"
    space.lehr("batch", "run.yaml", "parallel.tensor=3")
    space.lehr("train", "out", "parallel.timeout=20min")
    assert "already finished" in space.train("parallel.pipeline=2").out
    assert "takes a multiple of 2" in space.refusal("parallel.pipeline=2", "phases.0.steps=9")
