"""The experts' balance follows from the whole step: its counts, the bias and the auxiliary loss."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from lehr.data.batch import Batch
from lehr.engine.engine import NEXT_TOKEN
from lehr.engine.schedules import Lanes
from lehr.model.routing import Router
from lehr.objectives.next_token import NextToken
from lehr.saved import SavedModel
from lehr.spec.experts import ExpertsSpec
from lehr.values import IGNORED
from tests.support.inputs import sentences, write_jsonl
from tests.support.meta_gpu import meta_gpu, planned
from tests.support.models import TINY
from tests.support.tensors import assert_same_tensors

EXPERTS = 6
ACTIVE = 2
MIXTURE = TINY | {"experts": EXPERTS, "active_experts": ACTIVE, "expert_size": 16}
LOSS = ("model.balance=loss", "model.balance_weight=0.5")
LENGTHS = np.array([[32], [3], [17], [32], [9]])
TRACED = {"backend": "aot_eager"}
BIAS = "blocks.1.ffn.balance_bias"


@pytest.fixture(autouse=True)
def mixture(space):
    space.write(model=MIXTURE, eval="off")


def batch_of(width=32, padding=0, seed=0):
    """Its first two tokens are a prompt."""
    real = np.arange(width) < LENGTHS
    ids = np.pad(
        np.random.default_rng(seed).integers(256, size=(len(LENGTHS), 32)), ((0, 0), (0, width - 32))
    )
    labels = np.where(real & (np.arange(width) >= 2), ids, IGNORED)
    return Batch(np.where(real, ids, padding), labels, None, real=real)


def engine_of(space, *overrides):
    """With weights behind whose zeros no fault can hide."""
    engine = space.trainer(*overrides).engine
    generator = torch.Generator().manual_seed(0)
    for weight in engine.weights().values():
        if weight.ndim > 1:
            weight.normal_(0, 0.2, generator=generator)
    return engine


def second_step(engine, batch):
    """Its totals and gradients, after a first that leaves the weights as they are."""
    engine.step(batch_of(seed=1), rate=0.0)
    totals = engine.accumulate(batch, batch.supervised, NEXT_TOKEN, number=2)
    return totals, {name: weight.grad for name, weight in engine.optimizer.parameters.items()}


def assert_same_step(found, expected):
    assert_same_tensors(found[0].loads, expected[0].loads)
    assert_close(found[1], expected[1], rtol=1e-4, atol=1e-5)


def plain_routing(model, batch):
    """The hidden states, and each layer's logits for the real tokens."""
    logits = []
    real = torch.from_numpy(batch.real).flatten()
    hooks = [
        router.register_forward_pre_hook(lambda router, x: logits.append(x[0][real] @ router.weight.T))
        for router in model.modules()
        if isinstance(router, Router)
    ]
    hidden = model(torch.from_numpy(batch.input_ids))
    for hook in hooks:
        hook.remove()
    return hidden, logits


def plain_loads(scores):
    return scores.topk(ACTIVE).indices.flatten().bincount(minlength=EXPERTS)


@pytest.mark.parametrize("router", ["sigmoid", "softmax"])
def test_the_auxiliary_loss_is_the_plain_formula_with_the_shares_of_the_step_before(space, router):
    engine = engine_of(space, *LOSS, f"model.router={router}", "micro_batch=2")
    batch = batch_of()
    totals, gradients = second_step(engine, batch)

    model = engine.model
    shares = [plain_loads(x) / (ACTIVE * len(x)) for x in plain_routing(model, batch_of(seed=1))[1]]
    hidden, logits = plain_routing(model, batch)
    scores = [x.sigmoid() if router == "sigmoid" else x.exp() for x in logits]
    means = [(x / x.sum(1, keepdim=True)).mean(0) for x in scores]
    auxiliary = 0.5 * EXPERTS * sum(share @ mean for share, mean in zip(shares, means, strict=True))
    labels = torch.from_numpy(batch.labels).flatten()
    loss = torch.nn.functional.cross_entropy(model.logits(hidden).flatten(0, 1), labels)
    expected = torch.autograd.grad(loss + auxiliary, list(engine.optimizer.parameters.values()))

    assert_close(totals.loss, loss.detach())
    assert_close(list(gradients.values()), list(expected), rtol=1e-4, atol=1e-5)
    assert_same_tensors(totals.loads, dict(enumerate(map(plain_loads, logits))))


@pytest.mark.parametrize("router", ["sigmoid", "softmax"])
def test_the_bias_steers_the_choice_and_moves_against_the_load(space, router):
    engine = engine_of(space, "model.balance=bias", f"model.router={router}", "model.balance_rate=0.125")
    bias = engine.weights()[BIAS]
    batch = batch_of()
    for _ in range(2):
        logits = plain_routing(engine.model, batch)[1][1]
        loads = plain_loads((logits.sigmoid() if router == "sigmoid" else logits.softmax(1)) + bias)
        expected = bias + 0.125 * (loads.float().mean() - loads).sign()
        assert engine.step(batch, 0.0).read().loads[1] == loads.tolist()
        assert torch.equal(bias, expected)


def test_padding_and_micro_batches_change_neither_counts_nor_gradients(space):
    expected = second_step(engine_of(space, *LOSS, "micro_batch=5"), batch_of())
    padded = batch_of(width=48, padding=7).padded(8)
    assert_same_step(second_step(engine_of(space, *LOSS, "micro_batch=3"), padded), expected)


@pytest.mark.parametrize(
    "how",
    [
        "recompute=full",
        pytest.param("recompute=selective", marks=pytest.mark.slow),
        pytest.param("recompute=full compile=true", marks=pytest.mark.slow),
    ],
)
def test_recomputation_counts_each_token_once(space, monkeypatch, how):
    compile = torch.compile  # without a code generator, which would take a minute
    monkeypatch.setattr(torch, "compile", lambda *given, **options: compile(*given, **options | TRACED))
    expected = second_step(engine_of(space, *LOSS), batch_of())
    found = second_step(engine_of(space, *LOSS, *how.split()), batch_of())
    assert [int(loads.sum()) for loads in found[0].loads.values()] == [ACTIVE * LENGTHS.sum()] * 2
    assert_same_step(found, expected)


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="lanes need OpenMP")
def test_lanes_count_as_one_thread_does(space):
    expected = second_step(engine_of(space, *LOSS), batch_of())
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        engine = engine_of(space, *LOSS, "micro_batch=1")
        assert isinstance(engine.placement.schedule, Lanes)
        assert_same_step(second_step(engine, batch_of()), expected)
    finally:
        torch.set_num_threads(threads)


def test_a_step_that_is_tried_again_counts_once(space):
    class Failing(NextToken):
        def loss(self, forward):
            raise MemoryError

    engine = engine_of(space)
    expected = engine.accumulate(batch_of(), 1, NEXT_TOKEN, 1).loads
    engine.execute_as(replace(engine.execution, micro_batch=2))
    with pytest.raises(MemoryError):
        engine.accumulate(batch_of(), 1, Failing(), 1)
    engine.execute_as(replace(engine.execution, micro_batch=1))
    assert_same_tensors(engine.accumulate(batch_of(), 1, NEXT_TOKEN, 1).loads, expected)


@pytest.mark.parametrize("balance", ["bias", "loss"])
def test_a_rejected_step_and_an_evaluation_change_nothing(space, balance):
    engine = engine_of(space, f"model.balance={balance}")
    engine.step(batch_of(), 1e-3)
    tensors = {key: x for key, x in (engine.weights() | engine.state()).items() if ".ffn" in key}
    before = {key: x.clone() for key, x in tensors.items()}
    engine.scorer.evaluate(batch_of(seed=1))
    totals = engine.accumulate(batch_of(seed=2), 1, NEXT_TOKEN, 2)
    assert not engine.update(totals._replace(loss=torch.tensor(torch.nan)), 1e-3, 2).read().accepted
    assert_same_tensors(tensors, before)


def test_a_bf16_run_keeps_its_counts_and_its_bias_exact(space, bf16_cpu):
    trainer = space.trainer("precision=bf16", "tokens_per_step=1056", "phases.0.steps=2", "export.dtype=bf16")
    trainer.engine.weights()[BIAS].fill_(8.0)  # where bf16 has steps of 1/16
    trainer.train()
    expected = torch.full([EXPERTS], 8.0)
    for line in space.metrics():
        loads = torch.tensor(line["expert_loads"]["1"])
        assert loads.sum() == 1056 * ACTIVE
        expected += 0.001 * (loads.float().mean() - loads).sign()
    assert loads.max() > 256  # the last whole number up to which bf16 has all
    assert torch.equal(load_file("out/checkpoints/step-2/model.safetensors")[BIAS], expected)
    assert torch.equal(SavedModel.open("out/final").load("cpu").weights()[BIAS], expected)


@pytest.mark.parametrize("batch", ["tokens_per_step=192", "samples_per_step=5"])
def test_of_samples_the_prompts_count_and_the_padding_does_not(space, batch):
    write_jsonl("data.jsonl", [{"prompt": text[:19], "completion": text[-4:]} for text in sentences(40)])
    space.write(model=MIXTURE, eval="off", tokens_per_step=None, phases=[{"steps": 1, "seq_len": 96}])
    trainer = space.trainer(batch, "chat=human")
    batch = trainer.job.batches().fetch(1)
    ends = (np.arange(96) * (batch.labels != IGNORED)).max(1) + 2  # the last target is an input too
    assert batch.supervised < ends.sum() < batch.input_ids.size
    assert sum(trainer.train_step()["expert_loads"]["0"]) == ACTIVE * ends.sum()


@pytest.mark.parametrize("balance", [pytest.param("bias", marks=pytest.mark.slow), "loss"])
def test_a_resume_is_bit_for_bit(space, balance):
    space.write(model=MIXTURE | {"balance": balance}, eval="off", phases=[{"steps": 4, "seq_len": 32}])
    space.train("output=whole")
    space.train("--stop-after", 2)
    space.train()
    space.assert_same_run("out", "whole")


def test_a_phase_that_resets_the_optimizer_forgets_the_shares_and_keeps_the_bias(space):
    engine = engine_of(space, "model.pattern=[{balance: loss}, {balance: bias}]")
    engine.step(batch_of(), 1e-3)
    shares = engine.state()["blocks.0.ffn/shares"]
    engine.begin_phase(reset=False)
    assert shares.sum() == pytest.approx(1)
    engine.begin_phase(reset=True)
    assert not shares.any()
    assert engine.weights()[BIAS].any()


@pytest.mark.parametrize(
    ("setting", "moves"),
    [
        ("seed=1", True),
        ("model.balance_rate=0", False),
        ("freeze=['*.router']", False),
        ("freeze=['*.balance_bias']", False),
        ("lora={rank: 2}", False),
        ("lora={rank: 2, train: ['*.router']}", True),
    ],
)
@pytest.mark.slow
def test_a_trained_models_bias_carries_on_where_its_router_is_trained(space, setting, moves):
    space.write(model=MIXTURE, eval="off", phases=[{"steps": 2, "seq_len": 32}])
    space.train("output=base")
    before = load_file("base/checkpoints/step-2/model.safetensors")[BIAS]
    space.write(model="base/final", tokenizer=None, eval="off")
    trainer = space.trainer(setting)
    loads = torch.tensor(trainer.train_step()["expert_loads"]["1"])
    change = 0.001 * (loads.float().mean() - loads).sign() if moves else 0
    assert torch.equal(trainer.engine.weights()[BIAS], before + change)
    trainer.close()


def test_a_frozen_router_gets_no_auxiliary_loss(space):
    frozen = ("model.balance=loss", "freeze=['*.router']")
    expected = second_step(engine_of(space, *frozen, "model.balance_weight=0"), batch_of())
    found = second_step(engine_of(space, *frozen, "model.balance_weight=0.5"), batch_of())
    assert_same_tensors(found[1], expected[1])


def test_on_a_gpu_the_balance_reads_no_value():
    model = MIXTURE | {"vocab_size": 320, "pattern": [{"balance": "bias"}, {"balance": "loss"}]}
    sizes = ("phases.0={steps: 10, seq_len: 16}", "tokens_per_step=32", "micro_batch=1")
    with meta_gpu() as gpu:
        planned(f"model={json.dumps(model)}", "optimizer=sgd", *sizes).step()
        assert gpu.copies_to_host == 2  # the step's figures and its loads, which the loop reads later


@pytest.mark.parametrize("active", [1, 3, EXPERTS])
def test_of_equal_scores_the_lower_index_wins(active):
    router = Router(ExpertsSpec(size=8, experts=EXPERTS, active=active), width=EXPERTS)
    router.weight.data = torch.eye(EXPERTS)
    logits = torch.randint(3, (50, EXPERTS), generator=torch.Generator().manual_seed(0)).float()
    expected = logits.argsort(descending=True, stable=True)[:, :active]
    assert torch.equal(router(logits, bias=None, counted=None).experts, expected)
