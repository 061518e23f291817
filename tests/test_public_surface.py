"""A program that was written against a release keeps working.

stored/surface.json has each released name with its arguments: `=` marks a default and `!` a keyword.
"""

import inspect
import json
from functools import reduce
from importlib import import_module

import pytest
import torch
import yaml

import lehr
from tests.support.files import REPOSITORY
from tests.support.models import TINY
from tests.support.nanotron_samples import CONFIG

RELEASED = json.loads((REPOSITORY / "tests/stored/surface.json").read_text())


def find(name):
    module, _, path = name.partition(":")
    first, *rest = path.split(".")
    found = getattr(import_module(module), first)
    return reduce(getattr, rest, found() if first == "Team" and rest else found)


def test_every_released_name_takes_the_released_arguments():
    for name, released in RELEASED.items():
        found = find(name)
        if not released:
            continue
        words = released.split()
        signature = inspect.signature(found)
        parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
        positional = [word.strip("*=") for word in words if "!" not in word]
        assert [parameter.name for parameter in parameters[: len(positional)]] == positional, name
        assert {word.strip("*=!") for word in words} <= signature.parameters.keys(), name
        required = {p.name for p in parameters if p.default is p.empty and "*" not in str(p)}
        assert required <= {word.strip("!") for word in words}, name


def test_a_program_of_the_first_release(space):
    from lehr.interop import hyper_parallel, nanotron
    from lehr.parallel.team import Team

    from lehr.config import PRESETS, ModelSpec, Plan, dump_run, load_run, run_from_mapping, run_to_mapping
    from lehr.model import Cache, Layout, Transformer, initialise
    from lehr.training import Display, Outcome

    class Watch(lehr.Callback):
        def on_evaluate(self, trainer, metrics):
            seen.append((trainer.team.rank, trainer.team.collect(trainer.step), trainer.team.most(3)))

    seen = []
    run = lehr.load_run("run.yaml", "phases.0.steps=4")
    assert run == load_run("run.yaml", "phases.0.steps=4") == run_from_mapping(run_to_mapping(run))
    assert "steps: 4" in dump_run(run) and PRESETS["5m"]["layers"] == 4
    trainer = lehr.Trainer(run, callbacks=[Watch(), Display()], team=Team())
    assert trainer.train_step()["lr"] == Plan(trainer.run).rate(1) == trainer.plan.rate(1)
    assert isinstance(trainer.model, Transformer)
    assert trainer.train() == Outcome("finished", 4, space.path / "out")
    assert seen == [(0, [4], 3)]
    assert lehr.parallel.team.Team is Team
    theirs = yaml.safe_load(CONFIG)
    assert nanotron.is_nanotron(theirs) and not hyper_parallel.is_hyper_parallel(theirs)

    spec = ModelSpec(vocab_size=50, head_dim=8, **TINY)
    model = Transformer(spec)
    initialise(model, seed=0)
    ids = torch.randint(50, (1, 5))
    cache = model.new_cache()
    logits = model.logits(model(ids, cache=cache))
    assert isinstance(cache, Cache) and cache.length == 5
    assert logits.shape == (1, 5, 50) and logits.isfinite().all()
    assert Layout.of(spec, ids).positions.tolist() == [[0, 1, 2, 3, 4]]
    assert sum(weight.numel() for weight in model.parameters()) == spec.parameter_count


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"]])
def test_help_waits_for_no_large_library(space, words):
    prelude = "import atexit\natexit.register(lambda: print('loaded:', *sorted(sys.modules)))"
    loaded = space.process(*words, prelude=prelude, cold=True).out.partition("loaded:")[2].split()
    assert "lehr.cli" in loaded
    assert "lehr.config" not in loaded  # it would take longer than all the rest
    assert not {"torch", "numpy", "pyarrow", "tokenizers", "rich", "huggingface_hub"} & set(loaded)
