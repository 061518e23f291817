"""Each architecture of transformers, into lehr and back."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import TINY, assert_same_tensors
from test_export import BYTES, assert_equal_logits, load_strictly

from lehr import Refusal
from lehr.formats import hf_hub
from lehr.saved import SavedModel

DENSE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = DENSE | {"num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
HYBRID = {"num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 16, "attention_bias": True}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "tie_word_embeddings": True}
HYBRID |= {"linear_key_head_dim": 6, "linear_value_head_dim": 5, "linear_conv_kernel_dim": 3}
MODELS = {
    "llama2": (
        "Llama",
        DENSE | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 55.0}},
    ),
    "llama3": ("Llama", GROUPED | {"head_dim": 16, "rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("Mistral", GROUPED | {"sliding_window": 9}),
    "mistral without a window": ("Mistral", GROUPED | {"sliding_window": None}),
    "qwen2": ("Qwen2", GROUPED | {"rope_parameters": {"rope_theta": 55.0}}),
    "qwen2 with windows": (
        "Qwen2",
        GROUPED | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "qwen3": ("Qwen3", GROUPED | {"head_dim": 16}),
    "qwen3.5": ("Qwen3_5Text", GROUPED | HYBRID),
    "gpt2": (
        "GPT2",
        {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64, "bos_token_id": 0, "eos_token_id": 0},
    ),
    "mamba": ("Mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
}


def save_theirs(name, dtype=torch.float32, version=5):
    family, settings = MODELS[name]
    config = getattr(transformers, f"{family}Config")(vocab_size=257, **json.loads(json.dumps(settings)))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    model.to(dtype).save_pretrained("hf", max_shard_size="30KB")
    BYTES.save(Path("hf"))
    if version == 4:
        keep_version_4_keys(Path("hf/config.json"))
    return model


def keep_version_4_keys(path):
    settings = json.loads(path.read_text())
    if rope := settings.pop("rope_parameters", None):
        settings.setdefault("rope_theta", rope.pop("rope_theta"))
        settings.setdefault("rope_scaling", None if rope["rope_type"] == "default" else rope)
    if settings["model_type"] != "qwen3_5_text":  # which version 4 never had
        settings.pop("layer_types", None)
    path.write_text(json.dumps(settings))


def stored(folder):
    return {
        key: value for file in Path(folder).glob("*.safetensors") for key, value in load_file(file).items()
    }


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
