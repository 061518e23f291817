"""`lehr push` against a local server, and the card that goes with a model."""

import json
import os
import re
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from lehr.formats.usage import THIS_MODEL, with_usage
from lehr.saved import SavedModel
from tests.support.chats import chats, write_base
from tests.support.fake_model_hub import serving_model_hub
from tests.support.inputs import write_jsonl
from tests.support.tensors import assert_same_tensors


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving_model_hub(monkeypatch, tmp_path / "hub") as server:
        yield server


def tune(space, base, *overrides):
    Path("chats.jsonl").write_text("".join(f"{json.dumps(chat)}\n" for chat in chats(60)))
    phases = [{"steps": 2, "seq_len": 128}]
    space.write(model=base, tokenizer=None, sources={"talk": "chats.jsonl"}, phases=phases, report={})
    space.train("report.sample_tokens=0", *overrides)


def test_a_run_is_uploaded_privately_with_its_card_and_loads_from_there(space, hub):
    write_base(template="chatml")
    Path("base/README.md").write_text("---\nlicense: mit\n---\n")
    commit = hub.push("base")
    tune(space, "org/model", "lora=2")
    Path("out/final/.env").write_text("a secret")

    result = space.lehr("push", "out", "org/model", "--json")
    assert json.loads(result.out)["url"] == f"{hub.url}/org/model"
    assert hub.is_private is True
    assert ".env" in result.err and ".env" not in hub.files
    assert_same_tensors(*(dict(SavedModel.open(model).tensors()) for model in ("org/model", "out")))

    text = hub.files["README.md"].decode()
    front = ModelCard(text).data
    assert (front.base_model, front.license, front.library_name) == ("org/model", "mit", "transformers")
    held_out = f"{space.metrics()[-1]['eval_loss']:.4f}"
    for fact in (commit, "LoRA of rank 2", "`chats.jsonl`", held_out, 'name = "org/model"'):
        assert fact in text
    assert str(space.path) not in text


def test_nothing_becomes_public_unless_asked(space, hub):
    write_base()
    space.lehr("push", "base", "org/model")
    space.lehr("push", "base", "org/model")
    assert hub.is_private is True
    space.lehr("push", "base", "org/model", "--public")
    assert hub.is_private is False

    before = hub.files
    write_base()
    assert "is public. Add --public" in space.lehr("push", "base", "org/model", expect=2).err
    assert hub.files == before


def test_earlier_weights_do_not_shadow_new_shards(space, hub):
    write_base()
    space.lehr("push", "base", "org/model", "--dtype", "fp16")
    space.lehr("export", "base", "shards", "--shard-bytes", "20k")
    assert "earlier model.safetensors" in space.lehr("push", "shards", "org/model").err
    assert set(hub.files) == {path.name for path in Path("shards").iterdir()}

    hub.commit({"adapter_config.json": b"{}"})
    assert "holds an adapter" in space.lehr("push", "shards", "org/model", expect=2).err


def test_a_bad_name_token_or_model_creates_nothing(space, hub, monkeypatch):
    write_base()
    assert "no name of a repository" in space.lehr("push", "base", "a/b/c", expect=2).err
    Path("empty").mkdir()
    assert "no config.json" in space.lehr("push", "empty", "org/model", expect=2).err
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    message = space.lehr("push", "base", "org/model", expect=2).err
    assert "hf auth login" in message and "hf_another" not in message
    assert hub.is_private is None


def test_a_name_stays_text_in_the_card(space):
    name = "a|b`<img src=x>.jsonl" if os.name == "posix" else "a`b.jsonl"  # Windows has no such names
    write_jsonl(Path(name), ["some words of text"] * 50)
    space.write(sources={"data": name}, eval="off", phases=[{"steps": 1, "seq_len": 32}])
    space.train()
    card = Path("out/final/README.md").read_text(encoding="utf-8")
    assert "`` " + name.replace("|", "\\|") + " ``" in card
    assert "None was measured." in card


def test_each_format_has_its_own_use_and_keeps_the_rest():
    theirs = "---\nlicense: mit\nlibrary_name: transformers\n---\n# Mine\n"
    assert with_usage(theirs, "hf", chats=True) == theirs
    adapter = with_usage(theirs, "peft", chats=True)
    again = with_usage(adapter, "gguf", chats=True, file="mine.gguf")
    assert ModelCard(adapter).data.library_name == "peft"
    assert ModelCard(again).data.to_dict() == {"license": "mit", "library_name": "gguf"}
    assert "# Mine" in again and "llama-cli -m mine.gguf" in again
    assert "AutoPeftModel" in adapter and "AutoPeftModel" not in again


@pytest.mark.slow
@pytest.mark.parametrize("format", ["hf", "peft"])
def test_the_cards_example_runs(space, format, capsys):
    write_base(template="chatml")
    tune(space, "base", "lora=2")
    space.lehr("export", "out", "export", "--format", format)
    card = Path("export/README.md").read_text(encoding="utf-8")
    exec(re.search("```python\n(.*?)```", card, re.DOTALL)[1].replace(THIS_MODEL, "export"), {})
    assert "<|im_start|>user\nHello" in capsys.readouterr().out
