"""The choice and the call of flash-linear-attention, with a stand-in. On a GPU, the real one."""

import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from torch.testing import assert_close

from lehr.config.run import Kernels
from lehr.engine.recompute import recompute
from lehr.kernels import trials
from lehr.kernels.delta_rule import delta_rule
from lehr.resolve.kernels import choose_kernels
from tests.support.models import QWEN3_5, random_model
from tests.support.tensors import assert_close_gradients

MODULE = "fla.ops.gated_delta_rule"


class StandIn:
    """With the conventions of its releases from 0.4 to 0.6, and as they are, one `autograd.Function`."""

    fault = None
    calls = 0

    def chunk_gated_delta_rule(self, q, k, v, g, beta, scale=None):
        assert not torch.compiler.is_compiling()
        assert q.dtype == k.dtype == v.dtype and g.dtype == torch.float32
        assert q.shape[:3] == k.shape[:3] == v.shape[:3] == g.shape == beta.shape
        self.calls += 1
        return Chunked.apply(
            self.fault, k.shape[-1] ** -0.5 if scale is None else scale, q, k, v, g, beta
        ), None


class Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, scale, q, *rest):
        ctx.fault = fault
        ctx.scale = scale
        ctx.save_for_backward(q, *rest)
        return delta_rule(q * scale, *rest)[0]

    @staticmethod
    def backward(ctx, dy):
        if ctx.fault == "raises":
            raise RuntimeError("This Triton is too old")
        q, *rest = (x.detach().requires_grad_() for x in ctx.saved_tensors)
        with torch.enable_grad():
            y = delta_rule(q * ctx.scale, *rest)[0]
        dq, dk, dv, dg, d_beta = torch.autograd.grad(y, [q, *rest], dy)
        return None, None, dq, dk, dv, dg * (1.1 if ctx.fault == "wrong" else 1), d_beta


@pytest.fixture
def fla(monkeypatch):
    stand_in = StandIn()
    monkeypatch.setitem(sys.modules, "fla", module_from_spec(ModuleSpec("fla", None)))
    monkeypatch.setitem(sys.modules, MODULE, stand_in)
    return stand_in


def recorded(folder="out"):
    return yaml.safe_load(Path(folder, "run.yaml").read_text())["kernels"]["deltanet"]


@pytest.mark.parametrize(
    "how", ["none", *(pytest.param(how, marks=pytest.mark.slow) for how in ("selective", "compiled"))]
)
def test_a_model_has_the_portable_gradients(fla, how):
    model = random_model(**QWEN3_5)
    ids = torch.randint(300, (2, 70))
    starts = torch.rand(2, 70) < 0.1
    model(ids, starts).sin().sum().backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    model.zero_grad()
    model.kernels = Kernels(deltanet="fla")
    if how == "compiled":
        model.blocks[0].compile(backend="aot_eager", fullgraph=True)
    else:
        recompute(model, how)
    model(ids, starts).sin().sum().backward()
    assert_close_gradients(model, expected)
    assert fla.calls == 2  # one for each pass


def test_a_cache_takes_the_portable_path(fla):
    model = random_model(**QWEN3_5)
    model.kernels = Kernels(deltanet="fla")
    ids = torch.randint(300, (1, 9))
    cache = model.new_cache()
    with torch.no_grad():
        parts = [model(part, cache=cache) for part in ids.split(8, 1)]
        assert fla.calls == 0
        assert_close(torch.cat(parts, 1), model(ids), rtol=0, atol=1e-4)


def test_a_gpu_takes_it_where_it_is_installed_and_passes(space, fla, monkeypatch):
    space.write(model=QWEN3_5, isolate_documents=True)
    job = space.trainer().job
    gpu = SimpleNamespace(kind="cuda", device="cpu", count=1, has_bf16=True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    notices = []
    monkeypatch.setattr(trials.log, "warning", notices.append)

    def choice(**keys):
        run = replace(job.run, **{"precision": "bf16", "kernels": Kernels(), "deterministic": False} | keys)
        return choose_kernels(run, job.spec, job.plan, gpu).deltanet

    assert choice() == choice(precision="fp16") == "fla"
    assert choice(precision="fp32") is choice(deterministic=True) is None
    assert choice(kernels=Kernels(deltanet="portable")) == "portable"
    for fla.fault in ("wrong", "raises"):
        assert choice() == "portable"
    for name in ("fla", MODULE):
        monkeypatch.setitem(sys.modules, name, None)
    assert choice() is None
    assert choice(kernels=Kernels(deltanet="fla")) == "portable"
    for notice, reason in zip(notices, ["other results", "This Triton is too old", "fla"], strict=True):
        assert reason in notice.removeprefix("flash-linear-attention does not work here")


@pytest.mark.slow
def test_a_run_records_it_and_a_fault_costs_one_notice(space, fla):
    space.write(model=QWEN3_5 | {"norm_eps": 1e-2}, precision="fp32", isolate_documents=True)
    space.train("output=portable")
    space.train("kernels.deltanet=fla")
    assert recorded() == "fla"
    assert space.column("loss") == pytest.approx(space.column("loss", "portable"), rel=1e-4)
    fla.fault = "raises"
    notices = space.train("kernels.deltanet=fla", "output=broken").err
    assert notices.count("flash-linear-attention does not work here") == 1
    assert recorded("broken") == "portable"
    assert space.column("loss", "broken") == space.column("loss", "portable")


@pytest.mark.gpu
@pytest.mark.skipif(not (torch.cuda.is_available() and find_spec("fla")), reason="needs a GPU and fla")
@pytest.mark.parametrize(("compiled", "isolate"), [(False, False), (True, True)])
def test_the_real_one_follows_the_portable_path(space, compiled, isolate):
    space.write(
        model=QWEN3_5 | {"hidden_size": 128, "key_dim": 64},
        device="cuda",
        precision="bf16",
        compile=compiled,
        isolate_documents=isolate,
        tokens_per_step=400,
        phases=[{"steps": 8, "seq_len": 200}],
    )
    space.train("output=portable", "kernels.deltanet=portable")
    notices = space.train().err
    assert recorded() == "fla", notices
    assert space.column("loss") == pytest.approx(space.column("loss", "portable"), rel=2e-2)
