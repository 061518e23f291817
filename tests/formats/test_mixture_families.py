"""transformers' mixtures of experts, into lehr and back."""

import json
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.testing import assert_close

from lehr import Refusal
from lehr.formats import tensors
from lehr.formats.hf_config import read_config, to_config
from lehr.saved import SavedModel
from tests.support import ranks
from tests.support.inputs import BYTES
from tests.support.mixtures import MIXTURES, config_of, randomised, save_mixture
from tests.support.ranks import assert_agree, needs_ranks
from tests.support.tensors import assert_same_tensors
from tests.support.transformers_oracle import (
    assert_equal_gradients,
    assert_equal_logits,
    load_strictly,
    stored,
)

slow = pytest.mark.slow
EXPERT = "model.layers.1.mlp.experts.{}.up_proj.weight"
QUICK = ("Mixtral", "GLM-4.5")
UNPUBLISHED = [
    ("Qwen3-MoE", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    ("Qwen3-MoE", {"use_sliding_window": True, "sliding_window": 9, "norm_topk_prob": False}),
    ("Qwen1.5-MoE", {"use_sliding_window": True, "sliding_window": 9, "qkv_bias": False}),
    ("Mixtral", {"sliding_window": 9, "head_dim": 16, "tie_word_embeddings": True}),
    ("OLMoE", {"num_key_value_heads": 2, "norm_topk_prob": True, "attention_bias": True}),
    ("GLM-4.5", {"n_group": 2, "topk_group": 2, "n_shared_experts": 2, "norm_topk_prob": False}),
]


def spec_of(name, **changes):
    Path("config.json").write_text(json.dumps(config_of(name, **changes)))
    return read_config(Path("config.json"))[0]


def rewrite(weights):
    for file in Path("hf").glob("model*"):
        file.unlink()
    save_file(weights, "hf/model.safetensors")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *(pytest.param(name, {}, marks=() if name in QUICK else slow) for name in MIXTURES),
        *(pytest.param(*case, marks=slow) for case in UNPUBLISHED),
    ],
)
def test_a_mixture_computes_the_same_and_goes_out_as_it_came(space, name, changes):
    theirs = save_mixture(name, changes)
    saved = SavedModel.open("hf")
    assert saved.spec.mixtures
    ours = saved.load("cpu")
    assert_equal_logits(ours, theirs)

    saved.export(Path("again"))
    again = load_strictly("again")
    assert type(again) is type(theirs)
    assert not again.config.output_router_logits
    assert_equal_logits(ours, again)
    assert_same_tensors(stored("again"), stored("hf"))
    assert SavedModel.open("again").spec == saved.spec
    assert_equal_gradients(ours, theirs)


@pytest.mark.parametrize(
    "name", ["Mixtral", pytest.param("Hy3", marks=slow), pytest.param("Jamba", marks=slow)]
)
def test_stacked_experts_are_read_too(space, name):
    theirs = save_mixture(name, save_original_format=False)
    assert any(key.endswith("experts.gate_up_proj") for key in stored("hf"))
    assert_equal_logits(SavedModel.open("hf").load("cpu"), theirs)


@slow
@pytest.mark.parametrize("is_stacked", [True, False])
def test_qwen3_5_is_read_out_of_its_multimodal_checkpoint(space, caplog, is_stacked):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5MoeConfig(text_config=config_of("Qwen3.5-MoE"), vision_config=vision)
    theirs = randomised(transformers.Qwen3_5MoeForConditionalGeneration(config))
    theirs.save_pretrained("hf", save_original_format=not is_stacked)
    BYTES.save(Path("hf"))
    rewrite(stored("hf") | {"mtp.layers.0.mlp.experts.0.up_proj.weight": torch.ones(16, 32)})
    saved = SavedModel.open("hf")
    ours = saved.load("cpu")
    assert "Only the text model is read" in caplog.text
    assert_equal_logits(ours, theirs)
    saved.export(Path("again"))
    assert_equal_logits(ours, load_strictly("again"))


def test_a_missing_misshapen_or_surplus_expert_is_refused_but_a_draft_layer_is_left_out(space):
    theirs = save_mixture("GLM-4.5")
    whole = stored("hf")
    damages = {
        f"lacks the tensor `{EXPERT.format(3)}`": {
            key: x for key, x in whole.items() if key != EXPERT.format(3)
        },
        f"`{EXPERT.format(3)}` is (8, 32)": whole | {EXPERT.format(3): torch.ones(8, 32)},
        f"holds `{EXPERT.format(6)}`": whole | {EXPERT.format(6): torch.ones(16, 32)},
        "holds `model.layers.2.enorm.weight`": whole | {"model.layers.2.enorm.weight": torch.ones(32)},
    }
    for message, weights in damages.items():
        rewrite(weights)
        assert message in space.lehr("generate", "hf", expect=2).err
    rewrite(weights | {"model.layers.2.eh_proj.weight": torch.ones(32, 64)})
    assert_equal_logits(SavedModel.open("hf").load("cpu"), theirs)


def test_a_rank_reads_only_its_own_experts_and_an_export_one_stack_at_a_time(space, monkeypatch):
    theirs = save_mixture("Qwen3-MoE")
    reader = SavedModel.open("hf").reader
    read = []
    tensor_in = tensors.tensor_in
    monkeypatch.setattr(tensors, "tensor_in", lambda path, key: read.append(key) or tensor_in(path, key))
    ((_, shard),) = reader.shards({"blocks.1.ffn.experts.up.weight": (slice(2, 4), slice(8, 16))})
    assert torch.equal(shard, theirs.model.layers[1].mlp.experts.gate_up_proj[2:4, 24:32])
    assert set(read) == {EXPERT.format(2), EXPERT.format(3)}

    read.clear()
    reader.weights()
    assert not read
    SavedModel.open("hf").export(Path("again"), dtype="bf16")
    assert Counter(read)[EXPERT.format(2)] == 1


@slow
@needs_ranks
def test_ranks_begin_with_their_own_experts(space):
    save_mixture("GLM-4.5")
    space.write(model="hf", tokenizer=None, precision="fp32", phases=[{"steps": 3, "seq_len": 32}])
    space.train("output=one")
    ranks.train("shard=2 expert=2 pipeline=2")
    assert_agree(space, "out", "one")
    assert load_strictly("out/final")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("Mixtral", {"router_jitter_noise": 0.1}, "does not have `router_jitter_noise: 0.1`"),
        ("Mixtral", {"router_z_loss_coef": 0.1}, "does not know `router_z_loss_coef`"),
        ("Mixtral", {"num_experts": 4}, "`num_experts` and `num_local_experts` differ"),
        ("Mixtral", {"router_aux_loss_coef": "much"}, "is not a number"),
        ("Mixtral", {"num_experts_per_tok": 7}, "more than the 6 experts"),
        ("OLMoE", {"clip_qkv": 8.0}, "does not have `clip_qkv: 8.0`"),
        ("Qwen3-MoE", {"mlp_only_layers": 1}, "`mlp_only_layers` is not a list"),
        ("GLM-4.5", {"n_group": 3, "topk_group": 2}, "groups of experts"),
        ("GLM-4.5", {"scoring_func": "softmax"}, "does not have `scoring_func: softmax`"),
        ("Hy3", {"mlp_layer_types": ["sparse"]}, "must have dense or sparse for each layer"),
    ],
)
def test_what_lehrs_mixture_does_not_compute_is_named(space, name, changes, message):
    with pytest.raises(Refusal, match=message):
        spec_of(name, **changes)


def test_the_weight_of_the_balance_loss_is_that_of_transformers(space):
    """With the same router logits in each layer, as pooling the layers then changes nothing."""
    spec = spec_of("Mixtral", num_hidden_layers=3)
    logits = torch.randn(50, 6)
    theirs = transformers.models.mixtral.modeling_mixtral.load_balancing_loss_func((logits,) * 3, 6, 2)
    shares = logits.topk(2).indices.flatten().bincount(minlength=6) / 100
    ours = sum(
        layer.balance_weight * 6 * shares @ logits.softmax(1).mean(0) for layer in spec.mixtures.values()
    )
    assert_close(ours, 0.02 * theirs)
    assert to_config(spec, 64)["router_aux_loss_coef"] == pytest.approx(0.02)
