import copy

import pytest
import torch
from torch.testing import assert_close

from lehr.optim import optimizer as optimizer_module
from lehr.optim.guard import Guard
from tests.support.models import random_model
from tests.support.optimizers import LOSS, build, give_gradients
from tests.support.tensors import assert_same_tensors


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("scaling", "their_scaling"), [("aspect", "original"), ("match_adamw", "match_rms_adamw")]
)
def test_muon_equals_torchs(dtype, scaling, their_scaling):
    ours = random_model()
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    hidden = {name: weight for name, weight in theirs.blocks.named_parameters("blocks") if weight.ndim == 2}
    reference = torch.optim.Muon(hidden.values(), lr=0.02, weight_decay=0.5, adjust_lr_fn=their_scaling)
    optimizer = build(ours, dtype, muon_scaling=scaling, weight_decay=0.5)
    for _ in range(5):
        give_gradients(ours, theirs)
        optimizer.step(0.02, LOSS)
        reference.step()
    for name, weight in hidden.items():  # torch's iteration is always in bf16
        assert (ours.state_dict()[name] - weight).norm() < 0.03 * (weight - start[name]).norm()
        assert_close(optimizer.state()[f"{name}/momentum"], reference.state[weight]["momentum_buffer"])


def test_adamw_with_clipping_equals_torchs():
    ours = random_model()
    theirs = copy.deepcopy(ours)
    groups = [
        {"params": [weight for weight in theirs.parameters() if weight.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    reference = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95), eps=1e-3)
    optimizer = build(ours, name="adamw", clip=0.5, eps=1e-3)
    for _ in range(5):
        give_gradients(ours, theirs)
        assert_close(
            optimizer.step(0.01, LOSS).gradient_norm, torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        )
        reference.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_stacked_matrices_move_as_they_would_alone(monkeypatch):
    stacked = random_model()
    alone = copy.deepcopy(stacked)
    first = build(stacked)
    monkeypatch.setattr(optimizer_module, "MAX_STACK_ELEMENTS", 1)
    second = build(alone)
    assert len(first.groups) < len(second.groups)
    give_gradients(stacked, alone)
    first.step(0.02, LOSS)
    second.step(0.02, LOSS)
    assert_close(stacked.state_dict(), alone.state_dict())


@pytest.mark.parametrize("name", ["muon", "adamw"])
@pytest.mark.parametrize("clip", [0, 1])
@pytest.mark.parametrize("place", ["loss", "embedding.weight", "blocks.1.ffn.up.weight", "norm.weight"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nothing_non_finite_reaches_weights_or_state(name, clip, place, value):
    model = random_model()
    optimizer = build(model, name=name, clip=clip)
    give_gradients(model)
    assert optimizer.step(0.01, LOSS).accepted
    before = copy.deepcopy(model.state_dict() | optimizer.state())
    give_gradients(model)
    if place != "loss":
        model.get_parameter(place).grad.view(-1)[3] = value
    assert not optimizer.step(0.01, torch.tensor(value) if place == "loss" else LOSS).accepted
    before["guard/rejected_in_a_row"] += 1
    assert_same_tensors(model.state_dict() | optimizer.state(), before)


def test_the_guard_tells_a_spike_from_noise_and_from_the_early_fall():
    guard, norm = Guard(True, torch.device("cpu")), torch.tensor(1.0)
    losses = 4 + 5 * 0.9 ** torch.arange(300) + 0.15 * torch.randn(300)
    losses[[40, 200]] += 3
    verdicts = [guard.judge(loss, norm) for loss in losses]
    assert [step for step, (accepted, spike) in enumerate(verdicts) if spike and not accepted] == [40, 200]


def test_roles_and_rules_decide_and_can_be_listed(space):
    rules = [
        {"match": "blocks.0.ffn.*", "name": "adamw", "multiple": 2},
        {"match": "head.*", "weight_decay": 0},
    ]
    space.write(optimizer={"rules": rules, "multiples": {"embedding": 7}, "weight_decay": 0.3})
    rows = space.json("plan", "run.yaml", "--parameters", "model.tie_embeddings=false")["parameter_settings"]
    table = {row["parameter"].removesuffix(".weight"): row for row in rows}
    shown = ("embedding", "head", "norm", "blocks.0.ffn.up", "blocks.1.ffn.up")
    assert [table[name]["name"] for name in shown] == ["adamw", "adamw", "adamw", "adamw", "muon"]
    assert [table[name]["weight_decay"] for name in shown] == [0.3, 0, 0, 0.3, 0.3]
    assert (table["embedding"]["multiple"], table["blocks.0.ffn.up"]["multiple"]) == (7, 2)
    assert "no such role" in space.refusal()
    space.write()
    assert "matches no parameter" in space.refusal("optimizer.rules=[{match: nothing, multiple: 1}]")
    assert "matrices only" in space.refusal("optimizer.rules=[{match: 'norm*', name: muon}]")


def test_the_estimated_time_counts_muon(space):
    few_tokens = "plan", "run.yaml", "model=100m", "phases.0.steps=1000"
    muon, adamw = (
        space.json(*few_tokens, f"optimizer={n}")["estimates"]["seconds"] for n in ("muon", "adamw")
    )
    assert muon > 5 * adamw
