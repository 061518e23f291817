"""Training on samples, and on from trained weights: whole, in part, or through LoRA."""

import io
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch.testing import assert_close
from transformers import AutoTokenizer

from lehr.saved import SavedModel
from tests.support.chats import chat, chats, samples_in, write_base
from tests.support.inputs import write_jsonl
from tests.support.models import HYBRID, TINY
from tests.support.tensors import assert_same_tensors
from tests.support.transformers_oracle import assert_equal_logits, load_strictly


@pytest.fixture(autouse=True)
def tuning(space):
    def write(**settings):
        usual = {
            "model": "base",
            "tokenizer": None,
            "sources": {"chats": "chats.jsonl"},
            "tokens_per_step": 512,
        }
        space.write(**usual | {"phases": [{"steps": 6, "seq_len": 256}], "precision": "fp32"} | settings)

    write_jsonl("chats.jsonl", chats(120))
    write()
    return write


def changed(space):
    before, after = (SavedModel.open(name).load("cpu").state_dict() for name in ("base", "out"))
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize(
    "sizes", [{}, HYBRID | {"positions": "none", "mamba_norms": True}], ids=["llama", "jamba"]
)
def test_the_packed_loss_is_transformerss_on_each_sample_alone(space, sizes):
    write_base(template="chatml", **sizes)
    (samples, _), theirs = samples_in(space, "phases.0.steps=1"), load_strictly("base")
    logits = torch.cat([theirs(torch.tensor([ids])).logits[0] for ids, _ in samples])
    loss = F.cross_entropy(logits, torch.tensor([label for _, labels in samples for label in labels]))
    loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in theirs.parameters()])
    for micro_batch in (1, 2):
        line = space.trainer(f"micro_batch={micro_batch}", f"output=out-{micro_batch}").train_step()
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    assert len(samples) > 2


def test_defaults_are_fine_tunings_own_and_stay_chosen(space):
    write_base(template="chatml")
    command = ("--model", "base", "--data", "chats.jsonl", "device=cpu")
    plan = space.json("plan", *command)
    assert (plan["optimizer"]["name"], plan["sources"]["chats"]["passes"]) == ("adamw", 3)
    (packing,) = plan["sources"]["chats"]["samples"]["packing"]
    assert packing["fill"] * packing["rows"] > 0.97 * (packing["rows"] - 1)  # the last row has what is left
    assert space.json("plan", *command, "optimizer=muon")["optimizer"]["name"] == "muon"
    assert space.json("plan", "--model", "base", "--data", "data.jsonl")["optimizer"]["name"] == "muon"
    space.lehr("train", *command, "--output", "unbroken", "--stop-after", 6)
    space.lehr("train", *command, "--output", "out", "--stop-after", 2)
    assert "Edits" not in space.lehr("train", *command, "--output", "out", "--stop-after", 4).err
    assert "Edits" not in space.lehr("train", "out", "--stop-after", 6).err
    assert space.metrics() == space.metrics("unbroken")


@pytest.mark.parametrize("template", [None, "chatml"], ids=["added tokens", "pad is the end token"])
def test_a_model_that_knows_one_chat_stops_where_it_does(space, tuning, monkeypatch, template):
    write_base(template=template)
    write_jsonl("chats.jsonl", [record := chat("Hot?", "Yes, very.", "Still?", "No.")])
    tuning(phases=[{"steps": 60, "seq_len": 128}], tokens_per_step=128, lr=0.02)
    space.train()
    options = ("out", "--chat", "--temperature", 0)
    assert space.json("generate", *options, "--prompt", "Hot?")["text"] == "Yes, very."
    monkeypatch.setattr("sys.stdin", io.StringIO("Hot?\n\nStill?\n"))
    assert space.json("generate", *options)["messages"] == record["messages"]
    assert space.json("eval", "out", "--data", "chats.jsonl")["loss"] < 0.05

    theirs, tokenizer = load_strictly("out/final"), AutoTokenizer.from_pretrained("out/final")
    prompt = tokenizer.apply_chat_template(
        record["messages"][:3], add_generation_prompt=True, return_tensors="pt"
    )
    answer = theirs.generate(**prompt, max_new_tokens=20, do_sample=False)[0, prompt.input_ids.shape[1] :]
    assert tokenizer.decode(answer) == "No.<|im_end|>"


def test_fine_tuning_can_follow_pretraining_in_one_run(space, tuning):
    phases = [
        {"steps": 3, "seq_len": 32, "mix": {"text": 1}},
        {"epochs": 0.5, "mix": {"chats": 1}, "lr": 1e-3},
    ]
    sources = {"text": "data.jsonl", "chats": "chats.jsonl"}
    settings = {"model": TINY, "tokenizer": {"train": 300}, "sources": sources, "tokens_per_step": None}
    tuning(**settings, phases=phases)
    space.train("output=unbroken")
    space.train("--stop-after", 4)
    space.train()
    space.assert_same_run("out", "unbroken")
    losses = [line["eval_losses"]["chats"] for line in space.metrics() if "eval_losses" in line]
    assert losses[1] < losses[0]
    assert "<|end_of_turn|>" in AutoTokenizer.from_pretrained("out/final").chat_template


def test_a_finished_run_takes_a_phase_of_samples(space, tuning):
    space.write(tokenizer={"train": 300})
    space.train()
    space.train("sources.chats=chats.jsonl", "phases.1={epochs: 1, mix: {chats: 1}, seq_len: 128}")
    assert space.status()["step"] > 8
    space.lehr("generate", "out", "--chat", "--prompt", "Hello", "--max-tokens", 2)
    assert "has no chat template" in space.lehr("generate", "out/phases/main", "--chat", expect=2).err


def test_samples_that_are_only_evaluated_leave_the_model_alone(space, tuning):
    write_base()
    tuning(sources={"text": "data.jsonl"}, eval={"sources": {"chats": "chats.jsonl"}})
    space.train()
    final = SavedModel.open("out/final")
    assert (final.spec.vocab_size, final.tokenizer().chat_template) == (257, None)
    scored = space.json("eval", "out", "--data", "chats.jsonl")["loss"]
    assert space.metrics()[-1]["eval_loss"] == pytest.approx(scored, rel=1e-4)
    assert (
        "lacks the tokens"
        in space.lehr("eval", "out", "--data", "chats.jsonl", "--template", "chatml", expect=2).err
    )


def test_frozen_parameters_stay_as_they_were(space, tuning):
    names = write_base(template="chatml").state_dict().keys()
    tuning(freeze=["embedding", "blocks.0", "*norm*"])
    space.train()
    assert changed(space) == {name for name in names if name.startswith("blocks.1") and "norm" not in name}
    assert "freeze.0: matches no parameter" in space.refusal("output=new", "freeze=[model.layers.0]")
    assert "leaves nothing to train" in space.refusal("output=new", "freeze=*")
    assert "freeze" in space.refusal("freeze=[embedding]")


@pytest.mark.parametrize("sizes", [{}, pytest.param(HYBRID, marks=pytest.mark.slow)], ids=["llama", "hybrid"])
def test_lora_trains_low_ranks_resumes_exactly_and_exports_merged(space, tuning, sizes):
    base = write_base(template="chatml", **sizes)
    tuning(lora={"rank": 2, "targets": ["*.q", "*.ffn.down", "*.mixer.b|*.mixer.v"]}, lr=0.01)
    space.train("output=unbroken")
    space.train("--stop-after", 3)
    trainer = space.trainer()
    trainer.train()
    space.assert_same_run("out", "unbroken")

    merged, ids = SavedModel.open("out").load("cpu"), torch.randint(256, (1, 20))
    assert_close(merged(ids), trainer.model(ids), rtol=0, atol=1e-4)
    targets = {name for name in base.state_dict() if name.split(".")[-2] in ("q", "down", "b", "v")}
    assert changed(space) == targets
    for name in targets:
        assert torch.linalg.matrix_rank(merged.state_dict()[name] - base.state_dict()[name], atol=1e-5) == 2
    assert_same_tensors(dict(SavedModel.open("out/checkpoints/step-6").tensors()), merged.state_dict())

    space.train("output=whole", "lora=", "phases.0.steps=1")
    assert space.column("loss")[0] == pytest.approx(space.column("loss", "whole")[0], rel=1e-6)
    space.train("output=stronger", "lora.alpha=64", "lora.train=[norm]", "phases.0.steps=2")
    assert space.column("loss", "stronger")[1] != space.column("loss")[1]


def test_lora_needs_weights_and_trains_the_rows_of_new_tokens(space, tuning):
    write_base(tie_embeddings=False)
    assert space.json("plan", "run.yaml", "lora=4")["lora"]["train"] == ["embedding", "head"]
    assert space.json("plan", "run.yaml", "lora=4", "chat=human")["lora"]["train"] == []
    assert "cannot learn to write new tokens" in space.lehr("plan", "run.yaml", "freeze=[head]").err
    assert "adapts trained weights" in space.refusal("lora=4", "model=1m")


def test_added_tokens_get_rows_and_change_no_other(space, tuning):
    base = write_base(tie_embeddings=False)
    tuning(
        sources={"text": "data.jsonl"},
        tokenizer={"add": ["<tool>", "kiln"]},
        phases=[{"steps": 1, "seq_len": 32}],
    )
    space.train("lr={warmup: 1, start_at_zero: true}")
    theirs, tokenizer = load_strictly("out/final"), AutoTokenizer.from_pretrained("out/final")
    assert tokenizer("<tool>a kiln").input_ids == [257, *b"a ", 258]
    assert torch.equal(theirs.lm_head.weight[:257], base.head.weight)
    assert_close(theirs.lm_head.weight[257:], base.head.weight.mean(0).expand(2, -1))


@pytest.mark.parametrize("change", ["rope_base=5e5", "rope_scaling=4"])
def test_a_longer_context_is_exported(space, tuning, change):
    base = write_base(template="chatml")
    space.train(f"model.{change}", "phases.0={steps: 1, seq_len: 512}")
    theirs = load_strictly("out/final")
    assert theirs.config.max_position_embeddings == 512 and SavedModel.open("out/final").spec != base.spec
    assert_equal_logits(SavedModel.open("out").load("cpu"), theirs, 512)


def test_an_export_has_its_dtype_shards_and_card(space, tuning):
    write_base(template="chatml")
    tuning(export={"dtype": "bf16", "shard_bytes": "20k"})
    space.train()
    assert load_strictly("out/final").dtype == torch.bfloat16
    assert len(list(Path("out/final").glob("model-*.safetensors"))) > 2
    card = Path("out/final/README.md").read_text(encoding="utf-8")
    recipe = yaml.safe_load(card.split("```yaml")[1].split("```")[0])
    assert (recipe["optimizer"]["name"], recipe["model"]["base"], recipe["phases"][0]["steps"]) == (
        "adamw",
        "base",
        6,
    )
    assert str(space.path) not in card

    space.lehr("export", "out", "exact")
    assert_same_tensors(dict(SavedModel.open("exact").tensors()), space.weights("out", "checkpoints/step-6"))
    space.lehr("export", "out/checkpoints/step-6", "half", "--dtype", "fp16")
    assert json.loads(Path("half/config.json").read_text())["dtype"] == "float16"
    assert Path("half/README.md").read_text(encoding="utf-8") == card
    space.train("phases.0.steps=7", "export={}")
    assert [path.name for path in Path("out/final").glob("model*")] == ["model.safetensors"]
