"""Stacks of experts start and move as so many separate matrices would, also where a rank has only some."""

import copy

import pytest
import torch
from torch.testing import assert_close

from lehr.config.parameter_groups import ParameterGroup
from lehr.config.start import Init
from lehr.model.initialise import initial_weights
from lehr.optim import Optimizer
from lehr.optim import optimizer as optimizer_module
from lehr.optim.update import OptimizerSettings
from tests.support.models import random_model
from tests.support.optimizers import LOSS
from tests.support.tensors import assert_same_tensors

SETTINGS = OptimizerSettings(0, (), 0, 0.9, 2, "aspect", {})
UP = "blocks.0.ffn.experts.up.weight"


def muon(parameters, joined=lambda name: None):
    groups = {name: ParameterGroup("muon", 2.0, 0.3, joined=joined(name)) for name in parameters}
    return Optimizer(parameters, groups, SETTINGS)


def separate(stacks):
    return {f"{name}{index}": matrix for name, stack in stacks.items() for index, matrix in enumerate(stack)}


def step(optimizer, gradients, loss=LOSS):
    for name, gradient in gradients.items():
        optimizer.parameters[name].grad = gradient.clone()
    return optimizer.step(0.02, loss)


@pytest.mark.parametrize("joins", [False, True])
@pytest.mark.parametrize(("experts", "most_elements"), [(5, 2**20), (5, 500), (0, 500)])
def test_each_expert_moves_as_a_matrix_of_its_own(monkeypatch, joins, experts, most_elements):
    monkeypatch.setattr(optimizer_module, "MAX_STACK_ELEMENTS", most_elements)
    stacks = {"a": torch.randn(experts, 20, 12), "b": torch.randn(experts, 6, 12)}
    if not experts:
        monkeypatch.setattr(Optimizer, "_form", lambda self, name: optimizer_module.Form((5, 20, 12)))
    matrices = copy.deepcopy(separate(stacks))
    together = muon(stacks, lambda name: "a" if joins else None)
    others = [muon(matrices, lambda name: f"a{name[1]}" if joins else None)] if experts else []
    for _ in range(3):
        sizes = 10.0 ** -torch.arange(experts)[:, None, None]  # a norm over the stack would show
        gradients = {name: torch.randn_like(stack) * sizes for name, stack in stacks.items()}
        assert step(together, gradients).accepted
        for alone in others:
            step(alone, separate(gradients))
    assert_close(separate(stacks), matrices)


def test_a_rejected_step_changes_nothing_and_an_idle_expert_only_decays():
    stack = torch.randn(3, 8, 12)
    idle = stack[1].clone()
    optimizer = muon({"a": stack})
    gradient = torch.randn_like(stack).index_fill(0, torch.tensor(1), 0)
    step(optimizer, {"a": gradient})
    assert_close(stack[1], idle * (1 - 0.02 * 2 * 0.3))
    before = copy.deepcopy({"a": stack} | optimizer.state())
    gradient[0, 0, 0] = torch.nan
    assert not step(optimizer, {"a": gradient}).accepted
    before["guard/rejected_in_a_row"] += 1
    assert_same_tensors({"a": stack} | optimizer.state(), before)


def test_an_experts_first_weights_do_not_depend_on_the_others():
    few, many = (random_model(experts=count).spec.parameters() for count in (4, 6))
    whole = dict(initial_weights(many, 3))[UP]
    assert len(whole[:, 0, 0].unique()) == 6
    assert torch.equal(dict(initial_weights(few, 3))[UP], whole[:4])
    for shard in [(slice(2, 5), slice(0, 8), slice(0, 32)), (slice(6, 6),)]:
        assert torch.equal(dict(initial_weights(many, 3, shards={UP: shard}))[UP], whole[shard])
    stated = dict(initial_weights(many, 3, Init(std=5.0)))
    for name in (UP, "blocks.0.ffn.router.weight"):
        assert 4 < stated[name].std() < 6


def test_the_groups_of_a_mixture(space):
    def planned(*overrides):
        rows = space.json("plan", "run.yaml", "--parameters", "model.experts=4", *overrides)
        return {row["parameter"]: row for row in rows["parameter_settings"]}

    space.write()
    joining = "optimizer.rules=[{match: '*.experts.gate|*.experts.up', name: muon, join: true}]"
    table = planned("optimizer.multiples.router=7", joining)
    router = table["blocks.0.ffn.router.weight"]
    assert (router["name"], router["multiple"]) == ("adamw", 7)
    assert (table[UP]["name"], table[UP]["joined"]) == ("muon", UP.replace("up", "gate"))
    everything = "optimizer.rules=[{match: '*.experts', join: true}]"
    assert "same inputs" in space.refusal("model.experts=4", "model.expert_size=24", everything)
