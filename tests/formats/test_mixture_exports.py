"""A new mixture of experts is exported as one of transformers' architectures wherever one can hold it."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from lehr.formats import hf_weights
from lehr.formats.hf_config import mismatch
from lehr.saved import SavedModel
from tests.support.inputs import BYTES
from tests.support.models import TINY, random_model
from tests.support.transformers_oracle import assert_equal_logits, load_strictly, stored

slow = pytest.mark.slow
EXPERTS = {"experts": 6, "expert_size": 16}
SOFTMAX = {"router": "softmax"}
SHARED = {"shared_expert_size": 24}
ALTERNATING = {"layers": 4, "pattern": [{"experts": 0}, {}]}


def exported(keys, dtype=None):
    model = random_model(**EXPERTS | keys).eval()
    for bias in (buffer for name, buffer in model.named_buffers() if name.endswith("balance_bias")):
        bias.normal_(std=0.2)
    hf_weights.export(Path("hf"), model.spec, model.weights(), BYTES, 64, {}, dtype=dtype)
    return model


@pytest.mark.parametrize(
    ("keys", "model_type"),
    [
        ({}, "glm4_moe"),
        (SHARED, "glm4_moe"),
        (ALTERNATING, "mimo_v2_flash"),
        (ALTERNATING | SOFTMAX, "qwen2_moe"),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ({"shared_expert_size": 32, "qk_norm": True, "router_scale": 2.5}, "glm4_moe"),
                ({"pattern": [{"experts": 0}, {}], "router_norm": False}, "glm4_moe"),
                ({"balance": "loss", "balance_weight": 0.5}, "glm4_moe"),
                ({"balance_rate": 0.1, "rope_scaling": 2}, "glm4_moe"),
                (ALTERNATING | {"balance": "loss", "rope_scaling": 2}, "mimo_v2_flash"),
                (ALTERNATING | {"qk_norm": True}, "hy_v3"),
                (ALTERNATING | SHARED | {"qk_norm": True}, "hy_v3"),
                ({"expert_size": 13}, "glm4_moe"),
                (SOFTMAX, "mixtral"),
                (SOFTMAX | {"router_norm": False}, "qwen2_moe"),
                (SOFTMAX | SHARED, "granitemoeshared"),
                (SOFTMAX | SHARED | {"shared_expert_gate": True}, "qwen2_moe"),
                (SOFTMAX | ALTERNATING | {"qk_norm": True}, "qwen3_moe"),
                (SOFTMAX | {"qk_norm_across_heads": True}, "olmoe"),
            ]
        ),
    ],
)
def test_transformers_loads_a_new_mixture(space, keys, model_type):
    ours = exported(keys)
    theirs = load_strictly("hf")
    assert theirs.config.model_type == model_type
    assert_equal_logits(ours, theirs)
    text = "It is 1234, isn't it?  Tschüß"
    assert transformers.AutoTokenizer.from_pretrained("hf").encode(text) == BYTES.encode(text)

    theirs.save_pretrained("theirs")
    for folder in ("hf", "theirs"):
        saved = SavedModel.open(folder)
        assert saved.spec.parameters() == ours.spec.parameters()
        assert_equal_logits(saved.load("cpu"), theirs)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        (SOFTMAX | {"balance": "bias"}, "`router: sigmoid` (here softmax)"),
        (SHARED | {"shared_expert_gate": True}, "`shared_expert_gate: false` (here true)"),
        ({"gated": False}, "`gated: true` (here false)"),
        ({"pattern": [{"experts": 4}, {}]}, "`experts: 4` (here 6)"),
    ],
)
def test_a_mixture_that_fits_no_architecture_is_saved_in_lehrs_own_format(space, keys, reason):
    ours = exported(keys)
    assert reason in mismatch(ours.spec)
    assert json.loads(Path("hf/config.json").read_text())["model_type"] == "lehr"
    saved = SavedModel.open("hf")
    assert saved.spec == ours.spec
    assert all(torch.equal(tensor, ours.weights()[name]) for name, tensor in saved.tensors())


def test_the_bias_is_not_rounded_and_padding_that_was_trained_is_not_dropped(space):
    ours = exported(SHARED, "bf16")
    weights = stored("hf")
    bias = weights["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert torch.equal(bias, ours.weights()["blocks.1.ffn.balance_bias"])
    weights["model.layers.1.mlp.shared_experts.up_proj.weight"][-1] = 1
    save_file(weights, "edited")
    Path("edited").replace("hf/model.safetensors")
    assert "remove `lehr_model` from config.json" in space.lehr("generate", "hf", expect=2).err


@slow
def test_a_run_leaves_a_stock_model_from_which_another_begins(space):
    space.write(model=TINY | EXPERTS | {"balance_rate": 0.01})
    space.train()
    first = SavedModel.open("out").load("cpu")
    assert_equal_logits(first, load_strictly("out/final"))
    assert "hermes has no `experts`" in space.lehr("export", "out", "no", "--format", "hermes", expect=2).err
    space.write(model="out/final", tokenizer=None, output="second", lr=1e-9)
    space.train("model.balance_rate=0")
    assert_equal_logits(first, load_strictly("second/final"))
