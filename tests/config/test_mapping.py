"""A mapping means to `load_run` what the same settings mean in a file."""

import copy
from collections import ChainMap
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
import yaml

import lehr
import lehr.config
from lehr import Refusal
from tests.support import nanotron_samples

YAML = """
model: {base: 5m, tie_embeddings: false, pattern: [mamba, attention], state_size: 4}
seed: 7
tokenizer: null
sources:
  books: data/books.txt
  web: {path: [a.jsonl, my notes/b c.jsonl], shuffle: false}
  mine: {python: true}
optimizer: {betas: [0.9, 0.95], eps: 1e-8}
lr: {peak: 3e-4, warmup: 0.1}
phases:
- {tokens: 2M, mix: {books: 3, web: 0.5}}
- {steps: 10}
eval: off
"""
HYPER_PARALLEL = """
model: {vocab_size: 257, hidden_size: 32, num_hidden_layers: 4}
data: {max_seq_len: 32, shuffle: false}
train: {max_steps: 4, optimizer: {lr: 0.0003, betas: [0.9, 0.95]}, checkpoint: {output_dir: out}}
"""
SOURCES = {"sources": {"a": "a.txt"}}

each_loader = pytest.mark.parametrize(
    "load_run", [lehr.load_run, lehr.config.load_run], ids=["lehr", "config"]
)


def settings():
    return {
        "model": {"base": "5m", "tie_embeddings": False, "pattern": ("mamba", "attention"), "state_size": 4},
        "seed": np.int64(7),
        "tokenizer": None,
        "sources": {
            "books": Path("data/books.txt"),
            "web": {"path": [Path("a.jsonl"), "my notes/b c.jsonl"], "shuffle": False},
            "mine": {"python": True},
        },
        "optimizer": ChainMap({"betas": (0.9, np.float64(0.95))}, {"eps": 1e-8}),
        "lr": {"peak": 3e-4, "warmup": 0.1},
        "phases": [{"tokens": 2e6, "mix": {"books": 3, "web": 0.5}}, {"steps": 10}],
        "eval": False,
    }


def message(mapping, **keywords):
    with pytest.raises(Refusal) as refusal:
        lehr.load_run(mapping, **keywords)
    return str(refusal.value)


@each_loader
@pytest.mark.parametrize(
    ("overrides", "keywords"),
    [
        ((), {}),
        (("seed=1", "phases.1.steps=20", "sources.books.field=body"), {"output": Path("out"), "model": "1m"}),
        (("phases=[{steps: 3}]",), {"data": ["other.txt"], "tokenizer": "bytes"}),
    ],
)
def test_a_mapping_equals_the_file(load_run, overrides, keywords):
    name = "other" if "data" in keywords else "books"  # a file names the output, and else the first source
    Path(f"{name}.yaml").write_text(YAML)
    run = load_run(MappingProxyType(settings()), *overrides, **keywords)
    assert run == load_run(f"{name}.yaml", *overrides, **keywords)
    assert run.output == str(Path.cwd() / keywords.get("output", f"runs/{name}"))


@pytest.mark.parametrize(
    ("text", "theirs"),
    [(nanotron_samples.CONFIG, "tokens.train_steps=9"), (HYPER_PARALLEL, "train.max_steps=9")],
    ids=["nanotron", "hyper_parallel"],
)
def test_another_trainers_config_may_be_a_mapping(text, theirs):
    Path("run.yaml").write_text(text)
    run = lehr.load_run(yaml.safe_load(text), theirs, "seed=5")
    from_file = lehr.load_run("run.yaml", theirs, "seed=5")
    assert run == from_file
    assert run.document.notes == from_file.document.notes
    assert (run.phases[0].steps, run.seed) == (9, 5)


@each_loader
def test_the_callers_mapping_is_neither_changed_nor_kept(load_run):
    mine = settings()
    run = load_run(mine, "phases.0.mix.web=2", "sources.web.path.0=c.jsonl", output="out")
    assert mine == settings()
    tree = copy.deepcopy(run.document.tree)
    mine["phases"][1]["steps"] = 99
    mine["sources"]["mine"].clear()
    assert run.document.tree == tree


@pytest.mark.parametrize(
    ("mapping", "expected"),
    [
        ({"sed": 1}, "settings: sed: unknown key. Did you mean `seed`?"),
        ({"phases": [{"steps": 1.5}]}, "settings: phases.0.steps: expected a whole number"),
        ({"seed": True}, "settings: seed: expected a whole number"),
        ({"lr": float("nan")}, "settings: lr: expected a number"),
        ({"seed": 10**5000}, "settings: seed: this number is too large"),
        ({"phases": {0: {"steps": 1}}}, "settings: phases: a key must be a string, and `0` is"),
        ({"lr": {"": 1}}, "settings: lr: a key must be a word"),
        ({"freeze": ["a"] * 200_001}, "200,000 values"),
        ({"freeze": ["a" * 2**20] * 3}, "settings: freeze.1: past the limit of 2 MB"),
    ],
    ids=range(9),
)
def test_a_refusal_names_the_key(mapping, expected):
    assert expected in message(SOURCES | mapping)


def test_a_mapping_that_contains_itself_is_refused():
    mapping = dict(SOURCES)
    mapping["model"] = {"pattern": [mapping]}
    assert "contains itself" in message(mapping)


class Code:
    def __str__(self):
        return "5m"


@pytest.mark.parametrize("value", [Code(), Code, len, b"5m", {"5m"}, np.zeros(2)], ids=range(6))
def test_an_object_is_never_taken_for_its_text(value):
    for text in (message(SOURCES | {"model": value}), message(SOURCES, model=value)):
        assert text.startswith("settings: model: ")
        assert "plugins=" in text


@pytest.mark.parametrize(
    "data",
    [
        ["The kiln is hot.", "So is the glass."],
        ["one text"] * 300_000,
        ("line\nline",),
        "The kiln is hot.",
        [{"text": "a"}],
        [[1, 2, 3]],
        {"path": ["The kiln is hot."]},
        iter(["a"]),
    ],
    ids=range(8),
)
def test_data_in_place_of_a_source_is_refused_with_the_way_out(data):
    text = message({"sources": {"mine": data}})
    assert text.startswith("settings: sources.mine")
    assert "sources={" in text
    assert "{python: true}" in text


def test_records_are_no_paths_for_the_keyword_either():
    assert "{python: true}" in message({}, data=[{"text": "a"}])


def test_a_folder_may_have_a_name_like_a_text():
    Path("my old notes").mkdir()
    run = lehr.load_run({"sources": {"notes": ["my old notes"]}})
    assert run.sources["notes"].path == (str(Path.cwd() / "my old notes"),)
