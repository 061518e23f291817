"""The C++ kernels against their plain twins, and a run with them against one without."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml

from lehr.kernels import head_loss as head
from lehr.kernels import pointwise
from lehr.kernels.attention import attention, plain_attention
from lehr.kernels.native import functions, library, scan
from lehr.kernels.newton_schulz import orthogonalise_in_place, plain_orthogonalise
from lehr.kernels.scan import plain_scan, selective_scan
from tests.support.models import random_model
from tests.support.optimizers import LOSS, build, give_gradients
from tests.support.processes import NO_COMPILER
from tests.support.tensors import assert_close_weights, assert_twins

pytestmark = pytest.mark.skipif(not library.can_build(), reason="needs Linux and g++")

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2}
each_type = pytest.mark.parametrize("dtype", TOLERANCES)
HYBRID = {"hidden_size": 64, "layers": 2, "heads": 2, "kv_heads": 1, "pattern": ["mamba", "attention"]}


@pytest.fixture
def called(monkeypatch):
    names = set()
    for module in (functions, scan):
        monkeypatch.setattr(module, "call", lambda name, *rest: names.add(name) or library.call(name, *rest))
    return names


@pytest.fixture
def twins(called):
    def check(kernel, fast, plain, inputs, tolerance):
        def native(*tensors):
            with library.using():
                return fast(*tensors)

        assert_twins(native, plain, inputs, tolerance)
        assert kernel in called

    return check


def in_type(dtype, function):
    return lambda *tensors: function(*(tensor.to(dtype) for tensor in tensors))


@each_type
@pytest.mark.parametrize("shape", [(1, 1, 5), (3, 7, 100)])
def test_rms_norm(twins, dtype, shape):
    fast, plain = (
        partial(pointwise.rms_norm, eps=0.1, dtype=dtype),
        partial(pointwise.plain_rms_norm, eps=0.1),
    )
    twins("rms_norm_backward", fast, plain, [torch.randn(shape), torch.randn(shape[-1])], TOLERANCES[dtype])


@each_type
@pytest.mark.parametrize("shape", [(96, 64), (37, 70), (1, 5)])
def test_orthogonalisation(called, monkeypatch, dtype, shape):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    matrices = torch.randn(4, *shape) * torch.tensor([1, 0, 1e-9, 1e6])[:, None, None]
    expected = [plain_orthogonalise(matrix.double()) for matrix in matrices]
    with library.using():
        orthogonalise_in_place(matrices, dtype)
    assert called == {"orthogonalise"}
    for found, plain in zip(matrices, expected, strict=True):
        assert (found - plain).norm() <= 2 * TOLERANCES[dtype] * plain.norm()


@each_type
@pytest.mark.parametrize("rows", [1, 2])
def test_rotation(twins, dtype, rows):
    angles = torch.randn(rows, 5, 1, 19)
    tables = {"cos": angles.cos().repeat(1, 1, 1, 2), "sin": torch.cat([-angles.sin(), angles.sin()], -1)}
    fast, plain = (partial(turn, **tables) for turn in (pointwise.rotate, pointwise.plain_rotate))
    twins("rotate", in_type(dtype, fast), plain, [torch.randn(2, 5, 3, 38)], TOLERANCES[dtype])


@each_type
@pytest.mark.parametrize("scale", [1, 100])
def test_swiglu(twins, dtype, scale):
    inputs = [torch.randn(7, 45) * scale, torch.randn(45, 7).T]
    twins(
        "swiglu_backward", in_type(dtype, pointwise.swiglu), pointwise.plain_swiglu, inputs, TOLERANCES[dtype]
    )


@each_type
@pytest.mark.parametrize("scale", [1, 60])
def test_head_loss(twins, dtype, scale):
    labels = torch.randint(101, (3, 111)).where(torch.rand(3, 111) < 0.7, head.IGNORED)
    kernel = head.HeadKernel(dtype, head.chunk_loss_in_place)
    twins(
        "cross_entropy",
        lambda hidden, weight: head.head_loss(hidden, weight, labels, kernel).total,
        lambda hidden, weight: head.plain_head_loss(hidden, weight, labels),
        [torch.randn(3, 111, 16), torch.randn(101, 16) * scale / 4],
        TOLERANCES[dtype] * scale**0.6,
    )


@each_type
@pytest.mark.parametrize(
    ("rows", "length", "heads", "kv_heads", "size"),
    [(1, 1, 1, 1, 32), (2, 64, 4, 2, 64), (1, 65, 3, 1, 96), (3, 200, 6, 3, 32), (1, 130, 2, 2, 128)],
)
def test_attention(twins, dtype, rows, length, heads, kv_heads, size):
    inputs = [torch.randn(rows, count, length + 1, size) for count in (heads, kv_heads, kv_heads)]
    twins("attention_backward", in_type(dtype, attention), plain_attention, inputs, TOLERANCES[dtype])


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize(("length", "channels", "state"), [(2, 32, 1), (64, 32, 16), (75, 96, 5)])
def test_scan(twins, isolate, length, channels, state):
    u, B, C = (torch.randn(2, length, size) for size in (channels, state, state))
    inputs = [u, torch.rand_like(u), -4 * torch.rand(channels, state), B, C]
    starts = (torch.rand(2, length) < 0.1) & (torch.arange(length) > 1) if isolate else None
    fast, plain = (partial(path, starts=starts) for path in (selective_scan, plain_scan))
    twins("scan_backward", fast, plain, inputs, 2e-5)


@each_type
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_the_result(dtype, bad):
    good = torch.randn(1, 1, 70, 32, dtype=dtype)
    x = good.index_fill(2, torch.tensor(3), bad)
    with library.using():
        results = [
            attention(x, good, good),
            attention(good, x, good),
            pointwise.swiglu(x, good),
            pointwise.rms_norm(x.float(), torch.ones(32), 0.1, dtype),
            functions.cross_entropy(x[0, 0].clone(), torch.zeros(70, 1, dtype=torch.long)),
        ]
    assert not any(result.isfinite().all() for result in results)


def test_a_target_outside_the_vocabulary_is_never_written_to():
    with pytest.raises(IndexError):
        functions.cross_entropy(torch.zeros(1, 4), torch.tensor([[4]]))


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-4), pytest.param("bf16", 3e-2, marks=pytest.mark.slow)]
)
def test_a_run_follows_the_portable_one_and_resumes_exactly(space, bf16_cpu, called, precision, tolerance):
    space.write(model=HYBRID, precision=precision, kernels={"cpu": "native"})
    space.train("output=portable", "kernels.cpu=portable")
    assert not called
    space.train("output=unbroken")
    assert called >= {"rms_norm", "rotate", "swiglu", "cross_entropy", "attention", "scan"}
    assert space.column("loss", "unbroken") == pytest.approx(space.column("loss", "portable"), rel=tolerance)
    space.train("--stop-after", 3)
    space.train()
    space.assert_same_run("out", "unbroken")
    space.train("output=recomputed", "recompute=selective")
    assert space.column("loss", "recomputed") == pytest.approx(space.column("loss"), rel=tolerance)


@pytest.mark.slow
def test_they_are_chosen_for_a_real_step_and_a_missing_compiler_costs_one_notice(space):
    space.write(model="5m", tokens_per_step=256, phases=[{"steps": 1, "seq_len": 64}], eval="off")
    space.train()
    result = space.process("train", "run.yaml", "output=bare", env=NO_COMPILER)
    assert result.err.count("native CPU kernels") == 1
    chosen = [yaml.safe_load(Path(out, "run.yaml").read_text())["kernels"]["cpu"] for out in ("out", "bare")]
    assert chosen == ["native", "portable"]


@pytest.mark.parametrize("experts", [None, 4])
def test_unasked_only_a_mixtures_muon_takes_the_native_kernel(called, monkeypatch, experts):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    native = random_model(experts=experts)
    portable = copy.deepcopy(native)
    give_gradients(native, portable)
    build(portable).step(0.02, LOSS)
    with library.using():
        build(native).step(0.02, LOSS)
    assert called == ({"orthogonalise"} if experts else set())
    assert_close_weights(dict(native.named_parameters()), dict(portable.named_parameters()))


@pytest.mark.slow
def test_a_dense_run_takes_the_native_muon_unless_it_began_without(space, called, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    space.write(kernels={"cpu": "native"}, phases=[{"steps": 4, "seq_len": 16}], eval="off")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("lehr.resolve.kernels._has_dense_muon", lambda *_: False)
        space.train("output=before", "--stop-after", 2)
    space.train("output=before")
    assert "orthogonalise" not in called
    space.train()
    assert "orthogonalise" in called
    assert space.column("loss") == pytest.approx(space.column("loss", "before"), rel=1e-4)
