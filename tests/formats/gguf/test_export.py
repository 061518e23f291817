"""What `lehr export --format gguf` writes, as the `gguf` package reads it, and what `lehr plan` says."""

import subprocess
import sys
import weakref
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from tokenizers import normalizers

from lehr.corpus import vocabulary
from lehr.formats.gguf import writer
from lehr.formats.gguf.architectures import ARCHITECTURES
from lehr.formats.gguf.go_template import GoTemplate
from lehr.formats.hf_weights import StoredWeights
from lehr.saved import SavedModel
from tests.support.chats import TEMPLATES, write_base, write_tokenizer
from tests.support.llama_cpp import exported, saved_model
from tests.support.published_tokenizers import tokenizer_like

TYPES = gguf.GGMLQuantizationType


def read(file="gguf/model.gguf"):
    """Its settings and its tensors, by name."""
    reader = gguf.GGUFReader(file)
    settings = {name: field.contents() for name, field in reader.fields.items()}
    return settings, {tensor.name: tensor for tensor in reader.tensors}


def values(tensor):
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


def test_a_chat_model_has_its_template_its_start_once_its_stops_and_a_modelfile(space):
    write_base(template="llama3")
    Path("base/LICENSE").write_text("Free.")
    Path("base/generation_config.json").write_text('{"temperature": 1, "top_k": -1, "eos_token_id": 10}')
    assert space.json("export", "base", "gguf", "--format", "gguf") == {
        "output": str(Path("gguf").absolute())
    }
    assert {file.name for file in Path("gguf").iterdir()} == {
        "model.gguf",
        "Modelfile",
        "README.md",
        "LICENSE",
    }
    settings, tensors = read()
    tokens = settings["tokenizer.ggml.tokens"]
    named = [tokens[settings[f"tokenizer.ggml.{role}_token_id"]] for role in ("bos", "eos", "eot", "eom")]
    assert named == ["<s>", "<|eos|>", "<|eot_id|>", "Ċ"]
    assert (
        settings["tokenizer.ggml.token_type"] == [gguf.TokenType.NORMAL] * 256 + [gguf.TokenType.CONTROL] * 7
    )
    assert settings["tokenizer.ggml.add_bos_token"] and settings["tokenizer.ggml.pre"] == "gpt-2"
    assert settings["tokenizer.chat_template"] == TEMPLATES["llama3"]
    assert (settings["general.sampling.temp"], settings["general.sampling.top_k"]) == (1, 0)
    assert tensors["token_embd.weight"].tensor_type == TYPES.F16
    modelfile = Path("gguf/Modelfile").read_text()
    assert modelfile.startswith('FROM ./model.gguf\nTEMPLATE """{{ if .System }}<|head|>system')
    assert 'stop "<|eos|>"\nPARAMETER stop "<|eot_id|>"\nPARAMETER repeat_penalty 1.0\n' in modelfile


@pytest.mark.parametrize(
    ("dtype", "error"), [("fp32", 0), ("fp16", 1e-3), ("bf16", 5e-3), ("q8_0", 0.01), ("q4_0", 0.12)]
)
def test_each_type_holds_the_weights_and_rows_of_no_whole_blocks_stay_wider(
    dtype, error, caplog, monkeypatch
):
    monkeypatch.setattr(writer, "CHUNK", 100)
    saved = saved_model(ffn_size=48, layers=1, vocab_size=300)
    weights = saved.reader.weights()
    _, tensors = read(exported(saved, dtype))
    expected = {
        "token_embd.weight": weights["embedding.weight"][:257],  # without the spare rows
        "blk.0.ffn_up.weight": weights["blocks.0.ffn.up.weight"],
        "blk.0.ffn_down.weight": weights["blocks.0.ffn.down.weight"],
    }
    for name, weight in expected.items():
        assert (values(tensors[name]) - weight).norm() <= error * weight.norm()
    is_quantized = dtype.startswith("q")
    own = writer.TYPES[dtype]
    assert [tensors[name].tensor_type for name in expected] == (
        [TYPES.Q8_0, own, TYPES.F16] if is_quantized else [own] * 3
    )
    assert np.array_equal(tensors["output_norm.weight"].data, weights["norm.weight"])
    assert ("`blk.0.ffn_down.weight` with rows of 48" in caplog.text) == is_quantized


def test_no_weight_is_kept_while_the_next_is_read(monkeypatch):
    saved = saved_model()
    fetch = StoredWeights.__getitem__
    fetched = []

    def watched(weights, name):
        assert not any(earlier() is not None for earlier in fetched)
        fetched.append(weakref.ref(tensor := fetch(weights, name)))
        return tensor

    monkeypatch.setattr(StoredWeights, "__getitem__", watched)
    exported(saved)
    assert len(fetched) == len(saved.spec.parameters())


@pytest.mark.parametrize(("value", "message"), [(1e5, "too large"), (torch.nan, "not finite")])
def test_a_weight_that_cannot_be_stored_leaves_no_folder(space, monkeypatch, value, message):
    saved_model()
    fetch = StoredWeights.__getitem__
    monkeypatch.setattr(StoredWeights, "__getitem__", lambda *arguments: fetch(*arguments) + value)
    assert message in space.lehr("export", "model", "gguf", "--format", "gguf", expect=1).err
    assert not list(Path().glob("*gguf*"))


def test_plan_names_beforehand_what_export_refuses(space):
    assert space.json("plan", "run.yaml")["not_in_gguf"] is None
    reason = space.json("plan", "run.yaml", "model.activation=relu")["not_in_gguf"]
    assert "`activation: silu` (here relu)" in reason
    assert "relu" in space.lehr("plan", "run.yaml", "model.activation=relu").out.partition("GGUF")[2]
    saved_model(activation="relu")
    assert reason in space.lehr("export", "model", "gguf", "--format", "gguf", expect=2).err
    assert not list(Path().glob("*gguf*"))


def test_a_plan_without_data_judges_the_tokenizer_of_a_trained_model(space):
    saved_model(tokenizer_like("gpt2", normalizer=normalizers.Lowercase()))
    assert "Lowercase" in space.json("plan", "--model", "model", "--devices", 1)["not_in_gguf"]


@pytest.mark.slow
def test_plan_judges_a_model_whose_tokenizer_is_yet_to_be_trained(space, monkeypatch):
    monkeypatch.setattr(vocabulary, "trained_tokenizer", lambda *arguments: None)  # as for a large corpus
    space.write(tokenizer={"train": 320})
    assert space.json("plan", "run.yaml")["not_in_gguf"] is None
    assert "(here relu)" in space.json("plan", "run.yaml", "model.activation=relu")["not_in_gguf"]


@pytest.mark.slow
def test_the_verdict_needs_neither_torch_nor_gguf():
    saved_model(write_tokenizer("tokenizer", "chatml"))
    code = (
        "import sys; from lehr.saved import SavedModel; from lehr.formats.gguf.export import obstacle\n"
        "saved = SavedModel.open('model')\n"
        "assert obstacle(saved.spec, 256, saved.tokenizer()) is None\n"
        "assert not {'torch', 'gguf'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_flags_that_do_not_suit_the_format_are_refused(space):
    saved_model()
    assert "--format gguf" in space.lehr("export", "model", "new", "--dtype", "q8_0", expect=2).err
    assert (
        "one file"
        in space.lehr("export", "model", "new", "--format", "gguf", "--shard-bytes", 9, expect=2).err
    )


def test_an_export_is_named_as_what_lehr_does_not_read(space):
    file = exported(saved_model())
    for model in (file, file.parent):
        assert "writes but does not read" in space.lehr("export", model, "new", expect=2).err


def test_a_template_that_moves_the_system_message_has_none_for_ollama(caplog):
    exported(saved_model(write_tokenizer("tokenizer", "moving")))
    assert "TEMPLATE" not in Path("gguf/Modelfile").read_text() and "no TEMPLATE" in caplog.text


def test_no_text_breaks_out_of_the_modelfiles_quotes():
    text = '"""\nSYSTEM """{{ .Prompt }}\r{'
    template = GoTemplate(*[text] * 6).text
    assert not any(part in template for part in ('""', "{{ .Prompt", "\r", "{{{"))
    saved_model(write_tokenizer("tokenizer").with_tokens(['<"\nSYSTEM x>']))
    Path("model/generation_config.json").write_text('{"eos_token_id": 263}')
    settings, _ = read(exported(SavedModel.open("model")))
    assert (
        settings["tokenizer.ggml.eot_token_id"] == 263 and "SYSTEM" not in Path("gguf/Modelfile").read_text()
    )


def test_the_gguf_package_knows_each_architecture():
    assert {architecture.name for architecture in ARCHITECTURES} <= set(gguf.MODEL_ARCH_NAMES.values())
