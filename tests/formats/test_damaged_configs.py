"""Values of the wrong type or size in a model's JSON files."""

from pathlib import Path

import pytest

from lehr.errors import Refusal
from lehr.files import write_json
from lehr.formats.hf_config import read_config
from lehr.formats.hf_files import INDEX, weight_files
from lehr.saved import SavedModel

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
CONFIG = Path("config.json")


def write_config(model_type, **changes):
    write_json(CONFIG, SIZES | {"model_type": model_type} | changes)


@pytest.mark.parametrize(
    ("model_type", "change", "message"),
    [
        ("llama", {"lehr": "packed"}, "not as lehr wrote it"),
        ("gpt_neox", {"lehr": [1]}, "not as lehr wrote it"),
        ("gpt_neox", {"lehr": {"context_length": "long"}}, "context_length"),
        ("llama", {"max_position_embeddings": "long"}, "max_position_embeddings"),
        ("llama", {"max_position_embeddings": -5}, "max_position_embeddings"),
    ],
)
def test_what_says_how_it_was_trained_is_checked(model_type, change, message):
    write_config(model_type, **change)
    with pytest.raises(Refusal, match=f"config.json.*{message}"):
        SavedModel.open(".")


@pytest.mark.parametrize(("stated", "length"), [(64.0, 64), (-1, 2048)])
def test_the_context_length_is_a_whole_number(stated, length):
    write_config("llama", max_position_embeddings=stated)
    assert repr(SavedModel.open(".").context_length) == repr(length)


@pytest.mark.parametrize(
    ("model_type", "key"),
    [("gemma2", "hidden_size"), ("granite", "logits_scaling"), ("mixtral", "router_aux_loss_coef")],
)
@pytest.mark.parametrize("digits", [400, 5000])
def test_a_number_past_any_range_is_refused(model_type, key, digits):
    write_config(model_type, **{key: 777})
    CONFIG.write_text(CONFIG.read_text().replace("777", "7" * digits))
    with pytest.raises(Refusal, match="has a number"):
        read_config(CONFIG)


@pytest.mark.parametrize(
    ("model_type", "key"),
    [("gemma2", "hidden_activation"), ("granite", "attention_multiplier"), ("mixtral", "rope_theta")],
)
def test_null_takes_the_familys_default_and_not_lehrs(model_type, key):
    write_config(model_type)
    usual, _ = read_config(CONFIG)
    write_config(model_type, **{key: None})
    assert read_config(CONFIG)[0] == usual


@pytest.mark.parametrize("files", [["model-1.safetensors"], {"lm_head.weight": 1}])
def test_an_index_must_name_files(files):
    write_json(Path(INDEX), {"weight_map": files})
    with pytest.raises(Refusal, match="weight_map"):
        weight_files(Path())
