"""Every line of the table of families against transformers, with its defaults at a tiny size."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from lehr.config.model import Model
from lehr.formats.families import FAMILIES
from lehr.formats.hf_config import family_of, mismatch
from lehr.formats.trainer_checkpoint import TrainerCheckpoint
from lehr.saved import SavedModel
from tests.support.inputs import BYTES
from tests.support.tensors import assert_same_tensors
from tests.support.transformers_oracle import assert_equal_logits, load_strictly, stored

# By lehr's keys. There are enough layers for a hybrid's usual pattern to have each of its mixers.
SIZES = {"vocab_size": 257, "hidden_size": 32, "layers": 5, "ffn_size": 48, "position_table": 64}
SIZES |= {"heads": 4, "kv_heads": 2, "head_dim": 8, "state_size": 4}
SIZES |= {"key_heads": 2, "value_heads": 4, "key_dim": 6, "value_dim": 5}
SIZES |= {"experts": 4, "active_experts": 2, "expert_size": 16, "shared_expert_size": 24}

each_family = pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=pytest.mark.slow if "experts" in each.keys else ())
        for each in FAMILIES.values()
    ],
    ids=FAMILIES,
)


def tiny_model(family):
    sizes = {family.keys[key].name: size for key, size in SIZES.items() if key in family.keys}
    if family.model_type == "mimo_v2_flash":  # its sliding layers have attention sinks
        sizes |= {"layer_types": ["full_attention"] * 5, "v_head_dim": 8}
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family.model_type, **sizes, **tokens, **family.fixed)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


@each_family
def test_a_family_comes_in_and_goes_out_unchanged(space, family):
    theirs = tiny_model(family)
    theirs.save_pretrained("hf")
    BYTES.save(Path("hf"))
    saved = SavedModel.open("hf")
    ours = saved.load("cpu")
    assert_equal_logits(ours, theirs)

    saved.export(Path("again"))
    again = load_strictly("again")
    assert type(again) is type(theirs)
    assert type(again).__name__ == family.architecture
    assert_equal_logits(ours, again)
    assert_same_tensors(stored("again"), stored("hf"))


@each_family
def test_a_family_knows_the_order_of_the_trainers_parameters(space, family):
    """Each moment is its parameter's own value, so one that reaches another parameter shows."""
    model = tiny_model(family)
    model.save_pretrained("checkpoint")
    arguments = transformers.TrainingArguments("unused", use_cpu=True, weight_decay=0.1)
    optimizer = transformers.Trainer(model, arguments).create_optimizer()
    for weight in model.parameters():
        optimizer.state[weight] = {
            "step": torch.tensor(1.0),
            "exp_avg": weight.data,
            "exp_avg_sq": weight.data,
        }
    torch.save(optimizer.state_dict(), "checkpoint/optimizer.pt")
    Path("checkpoint/trainer_state.json").write_text(json.dumps({"global_step": 1, "max_steps": 2}))

    saved = SavedModel.open("checkpoint")
    moments = dict(TrainerCheckpoint.open(Path("checkpoint")).moments(saved.spec))
    weights = {name: x for name, x in saved.tensors() if not name.endswith("balance_bias")}
    assert_same_tensors({name: moments[f"{name}/mean"] for name in weights}, weights)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "llama"),
        ({"family": "mistral"}, "mistral"),
        ({"window": 7}, "mistral"),
        ({"window": 7, "family": "llama"}, None),
        ({"qk_norm": True, "family": "mistral"}, "qwen3"),
        ({"qk_norm": True, "ffn_bias": True}, None),
        ({"positions": "none", "head_dim": 7}, None),
    ],
)
def test_a_model_is_of_the_first_family_that_reads_it_back(keys, expected):
    spec = Model(hidden_size=32, layers=2, heads=4, **keys).spec()
    assert family_of(spec) is FAMILIES.get(expected)
    assert (mismatch(spec) is None) == (expected is not None)
