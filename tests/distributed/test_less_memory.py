"""The ways to save memory, all at once and on a mesh."""

import shutil
from pathlib import Path

import pytest

from tests.support import ranks
from tests.support.general_models import save_general
from tests.support.mixtures import save_mixture

pytestmark = [ranks.needs_ranks, pytest.mark.slow]

USUAL = {"model": "hf", "tokenizer": None, "precision": "fp16", "micro_batch": 1, "lr": 3e-3, "eval": "off"}
USUAL |= {"phases": [{"steps": 4, "seq_len": 32}], "checkpoint": {"every": 2, "keep": 4}}
USUAL |= {"report": {"tensorboard": False, "sample_tokens": 0}}
SMALL_STATE = {"state": "8bit", "offload": True, "clip": 0.1}
ON_NF4 = {"rank": 8, "base": "nf4", "tables": "bf16"}


@pytest.mark.parametrize(
    ("save", "lora", "optimizer", "layout"),
    [
        (lambda: save_mixture("Qwen3-MoE"), None, "muon", "shard=2 expert=2"),
        (lambda: save_general("ernie4_5_moe"), ON_NF4, "adamw", "shard=2"),
    ],
    ids=["full", "adapters"],
)
def test_a_killed_run_resumes_exactly_and_on_one_device_too(space, save, lora, optimizer, layout):
    save()
    space.write(**USUAL, lora=lora, optimizer={"name": optimizer} | SMALL_STATE)
    ranks.train(layout, "output=unbroken")
    assert not any(space.column("skipped", "unbroken"))
    for output in ("out", "one"):  # as after a kill in step 4, with a checkpoint made in the background
        shutil.copytree("unbroken", output, ignore=shutil.ignore_patterns("step-4", "final*", "phases"))
        Path(output, "status.json").write_text('{"state": "running", "step": 3}')

    assert "Resuming after step 2" in ranks.train(layout).out
    space.assert_same_run("out", "unbroken")
    assert "Resuming after step 2" in space.train("output=one").out
    assert space.column("loss", "one") == pytest.approx(space.column("loss"), rel=2e-3)
