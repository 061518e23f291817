"""Any torch optimizer as a plugin."""

from functools import partial

import pytest
import torch

import lehr
from lehr.config.parameter_groups import ParameterGroup
from lehr.optim.torch_optimizer import TorchOptimizer, rehearse
from tests.support import plugin
from tests.support.ranks import assert_agree
from tests.support.tensors import assert_same_tensors

NEED_MORE_THAN_DENSE_GRADIENTS = ("LBFGS", "SparseAdam")
TORCHS = sorted(
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and torch.optim.Optimizer in kind.__mro__[1:]
)


def trainer(*overrides, mine):
    return lehr.Trainer(lehr.load_run("run.yaml", *overrides, plugins={"mine": mine}))


def test_torchs_adamw_trains_what_lehrs_trains(space):
    first = {"steps": 4, "seq_len": 32}
    optimizer = {"betas": [0.8, 0.9], "eps": 1e-5, "weight_decay": 2, "clip": 0.5, "multiples": {"norm": 3}}
    space.write(optimizer=optimizer | {"name": "adamw"}, phases=[first, first | {"reset_optimizer": True}])
    space.train("output=own")
    trainer("optimizer.name=mine", mine=torch.optim.AdamW).train()
    assert_agree(space, "out", "own", tolerance=1e-6)


def test_momentum_and_options_are_its_arguments(space):
    def mine(groups, lr, **arguments):
        seen.append(arguments)
        return torch.optim.SGD(groups, lr, **arguments)

    seen = []
    trainer("optimizer={name: mine, momentum: 0.5, options: {nesterov: true}}", mine=mine)
    assert seen[-1] == {"momentum": 0.5, "nesterov": True}


def test_a_rule_gives_it_some_parameters_beside_muon(space):
    space.write(optimizer={"rules": [{"match": "blocks.1", "name": "mine"}]}, lr=1e-3)
    own = trainer(mine=lambda groups: torch.optim.SGD(groups, maximize=True, momentum=0.5))
    before = {name: weight.clone() for name, weight in own.model.state_dict().items()}
    gradients = {}
    weight = own.model.get_parameter("blocks.1.ffn.down.weight")
    weight.register_post_accumulate_grad_hook(lambda weight: gradients.update(down=weight.grad))
    own.train_step()
    change = weight.detach() - before["blocks.1.ffn.down.weight"]
    torch.testing.assert_close(change, 10 * own.plan.rate(1) * gradients["down"])
    assert "blocks.0.ffn.down.weight/momentum" in own.engine.optimizer.state()


@pytest.mark.parametrize("name", [name for name in TORCHS if name not in NEED_MORE_THAN_DENSE_GRADIENTS])
def test_the_state_of_each_of_torchs_comes_back_whole(name, caplog):
    groups = {"a": ParameterGroup(name, 1.0, 0.0), "b": ParameterGroup(name, 2.0, 0.0)}
    build = partial(TorchOptimizer, name, getattr(torch.optim, name), groups=groups, arguments={"lr": 0.1})
    rehearse(build, {"a": (4, 6), "b": (5, 3)})
    assert not caplog.text


def test_state_that_does_not_come_back_brings_a_notice(space, caplog):
    class Forgetful(torch.optim.SGD):
        def __init__(self, params, lr):
            super().__init__(params, lr)
            self.history = []

        def step(self):
            self.history.append(None)
            for group in self.param_groups:
                group["lr"] /= len(self.history)
            super().step()

    trainer("optimizer=mine", mine=Forgetful)
    assert "a resumed run will differ from an unbroken one" in caplog.text


def test_a_rejected_step_does_not_reach_it(space):
    own = trainer("optimizer=mine", mine=plugin.Noisy)
    own.train_step()
    before = own.engine.to_save()
    weights = {name: weight.clone() for name, weight in before.weights.items()}
    own.model.norm.weight.register_hook(lambda gradient: gradient * torch.nan)
    assert own.train_step()["skipped"] == "non-finite"
    after = own.engine.to_save()
    assert_same_tensors(after.weights, weights)
    assert_same_tensors(
        *({k: x for k, x in s.optimizer.items() if "guard" not in k} for s in (before, after))
    )


class Pickling(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["rule"] = abs


@pytest.mark.parametrize(
    ("mine", "override", "message"),
    [
        (torch.optim.LBFGS, "seed=1", "optimizer.name: in a trial, .* without a closure"),
        (torch.optim.SparseAdam, "seed=1", "does not support dense gradients"),
        (Pickling, "seed=1", "which only a pickle holds"),
        (lambda groups: groups, "seed=1", "gives a list. Return a torch.optim.Optimizer"),
        (torch.optim.SGD, "optimizer.options.moment=0.9", "unexpected keyword argument 'moment'"),
        (torch.optim.SGD, "optimizer.options.lr=0.9", "optimizer.options.lr: lehr sets this"),
        (torch.optim.Rprop, "optimizer.weight_decay=0.1", "optimizer.weight_decay: has no effect"),
        (torch.optim.SGD, "optimizer={name: adamw, options: {a: 1}}", "has no effect on lehr's own"),
    ],
)
def test_what_cannot_work_is_refused_before_training(space, mine, override, message):
    with pytest.raises(lehr.Refusal, match=message):
        trainer("optimizer=mine", override, mine=mine)
    assert not (space.path / "out").exists()
