"""Which folders go to transformers, what is refused, and what an export of such a model holds."""

import json
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import psutil
import pytest
import torch
from safetensors.torch import save_file

from lehr.errors import Refusal
from lehr.model.general import library
from lehr.saved import SavedModel
from tests.support.general_models import save_general
from tests.support.tensors import assert_same_tensors
from tests.support.transformers_oracle import (
    assert_equal_logits,
    edit_json,
    load_strictly,
    save_theirs,
    stored,
)

slow = pytest.mark.slow
CODE = "open('ran', 'w')\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "novel"}, "has a causal `novel` model"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}, "runs no code"),
        ({"model_type": "vit"}, "has a causal `vit` model"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"hidden_size": "wide"}, "cannot run this `gpt_neox` model"),
        ({"num_hidden_layers": 10**9}, "past the limit"),
        ({"num_hidden_layers": 0}, "leave out every layer"),
        pytest.param({"num_hidden_layers": 3}, "lacks the tensor", marks=slow),
        pytest.param({"num_hidden_layers": 1}, "has no place", marks=slow),
        pytest.param({"intermediate_size": 8}, "config.json says", marks=slow),
    ],
)
def test_a_folder_that_would_load_wrongly_is_refused(change, message):
    save_general("gpt_neox")
    Path("hf/code.py").write_text(CODE)
    edit_json("hf/config.json", **change)
    with pytest.raises(Refusal, match=message):
        SavedModel.open("hf").load("cpu")
    assert not Path("ran").exists()


def test_a_model_that_is_too_large_to_try_is_refused(monkeypatch):
    save_general("gpt_neox", intermediate_size=400)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=50_000))
    with pytest.raises(Refusal, match="of main memory"):
        SavedModel.open("hf")


def test_only_whole_safetensors_are_read():
    theirs = save_general("gpt_neox")
    weights = Path("hf/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(Refusal, match="Cannot read"):
        SavedModel.open("hf").load("cpu")
    weights.unlink()
    torch.save(theirs.state_dict(), "hf/pytorch_model.bin")
    with pytest.raises(Refusal, match="no pickled weights"):
        SavedModel.open("hf").load("cpu")


def test_code_and_kernels_that_a_config_names_are_neither_followed_nor_exported(caplog):
    theirs = save_general("gpt_neox")
    Path("hf/code.py").write_text(CODE)
    named = {
        "auto_map": {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"},
        "attn_implementation": "./hf",
        "experts_implementation": "./hf",
        "transformers_weights": "other.safetensors",
    }
    edit_json("hf/config.json", **named)
    saved = SavedModel.open("hf")
    assert_equal_logits(saved.load("cpu"), theirs)
    assert "`auto_map` names is not run" in caplog.text and not Path("ran").exists()
    saved.export(Path("again"))
    assert not named.keys() & json.loads(Path("again/config.json").read_text()).keys()


def test_transformers_builds_a_model_without_the_hub(monkeypatch):
    save_general("gpt_neox")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    offline = []

    def note(*registered):
        offline.append(huggingface_hub.is_offline_mode())

    with torch.nn.modules.module.register_module_module_registration_hook(note):
        library.outline(json.loads(Path("hf/config.json").read_text()))
    assert set(offline) == {True}
    assert not huggingface_hub.is_offline_mode()


def test_without_transformers_one_message_says_how_to_install_it(space, monkeypatch):
    save_general("gpt_neox")
    monkeypatch.setattr(library, "is_installed", lambda: False)
    (line,) = space.lehr("generate", "hf", expect=2).err.splitlines()
    assert "`gpt_neox`" in line and 'pip install "transformers>=5"' in line


@slow
def test_a_setting_that_a_family_lacks_goes_to_transformers(caplog):
    save_theirs("llama2")
    edit_json("hf/config.json", hidden_act="mish")
    assert_equal_logits(SavedModel.open("hf").load("cpu"), load_strictly("hf"))
    assert "transformers computes this model" in caplog.text and "mish" in caplog.text


@slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value_residual": 0.5}, "does not know `value_residual`"),
        ({"value_residual": 0.5, "hidden_act": "mish"}, "does not know `value_residual`"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"num_attention_heads": None}, "is missing"),
    ],
)
def test_what_transformers_would_pass_over_stays_refused(change, message):
    save_theirs("llama2")
    edit_json("hf/config.json", **change)
    with pytest.raises(Refusal, match=message):
        SavedModel.open("hf")


@slow
@pytest.mark.parametrize("model_type", ["ernie4_5_moe", "opt"])
def test_an_export_has_the_tensors_as_they_were_published(model_type):
    save_general(model_type, dtype=torch.bfloat16)
    Path("hf/LICENSE").write_text("Be kind.")
    Path("hf/preprocessor_config.json").write_text('{"size": 8}')
    SavedModel.open("hf").export(Path("again"), shard_bytes=10_000)
    assert_same_tensors(stored("again"), stored("hf"))
    assert load_strictly("again").dtype == torch.bfloat16
    assert Path("again/LICENSE").read_text() == "Be kind."
    assert json.loads(Path("again/preprocessor_config.json").read_text()) == {"size": 8}
    assert len({file.stat().st_mode for file in Path("again").iterdir()}) == 1

    SavedModel.open("hf").export(Path("own"), "lehr")
    SavedModel.open("own").export(Path("back"))
    assert_same_tensors(stored("back"), stored("hf"))


@slow
def test_a_head_of_its_own_is_not_tied():
    save_general("cohere")
    tensors = stored("hf") | {"lm_head.weight": torch.randn(257, 16)}
    save_file(tensors, "hf/model.safetensors", {"format": "pt"})
    assert_equal_logits(SavedModel.open("hf").load("cpu"), load_strictly("hf"))
