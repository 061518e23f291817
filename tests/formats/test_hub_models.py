"""Models and tokenizers that are named by a hub id, with or without a revision."""

import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from lehr import Refusal
from lehr.checkpoint.folder import RunFolder
from lehr.saved import SavedModel
from tests.support.chats import write_base
from tests.support.fake_model_hub import serving_model_hub
from tests.support.tensors import assert_same_tensors
from tests.support.transformers_oracle import edit_json


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving_model_hub(monkeypatch, tmp_path / "hub") as server:
        yield server


def test_a_revision_names_its_own_weights_and_the_cache_serves_offline(hub, monkeypatch):
    first = write_base().state_dict()
    Path("base/modeling.py").write_text("")
    commit = hub.push("base", "v1.0", "refs/pr/1")
    second = write_base().state_dict()
    hub.push("base")
    assert SavedModel.open("org/model@v1.0").reference == f"org/model@{commit}"
    assert "model.safetensors" not in hub.downloads
    with pytest.raises(Refusal, match=r"org/model@v2.*the revision"):
        SavedModel.open("org/model@v2")

    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert_same_tensors(dict(SavedModel.open("org/model").tensors()), second)
        for revision in ("v1.0", "refs/pr/1", commit):
            assert_same_tensors(dict(SavedModel.open(f"org/model@{revision}").tensors()), first)
    assert "modeling.py" not in hub.downloads


@pytest.mark.parametrize("tokenizer", [None, "org/model"])
def test_a_run_records_its_commit_and_stays_at_it(space, hub, tokenizer):
    write_base()
    Path("base/LICENSE").write_text("The first.")
    commit = hub.push("base")
    space.write(model="org/model", tokenizer=tokenizer, eval="off")
    space.train("output=unbroken")
    space.train("--stop-after", 3)
    run = RunFolder(Path("out")).record().run
    assert run.model.base == run.tokenizer.path == f"org/model@{commit}"

    shutil.rmtree("base")
    write_base(template="chatml")
    hub.push("base")
    space.train("--stop-after", 5, "model.name=renamed")
    for checkpoint in Path("out/checkpoints").iterdir():  # so that it begins again
        (checkpoint / "model.safetensors").write_bytes(b"")
    space.train()
    assert_same_tensors(space.weights(), space.weights("unbroken"))
    assert Path("out/final/LICENSE").read_text() == "The first."
    assert "base_model: org/model\n" in Path("out/final/README.md").read_text()


def test_a_head_of_its_own_is_found_once_the_weights_are_there(hub):
    model = write_base(tie_embeddings=False)
    edit_json("base/config.json", tie_word_embeddings=True)
    hub.push("base")
    assert torch.equal(SavedModel.open("org/model").load("cpu").head.weight, model.head.weight)
