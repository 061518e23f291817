"""Each architecture of transformers, into lehr and back."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from lehr import Refusal
from lehr.formats import hf_hub
from lehr.saved import SavedModel
from tests.support.models import TINY
from tests.support.tensors import assert_same_tensors
from tests.support.transformers_oracle import (
    LLAMA3,
    MODELS,
    assert_equal_logits,
    load_strictly,
    save_theirs,
    stored,
)


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("name", MODELS)
def test_import_and_export_keep_the_logits(space, name, version):
    theirs = save_theirs(name, version=version)
    ours = SavedModel.open("hf").load("cpu")
    assert_equal_logits(ours, theirs)
    space.lehr("export", "hf", "again")
    again = load_strictly("again")
    assert type(again) is type(theirs)
    assert_equal_logits(ours, again)


@pytest.mark.parametrize("name", ["llama2", "llama3", "qwen2"])
def test_an_export_says_its_rope_in_the_keys_of_version_4_too(space, name):
    theirs = save_theirs(name)
    space.lehr("export", "hf", "again")
    settings = json.loads(Path("again/config.json").read_text())
    del settings["rope_parameters"]
    Path("again/config.json").write_text(json.dumps(settings))
    assert_equal_logits(SavedModel.open("again").load("cpu"), theirs)


def test_a_run_file_can_ask_for_llama_3s_scaling_and_for_a_family(space):
    scaling = {
        "kind": "llama3",
        "factor": 8,
        "original_context": 32,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
    }
    space.write(model=TINY | {"rope_base": 500, "rope_scaling": scaling, "family": "mistral"})
    space.train()
    config = load_strictly("out/final").config
    assert (config.model_type, config.rope_parameters) == ("mistral", LLAMA3)
    assert "is needed with `kind: llama3`" in space.refusal("model.rope_scaling.low_freq_factor=")


@pytest.mark.parametrize("name", ["llama3", "gpt2", "mamba", "qwen3.5"])
def test_import_then_export_changes_no_tensor(space, name):
    save_theirs(name, torch.bfloat16)
    space.lehr("export", "hf", "again")
    assert_same_tensors(stored("again"), stored("hf"))
    assert {tensor.dtype for tensor in stored("again").values()} == {torch.bfloat16}


def test_gpt2_trains_within_its_positions(space):
    theirs = save_theirs("gpt2")
    tensors = {key.removeprefix("transformer."): value for key, value in stored("hf").items()}
    save_file(
        tensors | {"h.0.attn.bias": torch.ones(1, 1, 64, 64)}, "hf/model.safetensors"
    )  # as it was first saved
    assert_equal_logits(SavedModel.open("hf").load("cpu"), theirs)
    space.write(model="hf", tokenizer=None, isolate_documents=True)
    assert "position_table, 64" in space.refusal("phases.0.seq_len=128")
    space.train()
    assert_equal_logits(SavedModel.open("out").load("cpu"), load_strictly("out/final"))
    assert len(space.json("generate", "out", "--prompt", "a" * 60, "--temperature", 0)["text"]) <= 5
    assert "64 positions" in space.lehr("generate", "out", "--prompt", "a" * 65, expect=2).err


@pytest.mark.slow
def test_the_published_distilgpt2_has_equal_logits():
    try:
        folder = hf_hub.locate("distilbert/distilgpt2", hf_hub.SETTINGS + hf_hub.WEIGHTS)
    except Refusal:
        pytest.skip("needs the Hugging Face hub")
    saved = SavedModel.open(str(folder))
    ours, theirs = saved.load("cpu"), transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([saved.tokenizer().encode("A lehr is the kiln that anneals glass. " * 5)])
    with torch.no_grad():  # the logits reach 150, and transformers' own are 2e-4 from those in fp64
        assert (ours.logits(ours(ids)) - theirs(ids).logits).abs().max() < 5e-4
