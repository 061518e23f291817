"""The programs in examples/, run as their docstrings say."""

import runpy
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.files import REPOSITORY

# What each must leave in its run's record.
EXAMPLES = {"loss_term": "confidence", "optimizer": "lion", "layer": "shortconvolution", "model": "recurrent"}
SMALL = ["tokenizer=bytes", "precision=fp32", "device=cpu", "eval=off", "report.sample_tokens=0"]
SMALL += ["phases.0.steps=8", "phases.0.seq_len=16", "tokens_per_step=64"]


def test_there_are_four_and_each_is_short():
    lengths = {path.stem: path.read_text().count("\n") for path in (REPOSITORY / "examples").glob("*.py")}
    assert lengths.keys() == EXAMPLES.keys()
    assert max(lengths.values()) < 60


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_it_learns_as_a_program_and_as_a_plugin(space, monkeypatch, name):
    path = REPOSITORY / "examples" / f"{name}.py"
    monkeypatch.setattr(sys, "argv", [str(path), "data.jsonl", "output=program", *SMALL])
    command = runpy.run_path(str(path), run_name="__main__")["__doc__"].strip().splitlines()[-1]
    replacements = {"TEXTS": "data.jsonl", f"examples/{name}.py": path}
    space.lehr(*(replacements.get(word, word) for word in shlex.split(command)[1:]), "output=plugin", *SMALL)
    for output in ("program", "plugin"):
        losses = space.column("loss", output)
        assert losses[-1] < losses[0] - 0.1
        assert f'"{EXAMPLES[name]}":' in Path(output, "record.json").read_text().partition('"plugins"')[2]
