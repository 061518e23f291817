"""`lehr export --format peft`, against the logits of peft itself."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from lehr.saved import SavedModel
from tests.support import ranks
from tests.support.adapters import (
    TUNING,
    assert_computes,
    assert_exports,
    import_peft,
    load_base,
    load_in_four_bits,
    save_base,
    save_wide,
)
from tests.support.chats import chat, write_base
from tests.support.fake_model_hub import serving_model_hub
from tests.support.inputs import write_jsonl
from tests.support.transformers_oracle import stored

slow = partial(pytest.param, marks=pytest.mark.slow)

# One of each way in which transformers' modules differ from lehr's. The sharded runs have two more.
KINDS = [
    "gpt2",
    "qwen3.5",
    "mamba",
    "Qwen1.5-MoE",
    "gemma-3-4b",
    "gpt_neox",
    "ernie4_5_moe",
]


def tune(space, name, *overrides):
    save_base(name)
    space.write(**TUNING)
    space.train(*overrides)


def auto_loaded():
    return import_peft().AutoPeftModelForCausalLM.from_pretrained("adapter")


@pytest.mark.parametrize("name", ["llama3", *map(slow, KINDS)])
def test_peft_gives_the_logits_of_the_run(space, name):
    tune(space, name)
    assert_exports(space)


@pytest.mark.slow
def test_some_targets_and_what_is_trained_whole(space):
    tune(
        space,
        "qwen2",
        "lora.targets=[blocks.1.mixer.q, blocks.*.ffn.down]",
        "lora.train=['*norm*', '*q.bias']",
    )
    assert_exports(space, "out/final")
    assert sum("lora_A" in key for key in stored("adapter")) == 3


@pytest.mark.slow
@pytest.mark.parametrize("is_tied", [True, False])
def test_added_tokens_come_with_their_tables(space, is_tied):
    write_base("hf", tie_embeddings=is_tied)
    write_jsonl("chats.jsonl", [chat("Hot?", "Yes.")])
    rows = {
        "sources": {"chats": "chats.jsonl"},
        "tokens_per_step": 80,
        "phases": [{"steps": 2, "seq_len": 80}],
    }
    space.write(**TUNING | rows)
    space.train()
    assert "resize_token_embeddings(259)" in assert_exports(space, base=load_base(rows=259))
    assert_computes("out", auto_loaded())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Phi3", "GPT2"])
def test_an_adapter_from_nf4_fits_the_base_as_bitsandbytes_rounds_it(space, family):
    save_wide(family)
    space.write(**TUNING)
    space.train("lora.base=nf4")
    assert "load_in_4bit=True" in assert_exports(space, base=load_in_four_bits())
    assert "load_in_4bit=True" in Path("adapter/README.md").read_text()


@pytest.mark.slow
@ranks.needs_ranks
@pytest.mark.parametrize(("name", "layout"), [("phi-4", "shard=2 tensor=2"), ("Mixtral", "shard=2 expert=2")])
def test_a_sharded_run_gives_its_whole_adapter_and_another_goes_on_from_it(space, name, layout):
    save_base(name)
    space.write(**TUNING)
    ranks.train(layout)
    assert_exports(space)
    assert_computes("out/final", auto_loaded())
    Path("out").rename("first")
    space.write(**TUNING | {"model": "adapter", "lora": None, "lr": {"warmup": 1, "start_at_zero": True}})
    ranks.train(layout, "phases.0.steps=1")
    assert_computes("out", auto_loaded())


@pytest.mark.slow
def test_it_names_the_commit_of_its_base_and_has_a_card(space, monkeypatch, tmp_path):
    write_base("hf")
    with serving_model_hub(monkeypatch, tmp_path / "hub") as hub:
        commit = hub.push("hf")
        space.write(**TUNING | {"model": "org/model"})
        space.train()
        write_base("newer")
        hub.push("newer")
        assert_exports(space)
        space.lehr("export", "out", "half", "--format", "peft", "--dtype", "bf16")
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/model", commit)
    card = Path("adapter/README.md").read_text()
    assert all(line in card for line in ("base_model: org/model", "library_name: peft", "AutoPeftModel"))
    assert {x.dtype for x in stored("half").values()} == {torch.bfloat16}


@pytest.mark.slow
def test_what_no_adapter_can_say_is_refused_by_name(space):
    def refusal(model):
        message = space.lehr("export", model, "adapter", "--format", "peft", expect=2).err
        assert not Path("adapter").exists()
        return message

    tune(space, "llama3", "model.rope_base=77")
    assert "`model.rope_base: 77" in refusal("out")
    assert "is a whole model" in refusal("hf")
    space.train("output=whole", "lora=")
    assert "without `lora`" in refusal("whole")

    space.train("output=full", "checkpoint.self_contained=true")
    shutil.rmtree("hf")
    save_base("llama3")
    assert "than the run began with" in refusal("full")

    shutil.rmtree("hf")
    write_base("hf", pattern=["mamba", "attention"], norm="layer")
    assert SavedModel.open("hf").spec.layers == 2
    space.train("output=own")
    assert "--format lehr" in refusal("own")
