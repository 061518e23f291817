"""What `lehr plan` says of a phase that samples its answers."""

import pytest

from tests.support.rollouts import PLUGIN, write_run


@pytest.mark.slow
def test_a_plan_counts_the_groups_the_whole_model_that_samples_and_the_answers_that_are_kept(space):
    write_run(space, {"max_tokens": 500}, model="8b", device=None, precision=None, micro_batch=1)

    def planned(*overrides):
        layout = "--devices", 64, "--device-type", "h100", "parallel.shard=64", "recompute=full"
        return space.json("plan", "run.yaml", *layout, *PLUGIN, "samples_per_step=64", *overrides)

    usual = planned()
    assert usual["estimates"]["memory_bytes"] > (4 + 2) * usual["parameters"]  # in fp32, and cast to bf16
    larger = planned("objective.group=256")["estimates"]
    assert all(larger[key] > usual["estimates"][key] for key in ("memory_bytes", "seconds", "disk_bytes"))
    assert (
        planned("objective.group=256", "objective.updates=4")["estimates"]["seconds"] > 2 * larger["seconds"]
    )
