"""On a CUDA or ROCm device. Run them with `pytest -m gpu`."""

from pathlib import Path

import pytest
import torch
import yaml

from lehr.hardware import detect
from tests.support.chats import write_base
from tests.support.general_models import save_general
from tests.support.mixtures import save_mixture
from tests.support.models import HYBRID, TINY
from tests.support.real_gpu import assert_step_never_waits

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

MODEL = TINY | {"hidden_size": 256, "qk_norm": True}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 2e-2)])
def test_a_gpu_follows_the_cpu(space, compiled, isolate, precision, tolerance):
    space.write(model=MODEL, isolate_documents=isolate)
    space.train("output=cpu", "precision=fp32")
    space.train("device=cuda", f"precision={precision}", f"compile={compiled}")
    assert yaml.safe_load(Path("out/run.yaml").read_text())["compile"] is compiled
    assert space.column("loss") == pytest.approx(space.column("loss", "cpu"), rel=tolerance)
    assert space.metrics()[-1]["eval_loss"] == pytest.approx(
        space.metrics("cpu")[-1]["eval_loss"], rel=tolerance
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_a_deterministic_run_resumes_exactly(space, compiled):
    space.write(model=HYBRID | MODEL, device="cuda", deterministic=True, compile=compiled)
    for arguments in (["output=unbroken"], ["--stop-after", 3], []):
        space.process("train", "run.yaml", *arguments)
    space.assert_same_run("out", "unbroken")


@pytest.mark.parametrize(("compiled", "isolate"), [(False, False), (True, True)])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 2e-2)])
def test_a_hybrid_with_dropout_follows_the_cpu(space, compiled, isolate, precision, tolerance):
    model = HYBRID | {"hidden_size": 128, "state_size": 16, "dropout": 0.1, "window": 50, "head_bias": True}
    space.write(
        model=model, isolate_documents=isolate, tokens_per_step=400, phases=[{"steps": 8, "seq_len": 200}]
    )
    space.train("output=cpu", "precision=fp32")
    assert "Note" not in space.train("device=cuda", f"precision={precision}", f"compile={compiled}").err
    kernels = {"scan": "triton"} | ({"masked_attention": "flex"} if compiled else {})
    assert yaml.safe_load(Path("out/run.yaml").read_text())["kernels"].items() >= kernels.items()
    assert space.column("loss") == pytest.approx(space.column("loss", "cpu"), rel=tolerance)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "keys",
    [{"experts": 8, "expert_size": 32}, {"attention_cap": 5, "logit_cap": 10, "norm_position": "sandwich"}],
    ids=["mixture", "capped"],
)
def test_experts_and_caps_follow_the_cpu(space, keys, compiled):
    space.write(model=MODEL | keys, isolate_documents=True)
    space.train("output=cpu", "precision=fp32")
    space.train("device=cuda", "precision=bf16", f"compile={compiled}")
    assert yaml.safe_load(Path("out/run.yaml").read_text())["compile"] is compiled
    assert space.column("loss") == pytest.approx(space.column("loss", "cpu"), rel=2e-2)


@pytest.mark.parametrize("kernel", ["flash", "cudnn"])
def test_each_attention_kernel_follows_the_portable_one(space, kernel):
    space.write(model=MODEL, device="cuda", precision="bf16")
    space.train("kernels.attention=portable", "output=portable")
    space.train(f"kernels.attention={kernel}")
    assert yaml.safe_load(Path("out/run.yaml").read_text())["kernels"]["attention"] == kernel
    assert space.column("loss") == pytest.approx(space.column("loss", "portable"), rel=1e-2)


def test_fp8_follows_bf16_with_any_number_of_tokens(space):
    pytest.importorskip("torchao")
    if not detect().has_fp8:
        pytest.skip("this GPU has no fp8")
    model = {"hidden_size": 2304, "layers": 1, "heads": 18, "ffn_size": 2312}
    space.write(
        model=model, device="cuda", tokens_per_step=3 * 37, phases=[{"steps": 8, "seq_len": 37}], lr=1e-4
    )
    space.train("precision=bf16", "output=bf16")
    space.train("precision=fp8")
    assert yaml.safe_load(Path("out/run.yaml").read_text())["compile"]
    assert space.column("loss") == pytest.approx(space.column("loss", "bf16"), rel=3e-2)


BASES = {
    "dense": lambda: write_base("hf", hidden_size=256),
    "mixture": lambda: save_mixture("Mixtral"),
    "transformers": lambda: save_general("ernie4_5_moe"),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("model", BASES)
@pytest.mark.parametrize(("base", "precision"), [("nf4", "bf16"), ("nf4", "fp16"), ("bf16", "fp16")])
def test_frozen_weights_follow_the_cpu(space, compiled, model, base, precision):
    BASES[model]()
    space.write(model="hf", tokenizer=None, lora={"rank": 8, "base": base, "tables": "bf16"})
    space.train("output=cpu")
    space.train("device=cuda", f"precision={precision}", f"compile={compiled}")
    assert yaml.safe_load(Path("out/run.yaml").read_text())["compile"] is compiled
    assert space.column("loss") == pytest.approx(space.column("loss", "cpu"), rel=2e-2)
    assert space.column("grad_norm") == pytest.approx(space.column("grad_norm", "cpu"), rel=0.1)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_8bit_state_in_fp16_follows_the_cpu_and_resumes_exactly(space, optimizer):
    space.write(model=MODEL, optimizer={"name": optimizer, "state": "8bit"})
    space.train("output=cpu")
    on_gpu = ("device=cuda", "precision=fp16", "deterministic=true")
    for arguments in (["output=unbroken"], ["--stop-after", 3], []):
        space.process("train", "run.yaml", *on_gpu, *arguments)
    space.assert_same_run("out", "unbroken")
    assert space.column("loss") == pytest.approx(space.column("loss", "cpu"), rel=2e-2)


@pytest.mark.parametrize(
    "settings",
    [
        ["optimizer=muon"],
        ["optimizer=adamw"],
        ["precision=fp16", "optimizer.state=8bit"],
        ["model=hf", "lora={rank: 8, base: nf4, tables: bf16}", "precision=bf16"],
    ],
    ids=str,
)
def test_a_step_never_waits_for_the_device(space, settings):
    BASES["dense"]()
    space.write(model=HYBRID | {"dropout": 0.1})
    trainer = space.trainer("device=cuda", *settings, "isolate_documents=true")
    assert_step_never_waits(trainer)


def test_a_long_masked_row_in_parts_follows_the_cpu(space):
    phases = [{"steps": 2, "seq_len": 4160}]
    space.write(model=MODEL | {"window": 1500}, tokens_per_step=4160, phases=phases, compile=False)
    space.train("output=cpu")
    space.train("device=cuda", "kernels.fp32_products=portable")
    assert space.column("grad_norm") == pytest.approx(space.column("grad_norm", "cpu"), rel=1e-3)


def test_a_run_moves_between_gpu_and_cpu(space):
    space.train("output=cpu", "precision=fp32")
    space.train("device=cuda", "precision=fp32", "--stop-after", 4)
    space.train("precision=fp32")
    assert space.column("loss") == pytest.approx(space.column("loss", "cpu"), rel=1e-3)


@pytest.mark.parametrize("base", ["100m", "hermes/retriever-100m"])
def test_the_memory_estimate_is_within_a_quarter(space, base):
    model, phases = {"base": base, "vocab_size": 32_000}, [{"steps": 3, "seq_len": 2048}]
    space.write(model=model, device="cuda", tokens_per_step=16_384, phases=phases)
    estimate = space.json("plan", "run.yaml")["estimates"]["memory_bytes"]
    space.process("train", "run.yaml")
    assert estimate == pytest.approx(space.status()["peak_memory"]["main"], rel=0.25)
