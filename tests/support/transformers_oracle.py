"""Models that transformers makes and loads, to hold lehr's against."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from lehr.formats.hf_weights import read_weights
from tests.support.inputs import BYTES
from tests.support.tensors import assert_close_gradients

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


def edit_json(path, **keys):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | keys))


def stored(folder):
    return {
        key: value for file in Path(folder).glob("*.safetensors") for key, value in load_file(file).items()
    }


def load_strictly(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def assert_equal_logits(ours, theirs, length=64):
    ids = torch.randint(ours.spec.vocab_size, (2, length))
    with torch.no_grad():
        assert_close(ours.logits(ours(ids)), theirs(ids).logits, rtol=0, atol=1e-4)


def assert_equal_gradients(ours, theirs, length=64):
    """`theirs` is spent: it is saved with its gradients for weights, which lehr reads under its own names."""
    ids = torch.randint(ours.spec.vocab_size, (2, length))
    theirs.get_input_embeddings().padding_idx = None  # lehr trains that row like any other
    for logits in (ours.requires_grad_().logits(ours(ids)), theirs(ids, use_cache=False).logits):
        F.cross_entropy(logits.flatten(0, 1), ids.roll(1).flatten()).backward()
    for weight in theirs.parameters():
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    theirs.save_pretrained("gradients")
    gradients = dict(read_weights(Path("gradients"), ours.spec))
    assert_close_gradients(ours, {name: gradients[name] for name, _ in ours.named_parameters()})
