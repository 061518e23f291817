"""The survey of transformers' architectures passes what is right, and notices what is not."""

import importlib
import json
import subprocess
import sys

import pytest

from lehr.model.general import network
from tests.support.files import REPOSITORY

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="the survey forks")]


@pytest.fixture
def trial(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks")
    return importlib.import_module("architectures_trial")


def test_the_script_gives_each_kind_of_architecture_its_verdict(tmp_path):
    names = ["llama", "gpt_neox", "mamba2", "cpmant", "gemma4_unified_assistant"]
    command = [sys.executable, REPOSITORY / "benchmarks/architectures.py", *names, "--workers", "1"]
    done = subprocess.run([*command, "--json", tmp_path / "found.json"], capture_output=True, text=True)
    found = json.loads((tmp_path / "found.json").read_text())
    assert [found[name]["detail"] for name in names[:3]] == [
        "lehr's own model",
        "general path, fused head, packed",
        "general path, fused head, a row for each sample",
    ]
    assert [found[name]["kind"] for name in names[3:]] == ["refused by name", "not trainable by transformers"]
    assert "3 of the 4" in done.stdout
    assert done.returncode == 1  # which is under 80%


def test_samples_that_see_each_other_are_noticed(trial, tmp_path, monkeypatch):
    monkeypatch.setattr(network, "by_length", lambda function, ids, starts: function(ids))
    verdict = trial.try_architecture("mamba2", tmp_path)
    assert verdict.kind == trial.WRONG
    assert "losses" in verdict.detail


def test_one_tensor_that_learns_too_fast_is_noticed(trial, tmp_path):
    name = "gpt_neox.layers.3.post_attention_layernorm.bias"
    verdict = trial.try_architecture(
        "gpt_neox", tmp_path, [f"optimizer.rules=[{{match: {name}, multiple: 1.03}}]"]
    )
    assert verdict.kind == trial.WRONG
    assert name in verdict.detail


def test_layers_that_share_their_weights_export_what_lora_has_trained(trial, tmp_path):
    verdict = trial.try_architecture("zamba2", tmp_path, ["lora=4", "optimizer.name=adamw"])
    assert verdict.kind == trial.PASSES, verdict.detail
