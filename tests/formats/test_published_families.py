"""The settings of published models at a tiny size: into lehr, fine-tuned, and out again."""

import json
from pathlib import Path

import pytest
import transformers
from safetensors.torch import save_file

from lehr import Refusal
from lehr.config.model import Model
from lehr.formats import hf_weights
from lehr.formats.families.patterns import FULL, SLIDING
from lehr.formats.hf_config import family_of, read_config
from lehr.saved import SavedModel
from lehr.spec.rope import RopeScaling
from tests.support.inputs import BYTES
from tests.support.models import random_model
from tests.support.published import MULTIMODAL, PUBLISHED, save_published, write_config
from tests.support.tensors import assert_same_tensors
from tests.support.transformers_oracle import (
    assert_equal_gradients,
    assert_equal_logits,
    edit_json,
    load_strictly,
    stored,
)

QUICK = ("gemma-2", "gemma-3-1b", "phi-4-mini", "olmo-3")


def assert_comes_in_and_goes_out(theirs):
    """On rows within the original context and past it."""
    saved = SavedModel.open("hf")
    ours = saved.load("cpu")
    saved.export(Path("again"))
    again = load_strictly("again")
    text_config = theirs.config.get_text_config()
    assert again.config.model_type == text_config.model_type
    assert again.config.max_position_embeddings == text_config.max_position_embeddings
    for length in (12, 64):
        assert_equal_logits(ours, theirs, length)
        assert_equal_logits(ours, again, length)
    return ours


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in PUBLISHED]
)
def test_a_published_model_has_transformerss_logits_and_gradients(name):
    theirs = save_published(name)
    ours = assert_comes_in_and_goes_out(theirs)
    assert_same_tensors(stored("again"), stored("hf"))
    assert_equal_gradients(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED | MULTIMODAL)
def test_the_config_that_transformers_writes_is_the_same_model(name):
    file = write_config(name)
    published, _ = read_config(file)
    transformers.AutoConfig.from_pretrained("hf").save_pretrained("hf")
    assert read_config(file)[0] == published


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PUBLISHED if name != "devstral-2"])
def test_an_export_says_it_all_in_the_keys_of_version_4_too(name):
    theirs = save_published(name)
    SavedModel.open("hf").export(Path("again"))
    config = json.loads(Path("again/config.json").read_text())
    del config["rope_parameters"]
    Path("again/config.json").write_text(json.dumps(config))
    assert_equal_logits(SavedModel.open("again").load("cpu"), theirs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma-2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
        ("gemma-2", {"layer_types": [FULL, FULL], "attention_bias": True, "query_pre_attn_scalar": 16}),
        ("gemma-3-1b", {"sliding_window_pattern": 6, "final_logit_softcapping": 2.0}),
        ("gemma-3-1b", {"sliding_window_pattern": 1, "tie_word_embeddings": False}),
        ("gemma-3-1b", {"rope_parameters": {SLIDING: {"rope_type": "linear", "factor": 2.0}, FULL: None}}),
        ("phi-4", {"head_dim": 16, "resid_pdrop": 0.1, "embd_pdrop": 0.1}),
        ("phi-3.5-mini", {"max_position_embeddings": 32}),
        ("olmo-2", {"attention_bias": True, "head_dim": 16}),
        ("olmo-3", {"layer_types": [FULL] * 4, "rope_scaling": None}),
        ("olmo-3", {"layer_types": None, "num_hidden_layers": 3}),
        ("granite-3", {"logits_scaling": 49, "attention_bias": True, "mlp_bias": True}),
        ("granite-3", {"attention_multiplier": 8**-0.5, "embedding_multiplier": 1, "residual_multiplier": 1}),
        ("smollm3", {"no_rope_layers": [1] * 5}),
        ("smollm3", {"no_rope_layers": [0] * 4}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 9, "layer_types": None}),
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 2}),
        (
            "smollm3",
            {"rope_scaling": {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}},
        ),
        ("devstral-2", {"rope_parameters": None, "sliding_window": 9}),
    ],
)
def test_a_variant_stays_in_its_family(name, changes):
    assert_comes_in_and_goes_out(save_published(name, **changes))


@pytest.mark.slow
@pytest.mark.parametrize("name", MULTIMODAL)
def test_the_text_model_comes_out_of_a_multimodal_one(name, caplog):
    assert_comes_in_and_goes_out(save_published(name))
    assert "Only the text model is read" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("name", ["gemma-3-4b", "ministral-3-8b"])
def test_a_multimodal_models_tensors_have_two_spellings(name, as_published):
    """The head is stored too. Whether it is tied then follows from its values, as in transformers."""
    theirs = save_published(name, tie_word_embeddings=name == "gemma-3-4b")
    tensors = {key: tensor.clone() for key, tensor in theirs.state_dict().items()}
    if as_published:
        tensors = {
            key.removeprefix("model.")
            .replace("language_model.", "language_model.model.")
            .replace("lm_head.", "language_model.lm_head."): tensor
            for key, tensor in tensors.items()
        }
    save_file(tensors, "hf/model.safetensors")
    edit_json("hf/config.json", tie_word_embeddings=True)
    assert assert_comes_in_and_goes_out(theirs).spec.tie_embeddings == (name == "gemma-3-4b")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma-2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma-2", {"query_pre_attn_scalar": 0}, "`query_pre_attn_scalar` is not a number"),
        ("gemma-3-1b", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping: 50"),
        ("gemma-3-1b", {"sliding_window_pattern": 0}, "sliding_window_pattern"),
        ("gemma-3-1b", {"rope_scaling": {"type": "linear", "factor": 8}}, "Name it `rope_type`"),
        ("gemma-3-1b", {"rope_parameters": {SLIDING: {"rope_type": "dynamic"}}}, "dynamic"),
        ("gemma-3-1b", {"rope_parameters": {SLIDING: {"pace": 2}}}, "sliding_attention.pace"),
        (
            "gemma-3-1b",
            {"rope_parameters": {SLIDING: {"partial_rotary_factor": 0.5}}},
            "partial_rotary_factor",
        ),
        ("phi-4", {"rope_scaling": {"type": "linear", "factor": 2}}, "linear"),
        ("phi-4-mini", {"lm_head_bias": True}, "lm_head_bias"),
        ("olmo-2", {"clip_qkv": 8.0}, "clip_qkv"),
        ("olmo-3", {"rope_theta": 10000}, "State `rope_parameters`"),
        ("olmo-3", {"rope_parameters": {"rope_type": "yarn"}}, "a mapping for each"),
        ("granite-3", {"logits_scaling": "8"}, "`logits_scaling` is not a number"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "0 or 1 for each layer"),
        ("smollm3", {"layer_types": [SLIDING] * 4, "sliding_window": 9}, "layer_types"),
        ("devstral-2", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("ministral-3-8b", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
    ],
)
def test_a_setting_that_lehr_would_not_compute_is_refused_by_name(name, changes, message):
    with pytest.raises(Refusal, match=message):
        read_config(write_config(name, **changes))


GEMMA = {"norm": "rms_offset", "norm_position": "sandwich", "embedding_scale": 8}
OLMO = {"norm_position": "output", "qk_norm_across_heads": True}
LONGROPE = {"kind": "longrope", "factor": 4, "original_context": 16, "short_factor": [1, 2, 3, 4]}
LONGROPE |= {"long_factor": [2, 4, 6, 8]}
NEW_MODELS = [
    (GEMMA, "gemma2"),
    (
        GEMMA | {"qk_norm": True, "pattern": [{"window": 9, "rope_base": 50}, {"rope_scaling": 2}]},
        "gemma3_text",
    ),
    (OLMO, "olmo2"),
    (OLMO | {"pattern": [{"window": 9}, {}]}, "olmo3"),
    ({"rope_share": 0.5, "rope_scaling": LONGROPE}, "phi3"),
    ({"family": "phi3"}, "phi3"),
    ({"residual_scale": 0.5, "logit_scale": 0.9}, "granite"),
    ({"pattern": [{"positions": "none"}, {}]}, "smollm3"),
    ({"pattern": [{"window": 9}, {}]}, "ministral"),
    ({"family": "phi3", "rope_scaling": 2}, "llama"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("keys", "model_type"), NEW_MODELS)
def test_a_new_model_goes_out_as_the_first_family_that_fits(keys, model_type):
    ours = random_model(**{"hidden_size": 64, "layers": 2, "heads": 4, "vocab_size": 257} | keys)
    hf_weights.export(Path("new"), ours.spec, ours.state_dict(), BYTES, 128, {})
    theirs = load_strictly("new")
    assert theirs.config.model_type == model_type
    assert_equal_logits(ours, theirs)


@pytest.mark.parametrize(
    "keys",
    [
        GEMMA | {"embedding_scale": 1},
        GEMMA | {"attention_scale": 0.3},
        GEMMA | {"qk_norm": True, "attention_cap": 50},
        {"rope_share": 0.5, "rope_scaling": RopeScaling(2)},
    ],
)
def test_a_model_that_transformers_would_compute_otherwise_has_no_family(keys):
    assert family_of(Model(hidden_size=64, layers=2, heads=4, **keys).spec()) is None
