"""Gated DeltaNet's C++ kernels against their twins. Slow, as each type's take seconds to build."""

import random
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch.testing import assert_close

from lehr.config.run import Kernels
from lehr.kernels.delta_rule import delta_rule, plain_delta_rule
from lehr.kernels.native import deltanet, library
from lehr.model.sequence import SequenceInfo
from lehr.spec.layer import Workload
from tests.support.matrix import in_full_matrix
from tests.support.models import QWEN3_5, random_model
from tests.support.transformers_oracle import save_theirs

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not library.can_build(), reason="needs Linux and g++")]

TOLERANCES = {torch.float32: 3e-5, torch.bfloat16: 2e-2}
each_type = pytest.mark.parametrize("dtype", TOLERANCES)
NATIVE = Kernels(cpu="native", deltanet="native")
KERNELS = {"delta_rule", "activated_convolution", "gated_norm"}
KERNELS |= {f"{name}_backward" for name in KERNELS}


@pytest.fixture
def called(monkeypatch):
    names = set()

    def call(name, *arguments, unit):
        names.add(name)
        library.call(name, *arguments, unit=unit)

    monkeypatch.setattr(deltanet, "call", call)
    return names


def results(function, inputs, weights=()):
    """The outputs, and the gradients of a fixed mixture of them by the inputs and the weights."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*inputs)
    generator = torch.Generator().manual_seed(0)
    mixture = sum((y * torch.randn(y.shape, generator=generator)).sum() for y in outputs)
    return [*outputs, *torch.autograd.grad(mixture, [*inputs, *weights])]


def assert_all_close(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours.double(), theirs.double(), rtol=0, atol=tolerance * theirs.abs().max().item())


def rule_inputs(rows, length, key_heads, heads, key_size, value_size, decay, dtype=torch.float32):
    q, k = F.normalize(torch.randn(2, rows, length, key_heads, key_size), dim=-1).to(dtype)
    v = torch.randn(rows, length, heads, value_size).to(dtype)
    return [q, k, v, -decay * torch.rand(rows, length, heads), torch.rand(rows, length, heads)]


def with_starts(rule, starts):
    return lambda *inputs: rule(*inputs[:5], starts, *inputs[5:])


@each_type
@pytest.mark.parametrize("seed", [*range(12), *map(in_full_matrix, range(12, 60))])
def test_the_rule_equals_its_twin(called, dtype, seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    length = [2, 15, 16, 17, 127, 128, 129, 300][seed % 8] if seed < 16 else pick(range(2, 400))
    rows, key_heads, served = (pick([1, 2, 3]) for _ in range(3))
    sizes = pick([3, 16, 32, 40, 64]), pick([1, 7, 32, 48, 128])
    inputs = rule_inputs(rows, length, key_heads, key_heads * served, *sizes, pick([0, 0.05, 1, 30]), dtype)
    if seed % 2:
        inputs.append(torch.randn(rows, key_heads * served, *sizes))
    starts = torch.rand(pick([1, rows]), length) < pick([0.02, 0.3]) if seed % 3 else None
    found = results(with_starts(deltanet.delta_rule, starts), inputs)
    assert called == {"delta_rule", "delta_rule_backward"} and found[0].dtype == dtype
    expected = results(with_starts(delta_rule, starts), [x.float() for x in inputs])
    assert_all_close(found, expected, TOLERANCES[dtype])


@pytest.mark.parametrize("case", ["strong decay", "no decay and one key", "one position"])
def test_the_rule_equals_a_loop_in_fp64_at_the_extremes(case):
    q, k, v, g, beta = rule_inputs(1, 1 if case == "one position" else 140, 1, 2, 8, 8, 1)
    if case == "strong decay":
        g = (g - 12).index_fill(1, torch.tensor([5, 16]), -1e30)
    if case == "no decay and one key":
        k = k[:, :1].expand_as(k)
        g = torch.zeros_like(g)
    inputs = [q, k, v, g, beta, torch.randn(1, 2, 8, 8)]
    found = results(with_starts(deltanet.delta_rule, None), inputs)
    assert_all_close(found, results(with_starts(plain_delta_rule, None), [x.double() for x in inputs]), 3e-5)


def layer_results(dtype, length, isolate, **sizes):
    """A function that gives them, for a layer of these sizes."""
    model = random_model(**QWEN3_5 | sizes, norm_eps=1e-2)  # a norm of values near 0 magnifies rounding
    layer = model.blocks[0].mixer
    starts = torch.rand(3, length) < 0.2 if isolate else None
    sequence = SequenceInfo.of(model.spec, torch.zeros(3, length), starts, kernels=NATIVE)

    def outputs(x):
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16 and library.is_in_use()):
            return [layer(x, sequence, None)]

    return partial(results, outputs, [torch.randn(3, length, model.spec.hidden_size)], [*layer.parameters()])


@each_type
@pytest.mark.parametrize(
    ("length", "isolate", "sizes"),
    [
        (2, False, {}),
        (67, True, {"key_dim": 32, "value_dim": 20}),
        (70, False, {"key_heads": 4, "conv_size": 1}),
        (45, True, {"key_heads": 1, "conv_size": 9}),
        (50, False, {"conv_size": 70}),
    ],
)
def test_a_layer_equals_its_twin(called, dtype, length, isolate, sizes):
    compute = layer_results(dtype, length, isolate, **sizes)
    with library.using():
        found = compute()
    assert called == KERNELS
    assert_all_close(found, compute(), 5 * TOLERANCES[dtype])


@each_type
@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize(("key_heads", "value_heads", "size"), [(2, 2, 32), (1, 2, 128)])
def test_the_estimate_is_what_a_layer_keeps(dtype, is_native, key_heads, value_heads, size):
    sizes = {"key_heads": key_heads, "value_heads": value_heads, "key_dim": size, "value_dim": size}
    width = 24
    model = random_model(**QWEN3_5 | sizes | {"hidden_size": width, "head_dim": 8})
    sequence = SequenceInfo.of(model.spec, torch.zeros(1, 256), None, kernels=NATIVE)
    kept = {}

    def note(x):
        is_input_or_weight = width in x.shape
        if not is_input_or_weight:
            kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with (
        torch.autograd.graph.saved_tensors_hooks(note, lambda x: x),
        torch.autocast("cpu", enabled=dtype == torch.bfloat16),
        library.using(is_native),
    ):
        model.blocks[0].mixer(torch.randn(1, 256, width, requires_grad=True), sequence, None)
    workload = Workload(256, dtype.itemsize, False, False, "cpu", is_native)
    estimate = model.spec.cycle[0].mixer.activation_bytes(width, workload)
    assert estimate == pytest.approx(sum(kept.values()) / 256, rel=0.12)


def test_no_bit_depends_on_the_threads():
    def outputs(x, weight, gate, gain, g, beta):
        u = deltanet.activated_convolution(x, weight, torch.arange(150)[None], 8).unflatten(2, (-1, 8))
        y, state = deltanet.delta_rule(u[:, :, :1], u[:, :, 1:2], u[:, :, 2:], g, beta, None, None)
        return deltanet.gated_norm(y, gate, gain, 0.1), state

    inputs = [torch.randn(shape) for shape in [(2, 150, 40), (40, 1, 4), (2, 150, 24), (8,)]]
    inputs += [-torch.rand(2, 150, 3), torch.rand(2, 150, 3)]
    threads = torch.get_num_threads()
    found = []
    try:
        for count in (1, 4):
            torch.set_num_threads(count)
            found.append(results(outputs, inputs))
    finally:
        torch.set_num_threads(threads)
    assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("spoilt", range(5))
def test_a_nan_reaches_the_result_and_no_other_row(spoilt):
    inputs = rule_inputs(2, 21, 1, 1, 5, 3, 1)
    clean = results(deltanet.delta_rule, inputs)
    inputs[spoilt][0, 3] = torch.nan
    found = results(deltanet.delta_rule, inputs)
    assert found[0][0].isnan().any()
    assert_close([x[1] for x in found], [x[1] for x in clean], rtol=0, atol=0)


def test_subnormal_numbers_are_flushed_only_within_the_kernel():
    results(deltanet.delta_rule, rule_inputs(1, 2, 1, 1, 2, 2, 1))
    assert torch.tensor(1e-30) * 1e-10 > 0


def test_documents_stay_apart_and_decoding_equals_a_full_pass(called):
    model = random_model(**QWEN3_5)
    model.kernels = NATIVE
    ids = torch.randint(300, (2, 150))
    starts = (torch.arange(150) % 50 == 0).expand(2, -1)
    cache = model.new_cache()
    with torch.no_grad():
        expected = model(ids)
        with library.using():
            parts = [model(part, cache=cache) for part in ids.split([2, 1, 70, 1, 76], 1)]
            assert called == {"delta_rule", "gated_norm"}
            edited = model(ids.where(torch.arange(150) >= 50, 7), starts)
            assert torch.equal(model(ids, starts)[:, 50:], edited[:, 50:])
    assert_close(torch.cat(parts, 1), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), in_full_matrix("bf16", 3e-2)])
def test_a_run_with_native_deltanet_follows_the_portable_one(space, bf16_cpu, called, precision, tolerance):
    model = QWEN3_5 | {"norm_eps": 1e-2}
    space.write(model=model, precision=precision, isolate_documents=True, kernels={"cpu": "native"})
    space.train("output=portable", "kernels.deltanet=portable")
    assert not called
    space.train("output=unbroken")
    assert called == KERNELS
    assert space.column("loss", "unbroken") == pytest.approx(space.column("loss", "portable"), rel=tolerance)
    space.train("--stop-after", 3)
    space.train()
    space.assert_same_run("out", "unbroken")
    assert yaml.safe_load(Path("out/run.yaml").read_text())["kernels"]["deltanet"] == "native"
    for how in ("selective", "full"):
        space.train(f"output={how}", f"recompute={how}")
        assert space.column("loss", how) == space.column("loss")


def test_a_run_that_began_without_them_goes_on_without(space, monkeypatch, called):
    space.write(model=QWEN3_5, kernels={"cpu": "native"})
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("lehr.resolve.kernels._deltanet_kernel", lambda *_: None)
        space.train("output=unbroken")
        space.train("--stop-after", 3)
    assert "Note" not in space.train().err
    assert not called and space.column("loss") == space.column("loss", "unbroken")


@pytest.mark.parametrize("adapters", [in_full_matrix(2), {"rank": 2, "base": "bf16"}])
def test_adapters_learn_the_same(space, called, adapters):
    save_theirs("qwen3.5")
    space.write(model={"base": "hf"}, tokenizer=None, lora=adapters, kernels={"cpu": "native"})
    space.train("output=portable", "kernels.deltanet=portable", "precision=fp32")
    space.train("precision=fp32")
    assert called == KERNELS
    assert space.column("grad_norm") == pytest.approx(space.column("grad_norm", "portable"), rel=1e-3)
