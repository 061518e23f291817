"""A run that transformers' Trainer has begun ends in lehr as it would have ended there."""

from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

from lehr.formats.trainer_checkpoint import TrainerCheckpoint
from lehr.saved import SavedModel
from tests.support import ranks
from tests.support.inputs import Payload
from tests.support.mixtures import MIXTURES, save_mixture
from tests.support.ranks import assert_agree, needs_ranks
from tests.support.transformers_oracle import MODELS, save_theirs, stored

LR = {"peak": 0.01, "warmup": 2, "decay": "cosine", "start_at_zero": True}


def begin(space, name="llama3", **settings):
    """Every step has the same four rows, so their order cannot matter."""
    model = save_mixture(name) if name in MIXTURES else save_theirs(name)
    ids = torch.randint(257, (4, 16))
    sizes = {"max_steps": 8, "per_device_train_batch_size": 4, "save_steps": 4, "warmup_steps": 2}
    recipe = {"learning_rate": 0.01, "lr_scheduler_type": "cosine", "adam_beta2": 0.95, "weight_decay": 0.1}
    arguments = transformers.TrainingArguments("theirs", use_cpu=True, disable_tqdm=True, **sizes, **recipe)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": r, "labels": r} for r in ids]
    )
    trainer.train()
    torch.save([{"input_ids": ids, "labels": ids}], "rows.pt")
    usual = {"sources": {"rows": "rows.pt"}, "tokens_per_step": 64, "phases": None, "eval": "off", "lr": LR}
    space.write(**usual | {"take_over": "theirs/checkpoint-4", "model": None, "tokenizer": None} | settings)
    return trainer


def test_the_run_ends_with_the_trainers_own_weights(space):
    begin(space)
    notice = space.train("--stop-after", 6).err
    assert "Taking over after step 4" in notice and "data order differs" in notice and "→" not in notice
    Path("theirs").rename("moved")
    space.train()
    assert space.column("step") == [5, 6, 7, 8]
    assert_close(space.weights(), stored("moved/checkpoint-8"), rtol=0, atol=2e-5)


@pytest.mark.slow
def test_the_moments_may_go_into_8_bits_in_main_memory(space):
    begin(space, optimizer={"state": "8bit", "offload": True})
    space.train()
    before = stored("theirs/checkpoint-4")
    for name, weight in stored("theirs/checkpoint-8").items():
        assert (space.weights()[name] - weight).norm() < 0.05 * (weight - before[name]).norm(), name


@pytest.mark.slow
@pytest.mark.parametrize(("name", "key"), [("Mixtral", "balance_weight"), ("GLM-4.5", "balance_rate")])
def test_a_mixture_ends_with_them_too_without_a_balance(space, name, key):
    begin(space, name)
    assert f"model.{key}: 0 → " in space.lehr("plan", "run.yaml").err
    assert "→" not in space.train(f"model.{key}=0").err
    assert_close(stored("out/final"), stored("theirs/checkpoint-8"), rtol=0, atol=1e-4)

    state = torch.load("theirs/checkpoint-4/optimizer.pt")
    state["param_groups"][0]["params"] *= 3
    torch.save(state, "theirs/checkpoint-4/optimizer.pt")
    assert "moments for each expert apart" in space.refusal("output=other")


def test_a_later_phase_is_found_by_its_length_or_its_name(space):
    phases = [{"name": "base", "steps": 20}, {"name": "cool", "steps": 8, "lr": LR, "reset_optimizer": True}]
    begin(space, phases=phases, lr=1e-3)
    space.train()
    assert space.column("step") == [25, 26, 27, 28]
    assert_close(space.weights(), stored("theirs/checkpoint-8"), rtol=0, atol=2e-5)

    other = "output=other", "phases.1.steps=9"
    assert "take_over.phase to one of: base, cool" in space.refusal(*other)
    notice = space.lehr(
        "plan", "run.yaml", *other, "take_over.phase=cool", "optimizer={eps: 0.1, no_decay: []}"
    ).err
    assert all(
        part in notice
        for part in ("steps: 8 → 9", "the next rate", "optimizer.eps: 1e-08 → 0.1", "norms: 0.0 → 0.1")
    )
    assert "carries on with AdamW" in space.refusal("output=other", "optimizer=muon")
    assert "hidden_size: the weights of" in space.refusal("output=other", "model=5m")
    assert "does not hold its schedule" in space.refusal("output=other", "lr=", "phases=[{steps: 8}]")
    assert (
        "`take_over` would"
        in space.lehr("plan", "run.yaml", *other, "take_over=", "model=theirs/checkpoint-4").err
    )

    path = Path("theirs/checkpoint-4/optimizer.pt")
    state = torch.load(path)
    other_rule, broken = torch.load(path), torch.load(path)
    other_rule["param_groups"][0]["amsgrad"], broken["state"][0]["exp_avg_sq"][0] = True, torch.nan
    for content, message in ((other_rule, "without AMSGrad"), (broken, "are not finite")):
        torch.save(content, path)
        assert message in space.refusal("output=other")
    state["param_groups"][0]["params"].pop()
    for content, message in (
        (state, "Were some frozen?"),
        ({}, "torch's AdamW"),
        (Payload(), "unpickles no code"),
    ):
        torch.save(content, path)
        assert message in space.refusal("output=other")
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "qwen3.5", "gpt2", "mamba", "jamba"])
def test_each_moment_reaches_its_own_parameter(space, name, monkeypatch):
    jamba = MODELS["qwen3"][1] | {"num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1}
    monkeypatch.setitem(MODELS, "jamba", ("Jamba", jamba | {"head_dim": 8, "use_mamba_kernels": False}))
    trainer = begin(space, name)
    for weight in trainer.model.parameters():
        weight.data = trainer.optimizer.state[weight]["exp_avg"]
    trainer.model.save_pretrained("moments")
    expected = SavedModel.open("moments")
    found = dict(TrainerCheckpoint.open(Path("theirs/checkpoint-8")).moments(expected.spec))
    assert all(torch.equal(found[f"{key}/mean"], moment) for key, moment in expected.tensors())


@needs_ranks
@pytest.mark.slow
def test_ranks_take_over_their_parts(space):
    begin(space, "qwen3.5")
    space.train("output=one")
    ranks.train("shard=2 tensor=2")
    assert_agree(space, "out", "one")
