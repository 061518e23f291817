"""Runs on pairs and labelled answers: what they learn, and that their reference is always the true one."""

import math
import shutil
import signal
from pathlib import Path

import pytest
import torch

import lehr
from lehr.engine.engine import Engine
from lehr.kernels.head_loss import cross_entropy
from lehr.kernels.native import library
from lehr.model import Transformer
from lehr.saved import SavedModel
from tests.support.chats import write_base
from tests.support.models import HYBRID, QWEN3_5, TINY
from tests.support.preferences import after_imitation, write_run
from tests.support.ranks import assert_agree
from tests.support.tensors import assert_same_tensors

slow = pytest.mark.slow
LN_2 = pytest.approx(math.log(2), abs=1e-6)
ROW_LOSSES = Engine.row_losses
ON_BASE = {"model": "base", "tokenizer": None}


def log_probabilities(folder, batch):
    model = SavedModel.open(folder).load("cpu")
    with torch.no_grad():
        logits = model.logits(model(torch.from_numpy(batch.input_ids)))
    return -cross_entropy(logits, torch.from_numpy(batch.labels)).sum(1)


def scored_rows(monkeypatch, then=lambda count: None):
    """Has the number of rows of each batch that is scored."""
    counts = []

    def counting(engine, batch, *options):
        counts.append(len(batch.labels))
        then(len(counts))
        return ROW_LOSSES(engine, batch, *options)

    monkeypatch.setattr(Engine, "row_losses", counting)
    return counts


def test_dpo_starts_at_ln_2_and_falls_whatever_the_dropout(space):
    write_run(space, steps=8, model=TINY | {"dropout": 0.3})
    assert "reference's log-probabilities" in space.train().err
    first, *_, last = space.metrics()
    assert (first["loss"], first["margin"], first["accuracy"]) == (LN_2, pytest.approx(0, abs=1e-6), 0)
    assert last["loss"] < 0.5 and last["eval_loss"] < 0.5
    assert last["eval_accuracy"] == 1 and last["eval_margin"] > 0.4
    assert last["margin"] == pytest.approx(last["chosen_reward"] - last["rejected_reward"], abs=1e-6)


def test_the_reference_has_the_adapter_of_the_phase_before_and_equals_a_live_one(space):
    write_base()
    settings = after_imitation(steps=2)
    settings["phases"].append(settings["phases"][1] | {"name": "again"})
    write_run(space, **settings | ON_BASE, lora=4, eval={"holdout": "10%"})
    trainer = space.trainer()
    trainer.train()
    assert space.column("loss")[2::2] == [LN_2, LN_2]

    held_out = trainer.job.corpus.training["data"].held_out
    batch = held_out.batch(held_out.numbers(48), 48)
    for step, reference, model in ((4, "sft", "main"), (6, "main", "again")):
        trained = log_probabilities(f"out/phases/{model}", batch)
        rewards = 0.1 * (trained - log_probabilities(f"out/phases/{reference}", batch))
        margins = rewards[::2] - rewards[1::2]
        line = space.metrics()[step - 1]
        assert line["eval_margin"] == pytest.approx(margins.mean().item(), abs=1e-5)
        assert line["eval_margin"] > 1e-3
        assert line["eval_loss"] == line["eval_losses"]["data"]
        assert line["eval_loss"] == pytest.approx(-margins.sigmoid().log().mean().item(), abs=1e-5)
    assert [list(line["eval_losses"]) for line in space.metrics()[1:4:2]] == [["chats"], ["chats", "data"]]

    portion = trainer.job.corpus.training["data"].training
    parts = (batch, portion.batch(portion.numbers(48), 48))
    final = torch.cat([log_probabilities("out/final", part) for part in parts])
    ratios = final - torch.cat([log_probabilities("out/phases/sft", part) for part in parts])
    means = final / torch.cat([torch.from_numpy(part.labels >= 0).sum(1) for part in parts])
    found = space.json("eval", "out", "--data", "pairs.jsonl", "--reference", "out/phases/sft")
    assert found["samples"] == 120
    for name, values in (("preference", means), ("reward", ratios)):
        margins = values[::2] - values[1::2]
        assert found[f"{name}_accuracy"] == pytest.approx((margins > 0).float().mean().item())
        assert found[f"{name}_margin"] == pytest.approx(margins.mean().item(), abs=1e-5)


def test_a_run_that_is_stopped_in_the_references_pass_and_after_it_scores_each_row_once(space, monkeypatch):
    write_run(space, eval="off")
    counts = scored_rows(monkeypatch)
    space.train("output=unbroken")
    assert sum(counts) == 4 * 10, "only what the plan takes"

    again = scored_rows(monkeypatch, lambda count: count == 2 and signal.raise_signal(signal.SIGINT))
    outcome = space.trainer().train()
    assert (outcome.state, outcome.step, len(again)) == ("stopped", 0, 2)
    space.trainer().train(stop_after=2)
    space.train()
    assert again == counts
    space.assert_same_run("out", "unbroken")


@slow
@pytest.mark.parametrize("lora", [None, 4])
def test_a_raised_budget_and_a_damaged_file_get_the_reference_from_the_base(space, lora):
    write_base()
    write_run(space, steps=6, **ON_BASE, lora=lora)
    space.train("output=unbroken")
    space.train("phases.0.steps=2")
    assert not Path("out/reference/step-0-weights.safetensors").exists()
    space.trainer().train(stop_after=3)
    kept = Path("out/reference/step-0.safetensors")
    content = kept.read_bytes()
    kept.write_bytes(content[:-2] + bytes([content[-2] ^ 1, content[-1]]))
    assert "fails its checksum, so the reference scores its answers again" in space.train().err
    assert kept.read_bytes() == content
    assert space.column("margin") == space.column("margin", "unbroken")
    assert_same_tensors(space.weights(), space.weights("unbroken"))

    if not lora:  # else no launch gets past another base
        write_base()
        assert "which was in its base" in space.train("phases.0.steps=7", expect=1).err
        assert space.steps_logged() == 6


@slow
def test_a_later_phase_and_its_cool_down_find_their_reference_wherever_it_is_left(space):
    write_run(space, **after_imitation(steps=5), checkpoint={"keep": 1}, eval="off")
    space.train("output=unbroken")
    expected = space.column("margin", "unbroken")
    space.train("phases.1.steps=2")
    shutil.move("out/phases/sft", "sft")
    space.lehr("anneal", "out", "--tokens", 2 * 5 * 48, "--output", "cooled")
    assert space.column("margin", "cooled")[4] == expected[4]

    Path("out/reference/step-2-weights.safetensors").write_bytes(b"lost")
    message = space.train(expect=1).err
    assert "step-2-weights.safetensors" in message and "no copy is left" in message
    shutil.move("sft", "out/phases/sft")
    space.train()
    assert space.column("margin") == expected


def test_values_of_other_weights_are_not_taken(space):
    write_run(space, steps=1, eval="off")
    space.train("output=other", "seed=1", "sources.data.shuffle=false")
    trainer = space.trainer("seed=2", "sources.data.shuffle=false")
    trainer.train(stop_after=0)
    shutil.copytree("other/reference", "out/reference")
    assert trainer.train_step()["loss"] == LN_2


@slow
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("dpo", {"model": HYBRID}),
        ("kto", {"model": QWEN3_5}),
        ("dpo", ON_BASE | {"lora": {"rank": 4, "base": "nf4"}}),
        ("dpo", {"model": "hf", "tokenizer": None, "lora": 4}),
    ],
    ids=["mamba", "deltanet", "nf4", "transformers"],
)
def test_any_model_starts_without_a_margin_and_resumes_bit_for_bit(space, method, settings):
    write_base(hidden_size=64)
    if settings["model"] == "hf":
        pytest.importorskip("transformers")
        from tests.support.general_models import save_general

        save_general("opt", dropout=0.3)
    write_run(space, method, steps=3, **settings, eval="off")
    space.train("output=unbroken")
    space.trainer().train(stop_after=1)
    space.train()
    space.assert_same_run("out", "unbroken")
    assert space.metrics()[0]["chosen_reward"] == pytest.approx(0, abs=1e-5)
    assert space.metrics()[-1]["chosen_reward"] != pytest.approx(0, abs=1e-3)


@slow
@pytest.mark.skipif(not (library.IS_SUPPORTED and shutil.which("g++")), reason="needs Linux and g++")
def test_the_prefix_tree_serves_the_reference_and_the_steps_alike(space, monkeypatch):
    write_run(
        space, steps=2, model=TINY | {"heads": 2, "kv_heads": 1, "head_dim": 32}, report={"sample_tokens": 0}
    )
    space.train("output=in_rows", "micro_batch=64")
    monkeypatch.setattr(Transformer, "forward", None)
    space.train("kernels.cpu=native", "micro_batch=96 tokens")
    assert_agree(space, "out", "in_rows", absolute=2e-5)


@slow
@pytest.mark.parametrize("freeze", [None, ["embedding"]])
def test_fp16_has_the_gradients_of_fp32(space, freeze):
    write_run(space, "simpo", steps=1, freeze=freeze, eval="off")
    plain = space.trainer("output=plain").train_step()
    narrow = space.trainer("precision=fp16").train_step()
    assert narrow["loss_scale"] > 1
    assert narrow["grad_norm"] == pytest.approx(plain["grad_norm"], rel=5e-3)


def test_a_term_is_a_mean_over_targets(space):
    write_run(space, {"name": "simpo", "terms": {"three": 0.5}}, steps=1, eval="off")
    plugins = {"three": lambda forward: torch.full(forward.labels.shape, 3.0)}
    line = lehr.Trainer(lehr.load_run("run.yaml"), plugins=plugins).train_step()
    plain = space.trainer("output=plain", "phases.0.objective=simpo").train_step()
    assert (line["three"], line["loss"]) == pytest.approx((3, plain["loss"] + 1.5))


def test_what_could_not_work_is_refused(space):
    write_run(space, "kto")
    assert "z_loss: belongs to the objective `next_token`" in space.refusal("z_loss=1e-4")
    assert "at least two" in space.refusal("phases.0.samples_per_step=1")
