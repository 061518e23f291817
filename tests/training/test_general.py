"""Runs on a model that transformers computes, as a user starts them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from lehr.model.general import trials
from lehr.saved import SavedModel
from tests.support import ranks
from tests.support.chats import chats
from tests.support.general_models import save_general
from tests.support.inputs import sentences, write_jsonl
from tests.support.ranks import needs_ranks
from tests.support.transformers_oracle import (
    assert_equal_logits,
    edit_json,
    load_strictly,
    save_theirs,
    stored,
)

slow = pytest.mark.slow


def prepare(space, model_type, changes=None, **settings):
    phases = [{"name": "main", "steps": 4, "seq_len": 32}]
    space.write(**{"model": "hf", "tokenizer": None, "phases": phases, "lr": 3e-3} | settings)
    return save_general(model_type, **changes or {})


def write_chats():
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats(60))))
    return {"sources": {"chats": "chats.jsonl"}, "phases": [{"steps": 3, "seq_len": 64}], "chat": "chatml"}


@slow
@pytest.mark.parametrize("model_type", ["vaultgemma", "mamba2"])
def test_the_first_loss_on_packed_documents_is_transformerss_on_each_alone(space, model_type):
    theirs = prepare(space, model_type, {"final_logit_softcapping": 1.0}, isolate_documents=True)
    write_jsonl(Path("data.jsonl"), sentences(400, words=(1, 4)))
    batch = space.trainer().job.batches().fetch(1)
    result = space.train()
    assert ("a row of its own" in result.err) == (model_type == "mamba2")
    assert "[transformers]" not in result.err and "it/s" not in result.err

    nats = 0
    assert batch.starts[:, 1:].any()
    for ids, labels, starts in zip(
        *map(torch.tensor, (batch.input_ids, batch.labels, batch.starts)), strict=True
    ):
        cuts = starts[1:].nonzero()[:, 0] + 1
        for part, targets in zip(ids.tensor_split(cuts), labels.tensor_split(cuts), strict=True):
            nats += F.cross_entropy(theirs(part[None]).logits[0], targets, reduction="sum").item()
    assert space.column("loss")[0] == pytest.approx(nats / batch.supervised, rel=1e-5)


@slow
def test_the_models_own_logits_train_as_the_fused_head_does(space, monkeypatch):
    prepare(space, "cohere", optimizer="sgd", lr=0.1, isolate_documents=True)
    assert "fused head" not in space.train("output=fused").err
    monkeypatch.setattr(trials, "bend_of", lambda model: None)
    edit_json("hf/config.json", initializer_range=0.5)  # as trials are remembered by config
    assert "The fused head does not give the logits of CohereForCausalLM" in space.train().err
    ranks.assert_agree(space, "out", "fused")


def test_a_run_with_dropout_resumes_exactly_without_its_base(space):
    prepare(space, "gpt_neox", {"hidden_dropout": 0.2, "attention_dropout": 0.2})
    space.train("output=unbroken")
    space.train("--stop-after", 2, expect=None)
    shutil.rmtree("hf")
    space.train()
    space.assert_same_run("out", "unbroken")
    assert_equal_logits(SavedModel.open("out/checkpoints/step-4").load("cpu"), load_strictly("out/final"))


@slow
@pytest.mark.parametrize("how", ["selective", "full"])
def test_recomputing_changes_nothing(space, how):
    prepare(space, "ernie4_5_moe", {"attention_dropout": 0.2}, isolate_documents=True)
    space.train("output=plain")
    space.train(f"recompute={how}")
    space.assert_same_run("out", "plain")


@slow
@pytest.mark.parametrize("model_type", ["openai-gpt", "ernie4_5_moe"])
def test_adapters_are_merged_into_the_export(space, model_type):
    prepare(space, model_type, lora=4)
    trainer = space.trainer()
    trainer.train()
    assert_equal_logits(trainer.engine.model, load_strictly("out/final"))
    before = stored("hf")
    changed = [key for key, x in stored("out/final").items() if not torch.equal(x, before[key])]
    assert any("attn" in key for key in changed)
    assert not any(word in key for key in changed for word in ("embed", ".experts.", "mlp.gate.", "bias"))


@slow
def test_a_base_learns_to_chat_with_new_tokens(space):
    prepare(space, "cohere", **write_chats())
    space.train()
    theirs = load_strictly("out/final")
    assert theirs.config.vocab_size == 259
    assert theirs.lm_head.weight is theirs.get_input_embeddings().weight
    assert_equal_logits(SavedModel.open("out").load("cpu"), theirs)
    assert space.json("generate", "out", "--prompt", "Hello", "--chat", "--max-tokens", 4)["messages"]
    assert space.json("eval", "out/final", "--data", "chats.jsonl")["loss"] > 0


@slow
def test_muon_takes_each_expert_and_a_notice_tells_of_the_balance(space):
    prepare(space, "ernie4_5_moe")
    listed = space.json("plan", "run.yaml", "--parameters")["parameter_settings"]
    groups = {row["parameter"].removeprefix("model.layers.0.mlp."): row["name"] for row in listed}
    assert (groups["experts.gate_up_proj"], groups["gate.weight"]) == ("muon", "adamw")
    assert "no auxiliary loss" in space.train().err


@slow
def test_a_tower_for_images_is_frozen_and_exported(space):
    prepare(space, "git")
    assert "git.image_encoder" in space.train().err
    before = stored("hf")
    same = {key for key, x in stored("out/final").items() if torch.equal(x, before[key])}
    assert same == {key for key in before if "image_encoder" in key or "visual_projection" in key}


@slow
def test_a_llama_that_its_family_refuses_is_trained_and_exported_as_it_came(space):
    space.write(model="hf", tokenizer=None, phases=[{"steps": 2, "seq_len": 32}])
    save_theirs("llama2")
    edit_json("hf/config.json", hidden_act="mish")
    assert space.train().err.count("transformers computes this model") == 1
    assert load_strictly("out/final").config.hidden_act == "mish"


@slow
def test_evaluating_does_not_rescale_the_weights_of_rwkv(space):
    prepare(space, "rwkv", lr=1e-9)
    space.train()
    assert_close(stored("out/final"), stored("hf"), rtol=0, atol=1e-5)
    assert json.loads(Path("out/final/config.json").read_text())["rescale_every"] == 1


@slow
def test_bf16_stays_near_fp32(space, bf16_cpu):
    prepare(space, "ernie4_5_moe", isolate_documents=True)
    space.train("output=exact")
    space.train("precision=bf16")
    assert space.column("loss") == pytest.approx(space.column("loss", "exact"), rel=0.01)
    assert space.column("loss") != space.column("loss", "exact")


@slow
@pytest.mark.parametrize(
    ("changes", "words", "message"),
    [
        ({}, ["parallel.pipeline=2"], "does not work with the model of `transformers`"),
        ({}, ["model.dropout=0.1"], "has no effect on a model that transformers computes"),
        ({}, ["padding_id=0"], "has no effect on OPTForCausalLM"),
        ({}, ["phases.0.seq_len=128"], "more than the model's position_table, 64"),
        ({"layerdrop": 0.1}, ["parallel.shard=2"], "drops layers at random"),
    ],
)
def test_what_cannot_work_is_refused_before_training(space, changes, words, message):
    prepare(space, "opt", changes)
    assert message in space.lehr("plan", "run.yaml", *words, expect=2).err


@slow
@needs_ranks
@pytest.mark.parametrize(
    ("model_type", "layout", "words"),
    [
        ("cohere", "replicate=2", ["lora=4"]),
        ("ernie4_5_moe", "shard=2", ["recompute=full"]),
        ("opt", "shard=2", ["lora=4", "lora.train=lm_head|*embed_tokens"]),
    ],
)
def test_ranks_agree_with_one_process(space, model_type, layout, words):
    prepare(space, model_type, isolate_documents=True)
    space.train("output=single", *words)
    ranks.train(layout, *words)
    ranks.assert_agree(space, "out", "single")
