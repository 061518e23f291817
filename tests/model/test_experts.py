"""The mixture against its plain twin, and under everything that the engine applies from outside."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from lehr.engine.engine import NEXT_TOKEN
from lehr.engine.schedules import Lanes
from lehr.saved import SavedModel
from tests.support.meta_gpu import meta_gpu, planned
from tests.support.models import TINY, random_model
from tests.support.plain_experts import plain_mixture
from tests.support.tensors import assert_same_tensors, assert_twins

MIXTURE = TINY | {"experts": 6, "expert_size": 16}
NO_TALLY = SimpleNamespace(counted=None, tally=None)
slow = pytest.mark.slow


def random_mixture(**keys):
    model = random_model(**MIXTURE | keys)
    for bias in model.buffers():
        bias.normal_(0, 0.1)
    return model


def gradients(engine, batch):
    engine.execute_as(engine.execution)
    engine.accumulate(batch, batch.supervised, NEXT_TOKEN, 1)
    return {name: weight.grad for name, weight in engine.optimizer.parameters.items()}


def shaken(space, *overrides):
    """An engine with no zeros behind which a fault could hide, and its batches."""
    trainer = space.trainer(*overrides)
    generator = torch.Generator().manual_seed(0)
    for weight in trainer.model.parameters():
        weight.data += 0.05 * torch.randn(weight.shape, generator=generator)
    return trainer.engine, trainer.job.batches()


def assert_close_by_tensor(found, expected, tolerance=3e-4):
    for name, value in expected.items():
        assert_close(found[name], value, rtol=0, atol=tolerance * value.abs().max().item(), msg=name)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function.overloadpacket.__name__, args[0] if args else None))
        return function(*args, **kwargs or {})

    def on(self, name):
        return [first for called, first in self.calls if called == name]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"router": "softmax", "router_norm": False, "active_experts": 3, "expert_size": 7},
        {"shared_expert_size": 24, "shared_expert_gate": True, "router_scale": 2.5, "active_experts": 6},
        {"shared_expert_size": 8, "gated": False, "activation": "gelu"},
    ],
)
@pytest.mark.parametrize("tokens", [1, 20])
def test_the_layer_equals_its_plain_twin(keys, tokens):
    layer = random_mixture(**keys).blocks[0].ffn
    inputs = [torch.randn(2, tokens, 32), *layer.parameters()]
    assert_twins(lambda x, *_: layer(x, NO_TALLY), lambda x, *_: plain_mixture(layer, x), inputs)


def test_a_router_that_chooses_one_expert_learns_from_the_text():
    layer = random_mixture(active_experts=1).blocks[0].ffn
    layer(torch.randn(2, 20, 32), NO_TALLY).square().sum().backward()
    assert layer.router.weight.grad.norm() > 1e-2 * layer.experts.down.weight.grad.norm()


@pytest.mark.parametrize(("base", "is_idle"), [("moe-20m", True), ("5m", False)])
def test_a_size_that_the_bases_experts_override_is_named(space, base, is_idle):
    space.write(model=TINY | {"base": base, "experts": 2})
    assert ("`model.ffn_size` has no effect" in space.lehr("plan", "run.yaml").err) == is_idle


def test_autocast_reaches_the_experts_and_no_gradient_is_added_with_atomics():
    layer = random_mixture().blocks[0].ffn
    x = torch.randn(2, 20, 32, requires_grad=True)
    with Operators() as operators:
        with torch.autocast("cpu", torch.bfloat16):
            y = layer(x, NO_TALLY)
        y.sum().backward()
    assert [rows.dtype for rows in operators.on("grouped_product")] == [torch.bfloat16] * 6
    assert not any(name.startswith(("index_add", "index_put")) for name, _ in operators.calls)
    assert_close_by_tensor({"y": y}, {"y": plain_mixture(layer, x)}, 3e-2)


def test_cached_decoding_equals_a_full_pass():
    model = random_mixture(shared_expert_size=8)
    ids = torch.randint(300, (1, 12))
    cache = model.new_cache()
    with torch.no_grad():
        parts = [model(part, cache=cache) for part in ids.split([5, 1, 1, 4, 1], dim=1)]
        assert_close(torch.cat(parts, 1), model(ids), rtol=0, atol=1e-4)


@pytest.mark.parametrize("keys", [{}, pytest.param({"expert_size": 7}, marks=slow)], ids=["torch", "loop"])
def test_idle_experts_stay_finite_when_fresh_memory_holds_nan(space, keys):
    """`deterministic` makes torch fill it so."""
    space.write(model=MIXTURE | keys, deterministic=True)
    engine, batches = shaken(space)
    for block in engine.model.blocks:
        block.ffn.balance_bias[[1, 4]] = 100
    for step in (1, 2):
        by_expert = gradients(engine, batches[step])["blocks.0.ffn.experts.down.weight"]
        assert by_expert.flatten(1).any(1).nonzero().flatten().tolist() == [1, 4]
        assert engine.optimizer.step(0.01, torch.tensor(1.0)).accepted
    assert all(x.isfinite().all() for x in (engine.weights() | engine.optimizer.state()).values())


@pytest.mark.parametrize(("how", "products"), [("selective", 12), pytest.param("full", 18, marks=slow)])
def test_recomputation_gives_the_same_bits(space, how, products):
    space.write(model=MIXTURE, micro_batch=4)
    engine, batches = shaken(space)
    recomputing, _ = shaken(space, f"recompute={how}")
    with Operators() as operators:
        found = gradients(recomputing, batches[1])
    assert_same_tensors(found, gradients(engine, batches[1]))
    assert len(operators.on("grouped_product")) == products


@slow
def test_lanes_repeat_and_agree_with_one_thread(space):
    space.write(model=MIXTURE, micro_batch=1)
    engine, batches = shaken(space)
    expected = gradients(engine, batches[1])
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        engine, _ = shaken(space)
        found = gradients(engine, batches[1])
        assert_same_tensors(gradients(engine, batches[1]), found)
    finally:
        torch.set_num_threads(threads)
    assert isinstance(engine.placement.schedule, Lanes) == torch.backends.openmp.is_available()
    assert_close_by_tensor(found, expected)


@slow
@pytest.mark.parametrize("setting", ["recompute=none", "recompute=selective"])
def test_one_compiled_graph_serves_every_routing(space, monkeypatch, setting):
    from torch._dynamo.testing import CompileCounterWithBackend

    graphs = CompileCounterWithBackend("aot_eager")
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *given, **how: compile(*given, **how | {"backend": graphs}))
    space.write(model=MIXTURE | {"shared_expert_size": 8, "shared_expert_gate": True}, micro_batch=2)
    engine, batches = shaken(space, setting)
    expected = [gradients(engine, batches[step]) for step in (1, 2)]
    engine.execute_as(replace(engine.execution, compile=True))
    torch.compiler.reset()
    try:
        for step in (1, 2):
            assert_close_by_tensor(gradients(engine, batches[step]), expected[step - 1])
    finally:
        torch.compiler.reset()
    assert graphs.frame_count == 1


@pytest.mark.parametrize(
    "settings", [[], pytest.param(["lora={rank: 2}", "recompute=selective", "optimizer=adamw"], marks=slow)]
)
def test_a_gpus_step_reads_no_value(settings):
    model = json.dumps(MIXTURE | {"vocab_size": 320, "layers": 1})
    with meta_gpu() as gpu:
        job = planned(f"model={model}", "phases.0={steps: 9, seq_len: 16}", "tokens_per_step=32", *settings)
        job.step()
        assert gpu.copies_to_host == 2  # the step's figures and loads, which the loop reads later


def test_each_expert_has_an_adapter_that_an_export_merges(space):
    space.write(model=MIXTURE, phases=[{"steps": 2, "seq_len": 32}], eval="off")
    space.train("output=base")
    space.write(model="base/final", tokenizer=None, lora=2, lr=0.01, phases=[{"steps": 3, "seq_len": 32}])
    trainer = space.trainer()
    trainer.train()
    merged = SavedModel.open("out").load("cpu")
    ids = torch.randint(256, (1, 20))
    assert_close(merged(ids), trainer.model(ids), rtol=0, atol=1e-4)

    before = SavedModel.open("base").load("cpu").state_dict()
    changes = {name: weight - before[name] for name, weight in merged.state_dict().items()}
    assert not changes["blocks.0.ffn.router.weight"].any()
    change = changes["blocks.0.ffn.experts.down.weight"]
    assert torch.linalg.matrix_rank(change, atol=1e-5).max() == 2
    assert torch.linalg.matrix_rank(change.flatten(0, 1), atol=1e-5) > 2


@slow
def test_targets_and_freeze_choose_among_a_mixtures_parts(space):
    def trained(*overrides):
        rows = space.json("plan", "run.yaml", "--parameters", *overrides)["parameter_settings"]
        names = [row["parameter"] for row in rows if row["name"] != "frozen"]
        return {name.removeprefix("blocks.0.ffn.") for name in names if name.startswith("blocks.0.ffn.")}

    space.write(model=MIXTURE)
    assert trained("freeze=['*.experts']") == {"router.weight"}
    space.train("output=base", "phases.0.steps=2")
    space.write(model="base/final", tokenizer=None, lora={"targets": ["*.experts.up"], "train": ["*.router"]})
    assert trained() == {"router.weight", "experts.up.lora_a", "experts.up.lora_b"}
    assert "lora.train" in space.refusal("lora.targets=['*.router']")
    space.train("output=unbroken")
    space.train("--stop-after", 3)
    space.train()
    space.assert_same_run("out", "unbroken")
