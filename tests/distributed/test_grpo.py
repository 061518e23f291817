"""GRPO on several ranks gives the answers and the steps of one process."""

from pathlib import Path

import pytest

from tests.support import ranks
from tests.support.matrix import IS_FULL
from tests.support.rollouts import PLUGIN, REWARDS, sampled_ids, write_run

pytestmark = [ranks.needs_ranks, pytest.mark.slow]

LAYOUTS = ["replicate=2", "shard=2"]
if IS_FULL:
    LAYOUTS += ["tensor=2", "context=2", "pipeline=2", "replicate=2 shard=2", "shard=2 pipeline=2"]
SGD = {"optimizer": {"name": "sgd"}, "lr": {"peak": 0.3, "warmup": 0, "decay": "none"}}  # Adam hides a scale

FAILING = """
def places(prompt, answer, record, sound=places):
    if prompt == {prompt!r}:
        raise KeyError("no such tool")
    return sound(prompt, answer, record)
"""


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_samples_the_same_answers_and_makes_the_same_steps(space, layout):
    """Three prompts and an odd number of rows divide among no ranks."""
    write_run(space, {"updates": 2, "kl": 0.1} if layout != "replicate=2" else {}, micro_batch=2, **SGD)
    space.train(*PLUGIN, "output=alone")
    ranks.train(layout, *PLUGIN)
    assert sampled_ids() == sampled_ids("alone")
    assert all(len(set(map(tuple, group))) > 1 for step in sampled_ids().values() for group in step)
    ranks.assert_agree(space, "out", "alone")


def test_a_reward_that_fails_on_one_rank_ends_all_with_one_message_and_loses_no_step(space):
    write_run(space, **SGD)
    of_second_rank = space.json("batch", "run.yaml", "--step", 3, *PLUGIN)["groups"][1]
    Path("rewards.py").write_text(REWARDS + FAILING.format(prompt=of_second_rank["prompt"]))
    message = ranks.train("shard=2", *PLUGIN, expect=2).err
    assert message.count("no such tool") == 1
    assert of_second_rank["origin"] in message
    assert space.checkpoints() == ["step-2"]

    Path("rewards.py").write_text(REWARDS)
    ranks.train("shard=2", *PLUGIN)
    ranks.train("shard=2", *PLUGIN, "output=whole")
    space.assert_same_run("out", "whole")
