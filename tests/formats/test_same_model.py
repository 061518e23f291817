"""An imported model is the same model, or is refused; and what it brought reaches every export."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from safetensors.torch import save_file, save_model

from lehr.errors import Failure, Refusal
from lehr.formats.families import FAMILIES
from lehr.saved import SavedModel
from tests.support.chats import TEMPLATES, chats, write_base
from tests.support.inputs import EOS, write_jsonl
from tests.support.transformers_oracle import (
    MODELS,
    assert_equal_logits,
    edit_json,
    load_strictly,
    save_theirs,
    stored,
)

FULL = "full_attention"
SLIDING = "sliding_attention"
# By default, GLM's heads do not divide its width, and MiMo has attention sinks and narrower values.
IN_PLACE_OF_DEFAULTS = {
    "glm4_moe": {"head_dim": 128},
    "mimo_v2_flash": {"layer_types": [FULL] * 48, "v_head_dim": 192},
}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("mistral", {"layer_types": [FULL, SLIDING], "head_dim": 8}),
        ("mistral", {"layer_types": [FULL, FULL], "head_dim": 8}),
        ("llama2", {"quantization_config": None, "sliding_window": None, "layer_types": [FULL, FULL]}),
        ("llama2", {"is_llama_config": True, "rope_interleaved": False, "unsloth_fixed": True}),
        ("qwen2", {"rope_scaling": {"type": "linear", "factor": 4.0}, "use_mrope": False}),
        ("gpt2", {"n_ctx": 64, "_num_labels": 1, "task_specific_params": {"text-generation": {}}}),
        ("gpt2", {"author": "A", "created_date": "2021", "hidden_act": "relu", "intermediate_size": 37}),
        ("gpt2", {"hidden_size": 32, "num_attention_heads": 2}),
        ("llama2", {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 2}),
        ("llama2", {"sliding_window": 4096, "keys_to_ignore_at_inference": [], "max_seq_length": 64}),
        ("llama2", {"original_max_position_embeddings": 16}),
        ("llama3", {"original_max_position_embeddings": 16}),
        ("qwen2", {"rope_scaling": {"rope_type": "default", "mrope_section": [1, 1, 2]}}),
        ("mamba", {"d_model": 32, "n_layer": 2, "ssm_cfg": {}, "rms_norm": True, "fused_add_norm": True}),
    ],
)
def test_keys_that_published_models_have_give_transformerss_logits(name, keys):
    save_theirs(name)
    edit_json("hf/config.json", **keys)
    theirs = load_strictly("hf")
    saved = SavedModel.open("hf")
    assert_equal_logits(saved.load("cpu"), theirs)
    saved.export(Path("again"))
    assert_equal_logits(saved.load("cpu"), load_strictly("again"))


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_every_key_of_transformers_is_known_and_no_other(family):
    settings = family.fixed | IN_PLACE_OF_DEFAULTS.get(family.model_type, {})
    config = transformers.AutoConfig.for_model(family.model_type, **settings).to_dict()
    assert family.read(config, Path("config.json")).hidden_size >= 768
    with pytest.raises(Refusal, match="does not know `value_residual`"):
        family.read(config | {"value_residual": 0.5}, Path("config.json"))


@pytest.mark.parametrize(
    ("model_type", "keys", "message"),
    [
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor: 0.5"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor: 0.5"),
        ("llama", {"rope_parameters": {"attention_factor": 2}}, "attention_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"sliding_window": 8}, "model_type: mistral"),
        ("llama", {"layer_types": [SLIDING] * 32}, "layer_types"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("mistral", {"layer_types": [SLIDING]}, "for each layer"),
        ("qwen3", {"use_sliding_window": True, "layer_types": ["chunked_attention"] * 32}, "layer_types"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
    ],
)
def test_a_setting_that_lehr_would_not_compute_is_refused(model_type, keys, message):
    config = transformers.AutoConfig.for_model(model_type).to_dict()
    with pytest.raises(Refusal, match=message):
        FAMILIES[model_type].read(config | keys, Path("config.json"))


@pytest.mark.parametrize("is_copy", [True, False])
@pytest.mark.parametrize("name", ["llama3", "gpt2", "mamba"])
def test_a_stored_head_is_tied_only_if_it_is_a_copy(name, is_copy):
    table = save_theirs(name).get_input_embeddings().weight.detach()
    tensors = stored("hf") | {"lm_head.weight": table.clone() if is_copy else torch.randn_like(table) / 5}
    for file in Path("hf").glob("model*"):
        file.unlink()
    save_file(tensors, "hf/model.safetensors", {"format": "pt"})
    saved = SavedModel.open("hf")
    assert saved.spec.tie_embeddings == is_copy
    assert_equal_logits(saved.load("cpu"), transformers.AutoModelForCausalLM.from_pretrained("hf"))


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_an_export_says_where_autotokenizer_would_change_its_tokenizer(name, caplog):
    save_theirs(name)
    SavedModel.open("hf").export(Path("again"))
    assert ("`PreTrainedTokenizerFast`" in caplog.text) == (name == "qwen2")


@pytest.mark.parametrize("name", ["qwen3.5", "mistral without a window"])
def test_heads_of_a_stated_size_need_not_divide_the_width(name, monkeypatch):
    family, settings = MODELS[name]
    monkeypatch.setitem(MODELS, name, (family, settings | {"num_attention_heads": 6, "head_dim": 16}))
    theirs = save_theirs(name)
    saved = SavedModel.open("hf")
    assert_equal_logits(saved.load("cpu"), theirs, length=8)
    saved.export(Path("again"))
    assert_equal_logits(saved.load("cpu"), load_strictly("again"), length=8)


def test_a_tied_table_may_be_stored_as_the_head():
    theirs = save_theirs("llama3")
    for file in Path("hf").glob("model*"):
        file.unlink()
    save_model(theirs, "hf/model.safetensors")
    assert "model.embed_tokens.weight" not in stored("hf")
    assert_equal_logits(SavedModel.open("hf").load("cpu"), theirs)


def test_a_licence_may_lie_in_the_config_beside_a_card_of_any_encoding():
    write_base()
    edit_json("base/config.json", license="cc-by-nc-sa-4.0")
    SavedModel.open("base").export(Path("again"))
    assert transformers.AutoConfig.from_pretrained("again").license == "cc-by-nc-sa-4.0"
    assert Path("again/README.md").read_text() == "---\nlicense: cc-by-nc-sa-4.0\n---\n"
    Path("base/README.md").write_bytes(b"---\r\nlicense: mit\r\n---\r\n\xa9 The makers")
    assert SavedModel.open("base").heritage()["licence"] == {"license": "mit"}


def test_sampling_and_stop_ids_may_lie_in_the_config():
    write_base()
    Path("base/generation_config.json").unlink()
    edit_json("base/config.json", eos_token_id=[EOS, 1, 2], do_sample=True, temperature=0.3)
    SavedModel.open("base").export(Path("again"))
    assert SavedModel.open("base").tokenizer().stop_ids == (EOS, 1, 2)
    theirs = load_strictly("again")
    assert theirs.generation_config.eos_token_id == theirs.config.eos_token_id == [EOS, 1, 2]
    assert theirs.generation_config.temperature == 0.3


def test_what_the_base_brought_reaches_every_export_though_the_base_is_gone(space):
    write_base(template="chatml")
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    edit_json("base/generation_config.json", **sampling, eos_token_id=[EOS, 7])
    templates = {"default": TEMPLATES["chatml"], "tool_use": TEMPLATES["llama3"]}
    Path("base/additional_chat_templates").mkdir()
    Path("base/additional_chat_templates/tool_use.jinja").write_text(templates["tool_use"])
    Path("base/chat_template.jinja").write_text(templates["default"])
    licence = {"license": "other", "license_name": "kiln-1.0", "license_link": "LICENSE.txt"}
    Path("base/README.md").write_text(f"---\n{yaml.safe_dump(licence | {'tags': ['base']})}---\n# Base\n")
    Path("base/LICENSE.txt").write_bytes(b"\xa9 The makers\r\n")
    write_jsonl("chats.jsonl", chats(20))
    phases = [{"name": name, "steps": 2, "seq_len": 128} for name in ("first", "second")]
    space.write(model="base", tokenizer=None, sources={"chats": "chats.jsonl"}, phases=phases, eval="off")

    space.lehr("export", "base", "copy")
    space.train("--stop-after", 1)
    shutil.rmtree("base")
    space.train()
    space.train("phases.1.steps=3")
    space.lehr("export", "out/checkpoints/step-5", "late")
    for folder in map(Path, ("copy", "out/phases/first", "out/final", "late")):
        generation = transformers.GenerationConfig.from_pretrained(folder)
        assert {key: getattr(generation, key) for key in sampling} == sampling
        assert generation.eos_token_id[:2] == [EOS, 7]
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == templates
        assert (folder / "LICENSE.txt").read_bytes() == b"\xa9 The makers\r\n"
        assert licence.items() <= yaml.safe_load((folder / "README.md").read_text().split("---")[1]).items()


@pytest.mark.parametrize(("value", "message"), [(torch.nan, "is not finite"), (1e6, "too large for fp16")])
def test_no_export_holds_a_value_that_is_not_finite(value, message):
    write_base()
    tensors = {key: tensor.clone() for key, tensor in stored("base").items()}
    save_file(tensors | {"model.norm.weight": torch.full((32,), value)}, "base/model.safetensors")
    with pytest.raises(Failure, match=message):
        SavedModel.open("base").export(Path("again"), dtype="fp16")
    assert not Path("again").exists()
