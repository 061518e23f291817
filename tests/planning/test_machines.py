"""Machines that lack something: a compiler, torch.distributed, UTF-8, disk, memory, a device."""

import json
import os
import shutil
import stat
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

from lehr import hardware
from lehr.engine.schedules import InTurn
from lehr.engine.stage import Stage
from lehr.objectives.head import HeadKernels
from lehr.report.progress import Curve
from lehr.resolve import resolver
from tests.support.inputs import write_jsonl
from tests.support.matrix import in_full_matrix
from tests.support.models import TINY
from tests.support.processes import NO_COMPILER

GPU = hardware.Hardware("cuda", "a GPU", 24 * 10**9, True, True, 1e13, 5e13)
BARE = """
import torch
del torch._C._c10d_init
hidden = [name for name in sys.modules if name.startswith("torch.distributed.")]
sys.modules.update(dict.fromkeys([*hidden, "transformers", "datasets"]))
assert not torch.distributed.is_available()
"""
# Prints the system's count of the command's peak memory. A child of the test would start at the test's own.
AS_A_CHILD = """
import resource, subprocess
status = subprocess.call([sys.executable, "-m", "lehr", *sys.argv[1:]])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


@pytest.mark.slow
def test_all_works_without_a_compiler_distributed_or_transformers(space):
    def run(*arguments):
        return space.process(*arguments, prelude=BARE, env=NO_COMPILER | {"PATH": ""})

    space.train("output=usual")
    assert run("train", "run.yaml", "compile=true", "--stop-after", 3).err.count("torch.compile") == 1
    assert yaml.safe_load(Path("out/run.yaml").read_text())["compile"] is False
    assert "torch.compile" not in run("train", "run.yaml").err
    run("export", "out/checkpoints/step-3", "hf")
    space.assert_same_run("out", "usual")


@pytest.mark.slow
def test_a_missing_compiler_costs_one_notice(space):
    space.train("output=usual")
    env = NO_COMPILER | {"TORCHINDUCTOR_CACHE_DIR": str(Path("inductor").absolute())}
    notices = space.process("train", "run.yaml", "compile=true", env=env).err
    assert [line for line in notices.splitlines() if "ompile" in line] == notices.splitlines()[:1]
    space.assert_same_run("out", "usual")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_compiled_run_follows_the_plain_one_and_resumes_exactly(space, precision):
    space.write(isolate_documents=True, eval={"every": 2, "tokens": 256}, precision=precision)
    prelude = "import lehr.hardware as h; h.cpu_has_bf16 = lambda: True"
    for arguments in (["compile=false", "output=plain"], ["output=unbroken"], ["--stop-after", 3], []):
        result = space.process("train", "run.yaml", "compile=true", *arguments, prelude=prelude)
        assert "does not work" not in result.err
    space.assert_same_run("out", "unbroken")
    assert space.column("grad_norm") != space.column("grad_norm", "plain")
    assert space.column("loss") == pytest.approx(
        space.column("loss", "plain"), rel=1e-4 if precision == "fp32" else 1e-2
    )


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.slow)])
def test_two_lanes_follow_one_and_resume_exactly(space, bf16_cpu, monkeypatch, precision):
    space.write(tokens_per_step=224, micro_batch=2, isolate_documents=True, precision=precision)
    space.train("output=one")
    torch.set_num_threads(2)
    forward = Stage.forward
    threads = set()

    def noting(*arguments):
        threads.add(torch.get_num_threads())
        return forward(*arguments)

    monkeypatch.setattr(Stage, "forward", noting)
    for arguments in (["output=unbroken"], ["--stop-after", 3], []):
        space.train(*arguments)
    space.assert_same_run("out", "unbroken")
    assert (threads, torch.get_num_threads()) == ({1, 2}, 2)  # a lane has one core, and evaluation both
    for key in ("loss", "grad_norm"):
        assert space.column(key) == pytest.approx(
            space.column(key, "one"), rel=1e-4 if precision == "fp32" else 3e-2
        )


def test_compilation_is_chosen_where_it_pays(space, bf16_cpu):
    space.write(precision="auto", device=None)
    on_gpu, long = ("--device-type", "H100"), "phases.0.steps=10B"
    assert space.json("plan", "run.yaml", *on_gpu)["compile"] is False
    assert space.json("plan", "run.yaml", long, *on_gpu)["compile"] is True
    assert space.json("plan", "run.yaml", long, "device=cpu")["compile"] is False


@pytest.mark.slow
def test_any_text_trains_and_prints_in_any_locale(space):
    write_jsonl("data.jsonl", ["玻璃在窑里慢慢冷却 🔥"] * 300)
    Path("run.yaml").write_text(Path("run.yaml").read_text() + "# 窑\n", encoding="utf-8")
    env = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": "cp1252"}
    space.process("train", "run.yaml", "phases.0.name=main", "tokenizer={train: 300}", env=env)
    assert "慢慢冷却 🔥" in space.process("batch", "out", env=env).out
    assert space.process("generate", "out", "--prompt", "玻璃", "--max-tokens", 5, env=env).out.startswith(
        "玻璃"
    )


def test_text_cannot_give_the_terminal_orders(space):
    write_jsonl("data.jsonl", ["\x1b[2J[bold]:fire:\x07"] * 100)
    shown = space.lehr("batch", "run.yaml").out
    assert "\\x1b[2J[bold]:fire:\\x07" in shown
    assert "\x1b" not in shown + space.refusal("seed=\x1b[2J")


def test_saving_works_where_a_folder_cannot_be_synced(space, monkeypatch):
    fsync = os.fsync

    def files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise PermissionError
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", files_only)
    space.train("--stop-after", 2)
    space.train()
    assert space.checkpoints() == ["step-2", "step-8"]


def test_too_little_disk_is_refused_at_the_start(space, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    assert "the token stores need" in space.refusal()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=300_000))
    assert "checkpoints and models need" in space.refusal()
    assert "checkpoints and models need" in space.json("plan", "run.yaml")["warnings"][0]


def test_the_disk_estimate_covers_what_a_run_leaves(space):
    space.write(model="1m", checkpoint={"every": 2, "keep": 2})
    estimate = space.json("plan", "run.yaml")["estimates"]["disk_bytes"]
    space.train()
    assert 0.6 * estimate < sum(path.stat().st_size for path in Path("out").rglob("*")) < estimate


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs getrusage")
@pytest.mark.parametrize(
    ("model", "seq_len"),
    [("5m", 256), in_full_matrix("40m", 1024), ("hermes/hybrid-tiny", 512), ("moe-20m", 256)],
)
def test_the_memory_estimate_is_within_a_quarter(space, model, seq_len):
    sizes = {"base": model, "vocab_size": 16_384}
    torch.set_num_threads(2)
    space.write(
        model=sizes, tokens_per_step=4096, phases=[{"steps": 3, "seq_len": seq_len}], checkpoint={"every": 2}
    )
    estimate = space.json("plan", "run.yaml")["estimates"]["memory_bytes"]
    printed = space.process(
        "train", "run.yaml", prelude=AS_A_CHILD, env={"OMP_NUM_THREADS": "2"}, cold=True
    ).out
    measured = int(printed.split()[-1]) * (1 if sys.platform == "darwin" else 1024)
    assert estimate == pytest.approx(measured, rel=0.25)
    assert space.status()["peak_memory"]["main"] == pytest.approx(measured, rel=0.1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_device_is_a_warning_in_a_plan_and_a_refusal_in_training(space):
    assert "finds no `cuda`" in space.json("plan", "run.yaml", "device=cuda")["warnings"][0]
    assert "device: torch" in space.refusal("device=cuda")


def test_a_gpus_memory_decides_the_micro_batch(space, monkeypatch):
    space.write(
        model={"base": "100m", "vocab_size": 32_000},
        tokens_per_step=131_072,
        phases=[{"steps": 9999, "seq_len": 2048}],
    )
    sizes = []
    for gigabytes in (8, 24, 80):
        monkeypatch.setattr(resolver, "detect", lambda _, size=gigabytes: replace(GPU, memory=size * 10**9))
        plan = space.json("plan", "run.yaml")
        assert plan["estimates"]["memory_bytes"] < gigabytes * 0.8e9
        sizes.append(plan["micro_batch"])
    assert sizes[0] < sizes[1] < sizes[2]
    assert all(64 % size == 0 for size in sizes)
    assert "GB of memory" in space.refusal("model=8b")
    monkeypatch.setattr(resolver, "detect", lambda _: replace(GPU, has_bf16=False))
    assert "cannot compute in bf16" in space.refusal("precision=bf16")


def saved_for_backward(model, rows, seq_len):
    """The bytes that autograd keeps of a forward pass, less the weights."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        hidden = model(torch.zeros(rows, seq_len, dtype=torch.long))
    assert hidden.requires_grad
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(size for address, size in storages.items() if address not in weights)


def test_what_a_gpu_is_planned_to_hold_is_what_training_holds(space):
    """Measured on a CPU, where the same tensors are kept."""
    sizes = TINY | {"hidden_size": 64, "ffn_size": 192}
    planned = {}
    activations = {}
    for layers in (2, 4):
        space.write(model=sizes | {"layers": layers}, optimizer="adamw", tokens_per_step=256, micro_batch=4)
        on_gpus = "device=auto", "compile=false", "parallel.replicate=2", "--device-type", "h100"
        planned[layers] = space.json("plan", "run.yaml", *on_gpus)["layout_estimates"]["memory_bytes"]
        activations[layers] = saved_for_backward(space.trainer().model, rows=4, seq_len=32)
    growth = planned[4]["activations"] - planned[2]["activations"]  # without the head's part
    assert growth == pytest.approx(activations[4] - activations[2], rel=0.25)
    space.train("--stop-after", 1)
    state = sum(file.stat().st_size for file in Path("out/checkpoints/step-1").glob("*.safetensors"))
    assert planned[4]["state"] == pytest.approx(state, rel=0.02)


def test_running_out_of_memory_shrinks_an_open_micro_batch_and_explains_a_set_one(space, monkeypatch):
    train = InTurn.train
    score = InTurn.score

    def failing_to_train(schedule, rows, micro_batch_rows, finish):
        totals = train(schedule, rows, micro_batch_rows, finish)  # it leaves gradients that must not count
        if micro_batch_rows > 1:
            raise torch.OutOfMemoryError
        return totals

    def failing_to_score(schedule, rows, finish):
        if len(rows.ids) > 1:
            raise torch.OutOfMemoryError
        return score(schedule, rows, finish)

    space.train("output=small", "micro_batch=1")
    monkeypatch.setattr(InTurn, "train", failing_to_train)
    monkeypatch.setattr(InTurn, "score", failing_to_score)
    assert "lower `micro_batch`" in space.train("micro_batch=2", expect=1).err
    assert "a micro-batch now has 1 rows" in space.train("--stop-after", 3).err
    assert "memory" not in space.train().err
    space.assert_same_run("out", "small")


def test_speed_settings_reach_the_step(space, monkeypatch):
    seen = []
    trainer = space.trainer("micro_batch=96 tokens", "deterministic=true", "report.tensorboard=false")
    trainer.model.register_forward_pre_hook(
        lambda _, inputs: seen.append((len(inputs[0]), torch.are_deterministic_algorithms_enabled()))
    )
    trainer.train(stop_after=1)
    assert seen == [(3, True), (1, True)]
    assert not torch.are_deterministic_algorithms_enabled()
    assert not Path("out/tensorboard").exists()


def test_a_synced_folder_gets_a_warning(space):
    assert "synced by OneDrive" in space.lehr("plan", "run.yaml", "output=OneDrive - Firma/run").err


def test_a_terminal_gets_a_live_curve(space, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    shown = space.train().out
    assert all(part in shown for part in ("█", "\x1b[?25h", "step 8/8"))  # the cursor is shown again
    assert json.loads(space.train("--json").out)["state"] == "finished"


def test_the_curve_keeps_the_whole_run_in_bounded_memory():
    curve = Curve()
    for step in range(50_000):
        curve.add(9 - step / 10_000)
    lines = curve.draw(47)
    assert len(curve._points) <= 512
    assert [len(line) for line in lines] == [47] * 6
    assert (lines[0][7], lines[0][-1], lines[-1][-1]) == ("█", " ", "▁")
    assert float(lines[-1][:7]) == pytest.approx(4.06, abs=0.02)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_no_value_is_read_by_the_host_in_a_step(space, optimizer):
    """What a GPU would wait for, seen on a CPU that takes the GPU's path through the head."""

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append(function.__name__.split(".")[0])
            return function(*args, **kwargs or {})

    calls = []
    trainer = space.trainer(f"optimizer={optimizer}", "isolate_documents=true")
    (stage,) = trainer.engine.placement.stages
    stage.head_kernels = HeadKernels.of("cuda", torch.float32)
    batch = trainer.job.corpus.batches(trainer.run, trainer.plan).fetch(1)
    with Reads():
        trainer.engine.step(batch, 1e-3)
    assert "_fused_adamw_" in calls
    assert not {"_local_scalar_dense", "nonzero", "is_nonzero", "item", "equal", "masked_select"} & set(calls)


@pytest.mark.slow
def test_the_demo_trains_and_shows_samples(space):
    result = space.json("demo", "phases.0.steps=3", "tokenizer=bytes", "device=cpu")
    assert result["samples"][0].startswith("def read_file")
    assert space.status("runs/demo")["state"] == "finished"
