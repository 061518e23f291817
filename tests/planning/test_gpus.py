"""What lehr makes of a GPU, from what torch reports of it."""

import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import lehr
from lehr import hardware
from lehr.cli.outline import outlined
from lehr.engine.placement import prepared_device
from lehr.errors import Refusal
from lehr.resolve import execution

GIB = 2**30
NO_KERNELS = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def gpu(monkeypatch):
    """Its properties, for the test to change. `error` is what an operation on it raises."""
    gpu = SimpleNamespace(name="NVIDIA GeForce RTX 4090", major=8, minor=9, total_memory=24 * GIB)
    vars(gpu).update(is_integrated=False, error=None, has_triton=True, has_gcc=True)
    ones = torch.ones

    def trying(*shape, device=None, **options):
        if not str(device).startswith("cuda"):
            return ones(*shape, device=device, **options)
        if gpu.error:
            raise RuntimeError(gpu.error)
        return ones(*shape, **options)

    monkeypatch.setattr(torch, "ones", trying)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(hardware, "gpu_count", lambda: 1)
    monkeypatch.setattr(hardware, "find_spec", lambda _: gpu.has_triton)
    monkeypatch.setattr(shutil, "which", lambda _: gpu.has_gcc)
    return gpu


@pytest.mark.parametrize(
    ("name", "teraflops", "link"),
    [
        ("NVIDIA B200", 2250, 900),
        ("NVIDIA H100 80GB HBM3", 989, 450),
        ("NVIDIA H100 PCIe", 756, 64),
        ("NVIDIA H100 NVL", 835, 64),
        ("NVIDIA H200", 989, 450),
        ("NVIDIA GH200 480GB", 989, 450),
        ("NVIDIA H200 NVL", 835, 64),
        ("NVIDIA A100-SXM4-40GB", 312, 300),
        ("NVIDIA A100-SXM4-80GB", 312, 300),
        ("NVIDIA A100-PCIE-40GB", 312, 32),
        ("NVIDIA A100 80GB PCIe", 312, 32),
        ("NVIDIA L40S", 362, 32),
        ("AMD Instinct MI300X", 1307, 448),
        ("NVIDIA GeForce RTX 5090", 209, 64),
        ("NVIDIA GeForce RTX 4090", 165, 32),
        ("NVIDIA GeForce RTX 3090", 71, 32),
        ("Tesla T4", 65, 16),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None, 16),
        ("NVIDIA GeForce RTX 5090 Laptop GPU", None, 16),
        ("NVIDIA GeForce RTX 4090 D", None, 16),
        ("NVIDIA GeForce RTX 3090 Ti", None, 16),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", None, 16),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", None, 16),
        ("NVIDIA H100 PCIe MIG 1g.10gb", None, 16),
        ("GRID A100-4C", None, 16),
        ("NVIDIA L40S-12Q", None, 16),
        ("NVIDIA GB200", None, 16),
    ],
)
def test_a_gpu_gets_the_figures_of_exactly_its_kind(gpu, name, teraflops, link):
    gpu.name = name
    found = hardware.detect()
    assert (found.name, found.peak_flops, found.link) == (name, teraflops and teraflops * 1e12, link * 1e9)


@pytest.mark.parametrize(
    ("name", "major", "begun_in", "precision"),
    [
        ("Tesla T4", 7, None, "fp16"),
        ("Tesla T4", 7, "fp16", "fp16"),
        ("Tesla T4", 7, "fp32", "fp32"),
        ("NVIDIA GeForce GTX 1660 Ti", 7, None, "fp32"),
        ("NVIDIA T400", 7, None, "fp32"),
        ("Tesla P100-PCIE-16GB", 6, None, "fp32"),
        ("NVIDIA L4", 8, None, "bf16"),
    ],
)
def test_a_new_run_takes_fp16_where_only_that_has_tensor_cores(gpu, name, major, begun_in, precision):
    gpu.name = name
    gpu.major = major
    asked = lehr.load_run(None, "model=1m", "phases.0={steps: 9, seq_len: 64}", data=".")
    for_t4, spec, plan, _ = outlined(asked, 1, "t4")
    assert for_t4.precision == "fp16"
    record = begun_in and SimpleNamespace(hardware="another", run=SimpleNamespace(precision=begun_in))
    run = replace(for_t4, precision=None)
    assert execution.fill_execution(run, spec, plan, hardware.detect(), record).precision == precision


@pytest.mark.parametrize(
    ("card", "base", "is_compiled"), [("t4", "bf16", False), ("t4", "nf4", True), ("rtx-4090", "bf16", True)]
)
def test_a_card_without_bf16_compiles_no_block_that_holds_it(space, card, base, is_compiled):
    command = ("plan", "--model", "100m", "--device-type", card, "compile=true", f"lora.base={base}")
    assert space.json(*command)["compile"] == is_compiled
    assert ("lora.base=fp16" in space.lehr(*command).err) != is_compiled


def test_every_kind_can_be_planned_for_by_its_name():
    for name, sheet in hardware.GPUS.items():
        named = hardware.named_gpus(name.lower().replace(" ", "-"), 1)
        assert (named.name, named.peak_flops) == (name, sheet.teraflops * 1e12)


@pytest.mark.parametrize(
    ("capability", "hip", "way_out"),
    [
        ((6, 1), None, "+cu126 --index-url https://download.pytorch.org/whl/cu126`"),
        ((7, 0), None, "/whl/cu126`"),
        ((12, 0), None, "/whl/cu130`"),
        ((3, 7), None, "a build that has sm_37."),
        ((10, 3), "7.0", "a ROCm build that has gfx1031."),
    ],
)
def test_a_gpu_that_torch_has_no_kernels_for_is_refused_with_the_wheel_that_has(
    gpu, monkeypatch, capability, hip, way_out
):
    monkeypatch.setattr(torch.version, "hip", hip)
    gpu.major, gpu.minor = capability
    gpu.gcnArchName = "gfx1031:xnack-"
    gpu.error = "HIP error: invalid device function" if hip else NO_KERNELS
    for use in (lambda: hardware.detect("cuda"), lambda: prepared_device("cuda:1", False)):
        with pytest.raises(Refusal, match="has no kernels for the NVIDIA") as refusal:
            use()
        assert way_out in str(refusal.value)


def test_left_open_such_a_gpu_costs_a_notice_and_a_full_one_none(space, gpu):
    gpu.error = NO_KERNELS
    assert space.train("device=auto", "phases.0.steps=1").err.count("Until then, lehr uses the CPU") == 1
    assert "has no kernels" in space.refusal("device=cuda", "output=other")
    gpu.error = "CUDA error: out of memory"
    assert hardware.detect().kind == "cuda"


@pytest.mark.parametrize(
    ("lack", "reason"),
    [
        ({"has_triton": False}, "the package triton"),
        ({"major": 6}, "too old"),
        pytest.param(
            {"has_gcc": False}, "gcc", marks=pytest.mark.skipif(sys.platform == "win32", reason="not needed")
        ),
    ],
)
def test_without_triton_a_micro_batch_is_sized_for_uncompiled_blocks(space, gpu, lack, reason):
    def planned(*settings):
        batch = f"tokens_per_step={720 * 2048}"  # rows that many sizes of micro-batch divide
        arguments = ("plan", "--model", "100m", "--devices", 1, "precision=bf16", batch)
        plan = space.json(*arguments, *settings)
        return plan["compile"], plan["micro_batch"], plan["estimates"]

    compiled = planned()
    uncompiled = planned("compile=false")
    assert compiled[0] and compiled[1] > uncompiled[1]
    vars(gpu).update(lack)
    assert planned() == planned("compile=true") == uncompiled
    assert reason in space.lehr("plan", "--model", "100m", "--devices", 1).err


def test_tensors_may_take_only_the_memory_that_is_free(gpu, monkeypatch):
    shares = []
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", shares.append)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (5 * GIB, 8 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: GIB)  # this process's own
    prepared_device("cuda", False)
    gpu.is_integrated = True
    prepared_device("cuda", False)
    assert shares == [pytest.approx(0.98 * 6 / 8)]


@pytest.mark.parametrize(
    ("environment", "maps_memory", "settings"),
    [
        ({}, True, ["expandable_segments:True"]),
        ({}, False, ["expandable_segments:True", "expandable_segments:False"]),
        ({"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, True, []),
    ],
)
def test_segments_expand_unless_the_user_or_the_card_has_a_say(
    gpu, monkeypatch, environment, maps_memory, settings
):
    found = []
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", found.append)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(hardware, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(hardware, "platform", SimpleNamespace(release=lambda: "6.8.0"))
    monkeypatch.setattr(hardware, "os", SimpleNamespace(environ=environment))
    gpu.is_integrated = True
    gpu.error = None if maps_memory else "CUDA driver error: operation not supported"
    prepared_device("cuda", False)
    assert found == settings


@pytest.mark.parametrize(
    ("capability", "hip", "has_fp8"),
    [
        ((8, 6), None, False),
        ((8, 9), None, True),
        ((9, 0), None, True),
        ((9, 0), "7", False),
        ((9, 4), "7", True),
    ],
)
def test_fp8_goes_by_the_cards_generation(gpu, monkeypatch, capability, hip, has_fp8):
    monkeypatch.setattr(torch.version, "hip", hip)
    gpu.major, gpu.minor = capability
    assert hardware.detect().has_fp8 == has_fp8


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        pytest.param(["model=8b"], "optimizer state alone take", marks=pytest.mark.slow),
        (["model=1b", "micro_batch=16", "recompute=none", "tokens_per_step=65536"], "Lower `micro_batch`"),
        pytest.param(["model=8b", "--devices", 2], "on each device", marks=pytest.mark.slow),
    ],
)
def test_a_plan_warns_of_a_job_that_does_not_fit(space, settings, said):
    arguments = ("plan", "--devices", 1, "--device-type", "rtx4090")
    notices = space.lehr(*arguments, *settings).err
    assert said in notices and "RTX 4090 has 24.7" in notices
    assert said in space.json(*arguments, *settings)["warnings"][0]
    assert not space.lehr(*arguments, "--model", "100m").err


def test_a_step_whose_rows_outgrow_main_memory_is_refused(space, gpu, monkeypatch):
    monkeypatch.setattr(execution, "main_memory", lambda: 8 * GIB)
    space.write(phases=[{"steps": 1, "seq_len": 4096}], tokens_per_step=2**27)
    assert "tokens_per_step: a step's rows need about 8.6 GB" in space.refusal()
    assert "main memory" in space.json("plan", "run.yaml", "device=cuda")["warnings"][0]
    assert space.json("plan", "run.yaml", f"tokens_per_step={2**26}")["warnings"] == []


def test_a_job_that_is_a_little_too_large_costs_a_notice(space, gpu):
    arguments = ("plan", "--model", "100m", "--devices", 1, "micro_batch=32", "recompute=none")
    gpu.total_memory = int(space.json(*arguments)["estimates"]["memory_bytes"] / 1.1)
    assert "may not fit" in space.lehr(*arguments).err
    assert space.json(*arguments)["warnings"] == []
