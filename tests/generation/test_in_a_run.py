"""Sampling in the middle of a run: on any layout as on one device, and without a trace in training."""

import pytest

from lehr.engine.engine import Engine
from lehr.generation import Sampling, generate_batch
from lehr.training.policy import sampling_model
from tests.support import ranks
from tests.support.matrix import IS_FULL
from tests.support.models import HYBRID, TINY
from tests.support.tensors import assert_same_tensors

PROMPTS = [[84, 104, 101], [65], [1, 2, 3, 4, 5]]
STEPS = 3
MODELS = {
    "hybrid": {"model": HYBRID},
    "mixture on nf4": {
        "model": TINY | {"experts": 4, "active_experts": 2},
        "lora": {"rank": 2, "base": "nf4"},
    },
}
CASES = [("shard=2", "mixture on nf4")]
ALL_LAYOUTS = ["replicate=2", "shard=3", "tensor=2", "pipeline=2", "context=2", "replicate=2 shard=2"]
ALL_CASES = [(layout, model) for layout in ALL_LAYOUTS for model in MODELS]
ALL_CASES.append(("shard=2 expert=2", "mixture on nf4"))


def sample_before_steps(rank, patch=setattr):
    """Rank 1 makes more passes than rank 0, and any others make none."""
    accumulate = Engine.accumulate
    found = []

    def sampling_first(engine, *arguments):
        with sampling_model(engine) as model:
            if rank < 2:
                sampling = Sampling(2 + 3 * rank, 1.0)
                groups = generate_batch(model, PROMPTS, sampling, stop_ids=(), vocab_size=256)
                found.extend([*answer.ids[:2], *answer.log_probabilities[:2]] for (answer,) in groups)
                ranks.note(rank, found=found)
        return accumulate(engine, *arguments)

    patch(Engine, "accumulate", sampling_first)


@pytest.mark.slow
def test_sampling_follows_the_weights_and_changes_none(space, monkeypatch):
    space.write(precision="bf16", phases=[{"steps": STEPS, "seq_len": 32}], eval="off")
    space.train("output=without")
    sample_before_steps(0, monkeypatch.setattr)
    space.train()
    assert_same_tensors(space.weights(), space.weights("without"))
    found = ranks.notes()[0]["found"]
    assert len({tuple(answer) for answer in found}) == len(found) == STEPS * len(PROMPTS)


@pytest.mark.slow
@ranks.needs_ranks
@pytest.mark.parametrize(("layout", "model"), ALL_CASES if IS_FULL else CASES)
def test_every_rank_samples_as_one_device_does(space, monkeypatch, layout, model):
    settings = MODELS[model]
    space.write(phases=[{"steps": STEPS, "seq_len": 32}], eval="off", model=settings["model"])
    if "lora" in settings:
        space.train("output=base")
        space.write(phases=[{"steps": STEPS, "seq_len": 32}], eval="off", model="base", lora=settings["lora"])
    ranks.train(layout, plant=sample_before_steps)
    spread = ranks.notes()
    sample_before_steps(0, monkeypatch.setattr)
    space.train("output=one")
    expected = [pytest.approx(answer, abs=1e-3) for answer in ranks.notes()[0]["found"]]
    assert [facts["found"] for facts in spread] == [expected, expected]
    ranks.assert_agree(space, "out", "one")
