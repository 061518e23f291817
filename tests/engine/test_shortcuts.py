"""Joined products, weights cast once and a narrow stream, each against the plain step."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import lehr
from lehr.config.run import Kernels
from lehr.model.layers import Projecting
from tests.support.matrix import in_full_matrix
from tests.support.models import HYBRID, QWEN3_5, TINY, random_model
from tests.support.steps import Calls, assert_close_results, disturb, results
from tests.support.tensors import assert_same_tensors

slow = partial(pytest.param, marks=pytest.mark.slow)

BIASED = TINY | {"attention_bias": True, "ffn_bias": True, "attention_gate": True, "qk_norm": True}
MIXTURE = TINY | {"experts": 4, "active_experts": 2, "expert_size": 16, "shared_expert_size": 16}
SHORTCUTS = {"projections": "joined", "residual": "bf16", "casts": "once"}


def engine_and_batch(space, model, *settings):
    space.write(
        model=model, tokens_per_step=32, micro_batch=1, phases=[{"steps": 2, "seq_len": 16}], eval="off"
    )
    if "model=base/final" in settings:
        space.train("output=base")
    trainer = space.trainer(*settings)
    disturb(trainer.model)
    return trainer.engine, trainer.job.batches()[1]


def step_with(engine, batch, *counted, **kernels):
    """Its results, and what those operators were called with."""
    engine.execute_as(replace(engine.execution, kernels=Kernels(**kernels)))
    with Calls(*counted) as calls:
        return results(engine, batch), calls.noted


@pytest.mark.parametrize(
    ("model", "settings", "spared"),
    [
        (BIASED, [], 18),
        slow(TINY | {"gated": False}, ["recompute=selective"], 12),
        slow(MIXTURE, [], 18),
        slow(TINY, ["freeze=[blocks.*.mixer.k]"], 6),
        slow(TINY, ["model=base/final", "lora={rank: 2, targets: ['*.q']}"], 4),
        slow(TINY, ["model=base/final", "lora={rank: 2, base: nf4}"], 0),
    ],
    ids=["biased", "ungated", "shared-expert", "frozen", "adapter", "nf4"],
)
def test_joined_products_are_fewer_and_give_the_same(space, model, settings, spared):
    engine, batch = engine_and_batch(space, model, *settings)
    expected, separate = step_with(engine, batch, "mm", "addmm")
    found, joined = step_with(engine, batch, "mm", "addmm", projections="joined")
    assert_close_results(found, expected, 1e-4)
    assert len(separate) - len(joined) == 2 * spared  # in two micro-batches


@pytest.mark.parametrize("settings", [BIASED, MIXTURE, QWEN3_5, TINY | {"gated": False}])
def test_the_estimates_know_which_matrices_are_joined(settings):
    model = random_model(**settings)
    layers = [each.projections for each in model.modules() if isinstance(each, Projecting)]
    joined = {layer.weight for projections in layers if len(projections) > 1 for layer in projections}
    parameters = model.spec.parameters()
    expected = {name for name, weight in model.named_parameters() if weight in joined}
    assert {name for name in parameters if parameters[name].is_joinable} == expected


def test_a_programs_hook_on_a_projection_is_still_called(space):
    engine, batch = engine_and_batch(space, TINY)
    engine.model.blocks[0].mixer.v.register_forward_hook(lambda module, inputs, v: 2 * v)
    expected, _ = step_with(engine, batch)
    assert_close_results(step_with(engine, batch, projections="joined")[0], expected, 1e-4)


@pytest.mark.parametrize(
    ("model", "settings", "projections"),
    [
        (BIASED, ["precision=bf16"], "joined"),
        slow(QWEN3_5, ["precision=bf16"], None),
        slow(HYBRID, ["precision=fp16"], None),
        slow(TINY, ["precision=bf16", "model=base/final", "lora={rank: 2}"], "joined"),
    ],
    ids=["joined", "deltanet", "fp16", "adapters"],
)
def test_weights_cast_once_a_step_change_no_bit(space, bf16_cpu, model, settings, projections):
    engine, batch = engine_and_batch(space, model, *settings)
    weight = engine.model.blocks[1].ffn.down.weight
    for _ in range(2):
        expected, in_each = step_with(engine, batch, "_to_copy", projections=projections)
        found, once = step_with(engine, batch, "_to_copy", projections=projections, casts="once")
        assert_same_tensors(found, expected)
        assert [sum(call[0] is weight for call in calls) for calls in (in_each, once)] == [2, 0]
        disturb(engine.model)  # no cast may outlive its step


@pytest.mark.parametrize(
    "model",
    [TINY, slow(TINY | {"norm_position": "post", "norm": "layer"}), slow(QWEN3_5 | {"norm_eps": 1e-2})],
    ids=str,
)
def test_a_narrow_stream_is_only_between_the_blocks_of_a_step(space, bf16_cpu, model):
    engine, batch = engine_and_batch(space, model, "precision=bf16")
    expected, _ = step_with(engine, batch)
    score = engine.scorer.evaluate(batch)
    types = []
    for module in (engine.model.blocks[1], engine.model.blocks[1].ffn_norm, engine.model.norm):
        module.register_forward_pre_hook(lambda _, inputs: types.append(inputs[0].dtype))
    found, _ = step_with(engine, batch, residual="bf16")
    whole, plain = (
        torch.cat([x.flatten() for name, x in each.items() if name != "loss"]) for each in (found, expected)
    )
    assert 0 < (whole - plain).norm() < 0.1 * plain.norm()
    assert types == [torch.bfloat16, torch.float32, torch.float32] * 2
    assert engine.scorer.evaluate(batch) == score
    # A preference's reference is scored so, and must round as the step does.
    assert engine.row_losses(batch).sum() / batch.supervised == pytest.approx(found["loss"].item(), rel=1e-6)


@pytest.mark.parametrize(
    "settings", [slow([]), in_full_matrix(["kernels.cpu=native", "model.hidden_size=128"])], ids=str
)
def test_a_run_with_shortcuts_follows_the_plain_one_and_resumes_exactly(space, bf16_cpu, settings):
    space.write(
        precision="bf16", kernels=SHORTCUTS, micro_batch=2, phases=[{"steps": 4, "seq_len": 32}], lr=1e-3
    )
    train = partial(space.train, *settings)
    train("output=plain", *(f"kernels.{key}=portable" for key in SHORTCUTS))
    assert "no effect" not in train("output=unbroken").err
    train("--stop-after", 2)
    train()
    space.assert_same_run("out", "unbroken")
    assert vars(lehr.load_run("out").kernels).items() >= SHORTCUTS.items()
    assert space.column("loss") == pytest.approx(space.column("loss", "plain"), rel=3e-3)
    assert space.column("loss") != space.column("loss", "plain")
