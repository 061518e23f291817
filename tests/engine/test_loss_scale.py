"""fp16 against fp32, and the loss scale through overflows, resumes and layouts."""

import json
from functools import partial
from itertools import pairwise

import pytest
import torch

import lehr
from lehr.engine import loss_scale
from lehr.objectives.table import build_objective
from tests.support import ranks
from tests.support.general_models import save_general
from tests.support.meta_gpu import meta_gpu, planned
from tests.support.models import HYBRID, QWEN3_5, TINY

slow = partial(pytest.param, marks=pytest.mark.slow)

FP16 = "precision=fp16"
BRIEF = {"eval": "off", "report": {"tensorboard": False, "sample_tokens": 0}}
BRIEF["phases"] = [{"steps": 6, "seq_len": 32}]
MIXTURE = TINY | {"experts": 4, "active_experts": 2, "expert_size": 16, "ffn_size": None}
MIXTURE |= {"balance": "loss", "balance_weight": 0.9}
FAINT = 2.0**-20


def gradients(space, *overrides, objective=None):
    """Of the second step, from the same random weights. The first gives the experts their shares."""
    plugins = {"own": objective} if objective else {}
    named = ["objective=own"] if objective else []
    trainer = lehr.Trainer(lehr.load_run("run.yaml", *named, *overrides), plugins=plugins)
    engine = trainer.engine
    torch.manual_seed(0)
    for weight in engine.weights().values():
        weight += 0.1 * torch.randn_like(weight)
    batch = trainer.job.batches(engine.placement.data_rank)[1]
    built = build_objective(trainer.job.setup.objectives["main"], trainer.run.plugins)
    engine.step(batch, 0.0, objective=built)
    engine.accumulate(batch, batch.supervised, built, 2)
    return {name: weight.grad for name, weight in engine.optimizer.parameters.items()}


def worst_error(found, expected):
    return max(((found[name] - exact).norm() / exact.norm()).item() for name, exact in expected.items())


@pytest.mark.parametrize(
    "settings",
    [
        {"model": MIXTURE | {"logit_cap": 5}, "z_loss": 0.1, "micro_batch": 2},
        slow({"model": HYBRID | {"head_bias": True}, "isolate_documents": True, "recompute": "full"}),
        slow({"model": QWEN3_5, "recompute": "selective"}),
    ],
    ids=["mixture", "mamba", "deltanet"],
)
def test_every_gradient_is_that_of_fp32_but_for_rounding(space, settings):
    space.write(**BRIEF | settings)
    assert 0 < worst_error(gradients(space, FP16), gradients(space)) < 0.03


FAINT_OBJECTIVES = {
    "weights": lambda forward: forward.cross_entropy(torch.full(forward.labels.shape, FAINT)),
    "total": lambda forward: lehr.Loss(forward.cross_entropy().total * FAINT),
    "token_losses": lambda forward: lehr.Loss(forward.token_losses().sum() * FAINT),
    "logits": lambda forward: lehr.Loss(forward.logits().square().mean(-1).sum() * FAINT),
}


@pytest.mark.parametrize("name", ["weights", slow("total"), slow("token_losses"), slow("logits")])
def test_gradients_that_would_underflow_survive_with_the_scale(space, monkeypatch, name):
    space.write(**BRIEF)
    found = partial(gradients, space, objective=FAINT_OBJECTIVES[name])
    expected = found()
    monkeypatch.setattr(loss_scale, "FIRST", 2**26)
    assert worst_error(found(FP16), expected) < 0.01
    monkeypatch.setattr(loss_scale, "FIRST", 1)
    assert worst_error(found(FP16), expected) > 0.5


def test_overflows_only_lower_the_scale_and_a_resume_repeats_them(space, monkeypatch):
    monkeypatch.setattr(loss_scale, "FIRST", 2**20)
    monkeypatch.setattr(loss_scale, "GROWTH_STEPS", 2)
    space.write(**BRIEF | {"phases": [{"steps": 12, "seq_len": 32}]}, precision="fp16", guard={"patience": 1})
    assert "Step " not in space.train("output=whole").err
    scales = space.column("loss_scale", "whole")
    assert space.column("skipped", "whole")[:2] == ["fp16 overflow"] * 2
    assert scales[0] > scales[1] > scales[2]
    assert any(after == 2 * before for before, after in pairwise(scales))
    for step in (1, 6):
        space.train("--stop-after", step)
    space.train()
    space.assert_same_run("out", "whole")


@pytest.mark.slow
@pytest.mark.parametrize("model", [TINY, {"base": "hf"}], ids=["own", "transformers"])
def test_a_run_follows_fp32_and_may_change_its_precision_both_ways(space, model):
    if "base" in model:
        save_general("gpt_neox")
    space.write(model=model, tokenizer=None if "base" in model else "bytes")
    space.train("output=exact")
    space.train("--stop-after", 2)
    assert "slow" in space.train("--stop-after", 6, FP16).err
    space.train()
    assert [bool(scale) for scale in space.column("loss_scale")] == [False] * 2 + [True] * 4 + [False] * 2
    assert space.column("loss") != space.column("loss", "exact")
    for key, tolerance in {"loss": 2e-3, "grad_norm": 5e-2}.items():
        assert space.column(key) == pytest.approx(space.column(key, "exact"), rel=tolerance)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        slow(lambda hidden: (hidden * 0).sqrt().sum(), "even at the lowest loss scale"),
        (lambda hidden: (hidden.half() * 1e5).sum(), "which no loss scale mends"),
    ],
    ids=["gradient", "loss"],
)
def test_what_no_scale_mends_ends_the_run_with_advice(space, fault, message):
    space.write(**BRIEF | {"phases": [{"steps": 20, "seq_len": 32}]}, precision="fp16", guard={"patience": 2})
    plugins = {"own": lambda forward: lehr.Loss(fault(forward.hidden))}
    with pytest.raises(lehr.Failure, match=f"2 bad steps.*{message}.*precision=fp32"):
        lehr.Trainer(lehr.load_run("run.yaml", "objective=own"), plugins=plugins).train()


def test_the_host_never_waits_for_the_scale():
    model = json.dumps(TINY | {"layers": 1, "vocab_size": 320})
    with meta_gpu() as gpu:
        planned(f"model={model}", "phases.0={steps: 2, seq_len: 32}", "tokens_per_step=32", FP16).step()
        assert gpu.copies_to_host == 1


def _overflow_once(rank):
    """A rank's sums are smaller than one process's, so only far above the edge do all overflow alike."""
    loss_scale.FIRST = 2**30
    update = loss_scale.LossScale.update

    def falling_far(self, *figures):
        verdict = update(self, *figures)
        self.scale.clamp_(max=2**10)
        return verdict

    loss_scale.LossScale.update = falling_far


@pytest.mark.slow
@ranks.needs_ranks
@pytest.mark.parametrize("layout", ["shard=2 expert=2", "tensor=2 pipeline=2"])
def test_ranks_overflow_and_train_as_one_process_does(space, layout):
    space.write(**BRIEF, model=MIXTURE, precision="fp16", optimizer="adamw", micro_batch=1)
    ranks.train("replicate=1", "output=one", plant=_overflow_once)
    ranks.train(layout, "--stop-after", 3, plant=_overflow_once)
    space.train()
    assert space.column("skipped") == ["fp16 overflow"] + [None] * 5
    assert space.column("loss_scale") == space.column("loss_scale", "one")
    for key, tolerance in {"loss": 2e-3, "grad_norm": 5e-2}.items():
        assert space.column(key)[1:] == pytest.approx(space.column(key, "one")[1:], rel=tolerance)
