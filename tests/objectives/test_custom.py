"""A user's own objective and loss terms, against lehr's own where they mean the same."""

import math

import pytest
import torch

import lehr
from tests.support import plugin
from tests.support.inputs import sentences, write_jsonl
from tests.support.ranks import assert_agree
from tests.support.tensors import assert_close_weights, assert_same_tensors

PLUGIN = ("--plugin", plugin.PATH)


def train(space, *overrides, **plugins):
    return lehr.Trainer(lehr.load_run("run.yaml", *overrides), plugins=plugins).train()


def test_cross_entropy_written_by_a_user_trains_what_lehr_trains(space):
    space.train("output=own")
    shown = space.train(*PLUGIN, "objective=from_logits", "micro_batch=3").out
    assert f"hits {space.column('hits')[-1]:.4g}" in shown
    assert space.column("loss") == pytest.approx(space.column("loss", "own"), rel=1e-5)
    assert_close_weights(space.weights(), space.weights("own"))
    hits = [128 * share for share in space.column("hits")]
    assert hits == pytest.approx([round(count) for count in hits]) and hits[-1] > 5


def test_options_reach_an_objective_and_leave_evaluation_alone(space):
    space.train("output=own", "lr=1e-12")
    space.train(*PLUGIN, "objective={name: from_logits, options: {smoothing: 0.5}}", "lr=1e-12")
    assert space.column("loss")[0] != pytest.approx(space.column("loss", "own")[0], rel=1e-4)
    assert space.column("eval_loss")[-1] == pytest.approx(space.column("eval_loss", "own")[-1], rel=1e-6)


def test_a_term_that_is_the_z_loss_trains_what_the_z_loss_trains(space):
    write_jsonl("chats.jsonl", [{"prompt": text[:9], "completion": text[9:20]} for text in sentences(99)])
    space.write(sources={"data": "data.jsonl", "chats": "chats.jsonl"}, chat="bare")
    space.train("output=own", "z_loss=0.01", "phases.0.mix={data: 1, chats: 1}")
    space.train(*PLUGIN, "objective.terms.log_sum_squared=0.01", "phases.0.mix={data: 1, chats: 1}")
    assert space.column("loss") == pytest.approx(space.column("loss", "own"), rel=1e-5)
    assert_close_weights(space.weights(), space.weights("own"))
    assert space.column("log_sum_squared")[0] == pytest.approx(math.log(257) ** 2, rel=0.02)
    assert space.column("losses")[0].keys() == {"data", "chats"}


def test_a_scalar_term_counts_once_however_the_step_is_cut(space):
    def size(forward):
        return forward.model.norm.weight.square().sum()

    train(space, "objective.terms.size=0.01", "output=whole", size=size)
    train(space, "objective.terms.size=0.01", "micro_batch=3", size=size)
    assert space.column("size")[0] == pytest.approx(32)
    assert_agree(space, "out", "whole")


def test_a_term_of_weight_zero_is_only_logged(space):
    space.train("output=own")
    train(space, "objective.terms.number=0", number=lambda forward: torch.tensor(float(forward.step)))
    assert space.column("number") == list(range(1, 9))
    assert_same_tensors(space.weights(), space.weights("own"))


def test_rows_that_belong_together_share_a_micro_batch(space):
    space.write(objective="pairs", tokens_per_step=6 * 32)
    space.train(*PLUGIN, "output=whole")
    space.train(*PLUGIN, "micro_batch=3")
    assert space.column("loss")[0] == pytest.approx(0.693, abs=0.03)
    assert_agree(space, "out", "whole")
    assert "takes rows 2 at a time, and a step has 3" in space.refusal(
        *PLUGIN, "output=odd", "tokens_per_step=96"
    )


def test_a_phase_has_its_own_objective_and_keeps_it_through_an_edit(space):
    first = {"name": "first", "steps": 2, "seq_len": 32}
    space.write(phases=[first, first | {"name": "second", "steps": 4, "objective": "from_logits"}])
    space.train(*PLUGIN, "--stop-after", 4)
    assert "phases.1.objective" in space.refusal(*PLUGIN, "phases.1.objective=pairs")
    assert "objective" in space.refusal(*PLUGIN, "objective=pairs")
    space.train(*PLUGIN, "phases.1.steps=5")
    assert [hits is not None for hits in space.column("hits")] == [False] * 2 + [True] * 5


class WithWeights(lehr.Objective):
    def __init__(self):
        self.probe = torch.nn.Linear(32, 1)

    def loss(self, forward):
        return forward.cross_entropy()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("objective=from_logit", "objective.name: neither lehr nor a plugin has `from_logit`. Did you mean"),
        ("objective={name: from_logits, options: {smooth: 1}}", "unexpected keyword argument 'smooth'"),
        ("objective.options.beta=1", "`next_token` raised TypeError"),
        ("objective=with_weights", "has parameters of its own, which would never be trained"),
        ("objective.terms.loss=1", "objective.terms.loss: the metrics have a figure of this name"),
    ],
)
def test_what_cannot_work_is_refused_before_training(space, override, message):
    plugins = {"from_logits": plugin.from_logits, "with_weights": WithWeights, "loss": plugin.log_sum_squared}
    with pytest.raises(lehr.Refusal, match=message):
        train(space, override, **plugins)
    assert not (space.path / "out").exists()


def test_a_z_loss_that_an_objective_might_pass_over_is_refused(space):
    assert "z_loss: belongs to the objective `next_token`" in space.refusal(
        *PLUGIN, "objective=pairs", "z_loss=1"
    )


@pytest.mark.parametrize(
    ("override", "function", "message"),
    [
        ("objective=mine", lambda forward: forward.token_losses().mean(), "must return lehr.Loss"),
        ("objective=mine", lambda forward: lehr.Loss(forward.hidden.sum(), {"lr": 1}), "have a figure `lr`"),
        ("objective.terms.mine=1", lambda forward: forward.hidden, r"the shape \(4, 32\), or a scalar"),
    ],
)
def test_a_result_of_the_wrong_form_ends_the_first_step(space, override, function, message):
    with pytest.raises(lehr.Failure, match=message):
        train(space, override, mine=function)
    assert space.steps_logged() == 0
