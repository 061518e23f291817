"""`lehr push` against a local server, and the card that goes with a model."""

import json
import os
import re
import shlex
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


@pytest.mark.slow
@pytest.mark.parametrize("format", ["hf", "lehr", "hermes", "peft", "gguf"])
def test_each_format_has_the_runs_card_and_no_local_path(space, hub, format):
    write_base(template="chatml")
    tune(space, "base", "lora=2")
    space.lehr("push", "out/checkpoints/step-2", "org/model", "--format", format)
    card = hub.files["README.md"].decode()
    assert f"{space.metrics()[-1]['eval_loss']:.4f}" in card
    assert not any(space.path.name.encode() in content for content in hub.files.values())
    if format in ("lehr", "hermes"):
        space.lehr(*shlex.split(re.search("^lehr (generate .*)", card, re.MULTILINE)[1]), "--max-tokens", 2)
    elif format != "gguf":
        space.lehr("generate", "org/model", "--chat", "--prompt", "Hello", "--max-tokens", 2)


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
    monkeypatch.delenv("HF_TOKEN")
    assert "You need a token" in space.lehr("push", "base", "org/model", expect=2).err
    assert hub.is_private is None


def test_an_export_that_is_not_whole_is_not_uploaded(space, hub):
    write_base()
    space.lehr("export", "base", "shards", "--shard-bytes", "20k")
    shard = min(Path("shards").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert shard.name in space.lehr("push", "shards", "org/model", expect=2).err
    shard.unlink()
    assert shard.name in space.lehr("push", "shards", "org/model", expect=2).err
    assert hub.is_private is None


@pytest.mark.parametrize("failing", ["/lfs/", "/api/models/org/model/commit"])
def test_an_upload_that_fails_halfway_changes_nothing_and_can_be_repeated(space, hub, failing):
    write_base()
    space.lehr("push", "base", "org/model")
    before = hub.files
    push = ("push", "base", "org/model", "--format", "gguf", "--dtype", "q8_0", "--public")
    hub.failing = failing
    assert "Run the command again" in space.lehr(*push, expect=1).err
    assert hub.files == before and hub.is_private
    hub.failing = ()
    space.lehr(*push)
    assert set(hub.files) == {*before, "model.gguf", "Modelfile", "README.md"} and not hub.is_private


def test_an_earlier_models_template_is_not_left_beside_a_new_model(space, hub):
    write_base()
    space.lehr("push", "base", "org/model")
    own = set(hub.files)
    hub.commit(hub.files | dict.fromkeys(("chat_template.jinja", "LICENSE", "notes.txt"), b"earlier"))
    assert "earlier chat_template.jinja" in space.lehr("push", "base", "org/model").err
    assert set(hub.files) == own | {"LICENSE", "notes.txt"}


@pytest.mark.slow
def test_the_card_names_each_kind_of_source_and_keeps_what_may_be_secret(space):
    Path("set").mkdir()
    write_jsonl(Path("set/train.jsonl"), ["some words of text"] * 50)
    Path("plugin.py").write_text(
        "def nothing(forward, password, tries):\n    return forward.hidden.sum() * 0\n"
    )
    space.write(
        tokenizer={"path": "bytes", "add": ["/no_think"]},
        sources={"set": {"dataset": "set"}, "noise": {"random": 1000}},
        objective={"terms": {"nothing": {"options": {"password": "sesame", "tries": 3}}}},
        eval="off",
        phases=[{"steps": 2, "seq_len": 32, "mix": {"set": 1, "noise": 1}}],
    )
    space.train("--plugin", "plugin.py")
    card = Path("out/final/README.md").read_text(encoding="utf-8")
    for fact in ("| `set` | `set` |", "| `noise` | random ids |", "/no_think", "tries: 3"):
        assert fact in card
    assert "sesame" not in card and str(space.path) not in card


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
