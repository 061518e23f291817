"""Preferences train on every layout what one process trains, and the reference is read on any."""

import shutil
from pathlib import Path

import pytest

from tests.support import ranks
from tests.support.matrix import IS_FULL
from tests.support.models import HYBRID, TINY
from tests.support.preferences import METHODS, after_imitation, write_run
from tests.support.ranks import assert_agree, needs_ranks

pytestmark = [needs_ranks, pytest.mark.slow]

MODELS = {
    "dense": {"model": TINY | {"dropout": 0.1}},
    "hybrid": {"model": HYBRID},
    "experts": {"model": TINY | {"experts": 4, "active_experts": 2, "expert_size": 16}},
    "frozen head": {"freeze": ["embedding"]},
}
LAYOUTS = ["replicate=2", "shard=3", "tensor=2", "context=4", "pipeline=2", "tensor=2 context=2 pipeline=2"]
CASES = [("orpo", "frozen head", "context=2"), ("dpo", "dense", "pipeline=2")]
if IS_FULL:
    CASES = [("orpo", "frozen head", "tensor=2 context=2"), ("kto", "dense", "replicate=2 pipeline=2")]
    CASES += [(method, "dense", layout) for method in METHODS for layout in LAYOUTS]
    CASES += [("dpo", model, layout) for model in ("hybrid", "frozen head") for layout in LAYOUTS[1:5]]
    CASES += [(method, "experts", "shard=2 expert=2") for method in METHODS]


@pytest.mark.parametrize(("method", "model", "layout"), CASES)
def test_a_layout_trains_what_one_process_trains(space, method, model, layout):
    write_run(
        space, micro_batch=1 if method == "dpo" else 3, **after_imitation(method, steps=3) | MODELS[model]
    )
    space.train("output=alone")
    ranks.train(layout)
    assert_agree(space, "out", "alone", absolute=2e-5)


def test_a_run_goes_on_in_another_layout_and_finds_its_reference_there(space):
    write_run(space, **after_imitation("kto", steps=5), checkpoint={"keep": 1})
    space.train("output=alone")
    space.train("phases.1.steps=3")
    shutil.rmtree("out/phases/sft")
    kept = Path("out/reference/step-2.safetensors").stat().st_size
    assert "Carrying on with the reference" in ranks.train("shard=2").err
    assert Path("out/reference/step-2.safetensors").stat().st_size > kept
    for key in ("loss", "kl"):
        assert space.column(key) == pytest.approx(space.column(key, "alone"), abs=2e-5)
