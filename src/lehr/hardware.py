"""What a device offers. Speeds are estimates from its kind, not timings, so choices repeat exactly."""

import ctypes
import logging
import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from lehr.errors import Refusal, suggest

log = logging.getLogger(__name__)


class DataSheet(NamedTuple):
    teraflops: int  # dense, in 16 bits
    memory_gib: int
    link_gb_per_second: int  # to a neighbour
    reported: str  # a pattern for the driver's whole name after the maker's
    has_bf16: bool = True
    has_fp8: bool = True


# As the makers give them. A laptop's chip, a slice and any other variant has other figures, and is unknown.
# A plan takes the 3060 with 12 GB, the 3080 with 10, and the 4060 Ti and 5060 Ti with 16.
GPUS = {
    "B200": DataSheet(2250, 179, 900, "B200"),
    "H100": DataSheet(989, 79, 450, r"H100( \d+GB HBM3)?"),
    "H100 PCIe": DataSheet(756, 79, 64, "H100 PCIe"),
    "H100 NVL": DataSheet(835, 93, 64, "H100 NVL"),
    "H200": DataSheet(989, 140, 450, r"H200|GH200 \d+GB?( HBM3e)?"),
    "H200 NVL": DataSheet(835, 140, 64, "H200 NVL"),
    "A100": DataSheet(312, 79, 300, r"A100-SXM4-\d+GB", has_fp8=False),
    "A100 PCIe": DataSheet(312, 79, 32, r"A100( \d+GB PCIe|-PCIE-\d+GB)", has_fp8=False),
    "L40S": DataSheet(362, 45, 32, "L40S"),
    "MI300X": DataSheet(1307, 191, 448, "Instinct MI300X( OAM| VF)?"),
    "RTX 5090": DataSheet(209, 31, 64, "GeForce RTX 5090"),
    "RTX 4090": DataSheet(165, 23, 32, "GeForce RTX 4090"),
    "RTX 3090": DataSheet(71, 23, 32, "GeForce RTX 3090", has_fp8=False),
    "RTX 5080": DataSheet(113, 15, 64, "GeForce RTX 5080"),
    "RTX 5070": DataSheet(62, 11, 64, "GeForce RTX 5070"),
    "RTX 5060 Ti": DataSheet(47, 15, 32, "GeForce RTX 5060 Ti"),
    "RTX 4080": DataSheet(97, 15, 32, "GeForce RTX 4080"),
    "RTX 4070": DataSheet(58, 11, 32, "GeForce RTX 4070"),
    "RTX 4060 Ti": DataSheet(44, 15, 16, "GeForce RTX 4060 Ti"),
    "RTX 4060": DataSheet(30, 7, 16, "GeForce RTX 4060"),
    "RTX 3080": DataSheet(60, 9, 32, "GeForce RTX 3080", has_fp8=False),
    "RTX 3060": DataSheet(25, 11, 32, "GeForce RTX 3060", has_fp8=False),
    "L4": DataSheet(121, 22, 32, "L4"),
    "T4": DataSheet(65, 14, 16, "(Tesla )?T4", has_bf16=False, has_fp8=False),
}
GPUS_PER_NODE = 8
_USUAL_LINK = 16e9
_CPU_LINK = 1.5e9
_USUAL_GPU_PEAK = 60
_GPU_UTILISATION = 0.3
_GFLOPS_PER_CORE = 45  # in a whole fp32 training step with AVX2
_CORE_SCALING = 0.85  # small models use many cores less well
_MPS_FLOPS = 1e12
_ROCM_WITH_FP8 = ((9, 4), (9, 5))  # the MI300 and the MI350
_LARGE_BLOCK = 2**25  # bytes that the allocator cannot serve from what the trials have left


@dataclass(frozen=True)
class Hardware:
    device: str
    name: str
    memory: int  # in bytes
    has_bf16: bool  # can compute in it
    prefers_bf16: bool  # and is faster for it
    fp32_flops: float  # sustained in training
    bf16_flops: float
    peak_flops: float | None = None  # in 16 bits, where the device is known
    count: int = 1  # of such devices
    per_node: int = 1
    link: float = _USUAL_LINK  # bytes a second that one can send to another of its node
    alone: float = 1.0  # how much faster one would be with the node to itself
    compiler_lack: str | None = None  # why torch.compile cannot work on it, where that is plain to see
    prefers_fp16: bool = False  # it has tensor cores for that, and none for bf16
    has_fp8: bool = False
    is_here: bool = True  # else it is only planned for

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]

    def flops(self, precision: str | None = None) -> float:
        has_fast_fp16 = self.prefers_fp16 or (self.kind == "cuda" and self.prefers_bf16)
        is_fast = {None: self.prefers_bf16 or self.prefers_fp16, "bf16": True, "fp16": has_fast_fp16}
        is_fast["fp8"] = self.has_fp8  # what it gains beyond bf16 depends on the model
        return self.bf16_flops if is_fast.get(precision) else self.fp32_flops


def detect(device: str | None = None) -> Hardware:
    """The named device, or else the fastest one."""
    gpus = gpu_count()
    has_mps = torch.backends.mps.is_available()
    if not device and gpus and (lack := lack_of_kernels("cuda")):
        log.warning(f"{lack} Until then, lehr uses the CPU.")
        device = "cpu"
    elif not device and gpus:
        device = "cuda"
    elif not device:
        device = "mps" if has_mps else "cpu"
    kind, _, index = device.partition(":")
    if (kind == "cuda" and int(index or 0) >= gpus) or (kind == "mps" and not has_mps):
        raise Refusal(
            f"torch {torch.__version__} finds no `{device}` here. "
            "Install a torch that is built for it, or use `device=auto`.",
            "device",
        )
    if kind == "cuda":
        return _gpu(device)
    if kind == "mps":
        memory = torch.mps.recommended_max_memory()
        has_bf16 = torch.backends.mps.is_macos_or_newer(14, 0)
        return Hardware(device, "Apple GPU", memory, has_bf16, False, _MPS_FLOPS, _MPS_FLOPS)
    threads = torch.get_num_threads()
    bf16 = cpu_has_bf16()
    flops = _GFLOPS_PER_CORE * 1e9 * threads**_CORE_SCALING
    noun = "threads" if threads > 1 else "thread"
    name = f"CPU ({platform.machine()}, {threads} {noun})"
    return Hardware(device, name, psutil.virtual_memory().total, bf16, bf16, flops, 2 * flops, link=_CPU_LINK)


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0  # a driver may be too old


def lack_of_kernels(device: str | torch.device) -> str | None:
    """torch calls a GPU available even if its wheel has no code for it."""
    try:
        torch.ones(1, device=device).item()
    except Exception as error:  # a GPU that is only full or busy can still be planned for
        if re.search("no kernel image|invalid device function", str(error)):
            properties = torch.cuda.get_device_properties(device)
            problem = f"torch {torch.__version__} has no kernels for the {properties.name}."
            return f"{problem} {_wheel_for(properties)}"
    return None


def _wheel_for(properties: Any) -> str:
    if torch.version.hip:
        return f"Install a ROCm build that has {properties.gcnArchName.partition(':')[0]}."
    capability = (properties.major, properties.minor)
    if not (5, 0) <= capability <= (12, 1):
        return f"Install a build that has sm_{properties.major}{properties.minor}."
    build = "cu126" if capability < (7, 5) else "cu130"
    version = torch.__version__.partition("+")[0]
    index = f"https://download.pytorch.org/whl/{build}"
    return f"Install one that has: `pip install torch=={version}+{build} --index-url {index}`."


def core_count() -> int:
    """Those that this process may run on."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def detect_several(device: str | None, count: int, per_node: int) -> Hardware:
    """One device for each process. Processes on a CPU share its cores and memory."""
    if count == 1:
        return detect(device)
    if device == "mps" or ":" in (device or ""):
        way_out = "Use `device=cpu`, or `device=cuda` with CUDA_VISIBLE_DEVICES to choose GPUs."
        raise Refusal(f"`{device}` is one device, and there are {count} processes. {way_out}", "device")
    one = replace(detect(device or ("cuda" if gpu_count() else "cpu")), count=count, per_node=per_node)
    if one.kind == "cpu":
        alone = (core_count() / torch.get_num_threads()) ** _CORE_SCALING if per_node > 1 else 1.0
        return replace(one, memory=one.memory // per_node, alone=max(1.0, alone))
    if per_node > gpu_count():
        problem = f"this node has {gpu_count()} GPUs for {per_node} processes."
        raise Refusal(f"{problem} Start one for each GPU, or use `device=cpu`.", "device")
    return one


def named_gpus(name: str, count: int) -> Hardware:
    """For a plan. They need not be here."""
    known = {re.sub(r"\W", "", key).lower(): key for key in GPUS}
    found = known.get(re.sub(r"[\W_]|nvidia|amd", "", name.lower()))
    if not found:
        raise Refusal(f"lehr has no figures for a device `{name}`. {suggest(name, known)}")
    sheet = GPUS[found]
    gpu = _described("cuda", found, sheet.memory_gib << 30, sheet.has_bf16, sheet)
    per_node = min(count, GPUS_PER_NODE)
    gpu = replace(gpu, prefers_fp16=not sheet.has_bf16, has_fp8=sheet.has_fp8)
    return replace(gpu, count=count, per_node=per_node, is_here=False)


def cpu_has_bf16() -> bool:
    """In its instructions. Emulated, bf16 is many times slower than fp32."""
    if not torch.backends.mkldnn.is_available() or not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return False
    return platform.machine().lower() in ("aarch64", "arm64") or torch.cpu._is_avx512_bf16_supported()


def _gpu(device: str) -> Hardware:
    if lack := lack_of_kernels(device):
        raise Refusal(f"{lack} Or use `device=cpu`.", "device")
    properties = torch.cuda.get_device_properties(device)
    bf16 = torch.version.hip is not None or properties.major >= 8
    model = re.sub("^(NVIDIA|AMD) ", "", properties.name)
    sheet = next((sheet for sheet in GPUS.values() if re.fullmatch(sheet.reported, model)), None)
    gpu = _described(device, properties.name, properties.total_memory, bf16, sheet)
    has_tensor_cores = properties.major >= 7 and not re.search(r"GTX|MX\d|\bT\d{3}", model)  # small Turings
    fp16 = has_tensor_cores and not bf16
    capability = (properties.major, properties.minor)
    fp8 = capability in _ROCM_WITH_FP8 if torch.version.hip else capability >= (8, 9)
    return replace(gpu, compiler_lack=_compiler_lack(properties.major), prefers_fp16=fp16, has_fp8=fp8)


def _compiler_lack(generation: int) -> str | None:
    if not find_spec("triton"):
        return "it needs the package triton" + ("-windows" if sys.platform == "win32" else "")
    if generation < 7:
        return "this GPU is too old for Triton"
    # triton-windows brings its own.
    if sys.platform != "win32" and not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
        return "Triton needs gcc or clang"
    return None


def _described(device: str, name: str, memory: int, bf16: bool, sheet: DataSheet | None) -> Hardware:
    peak = sheet.teraflops * 1e12 if sheet else None
    link = sheet.link_gb_per_second * 1e9 if sheet else _USUAL_LINK
    flops = _GPU_UTILISATION * (peak or _USUAL_GPU_PEAK * 1e12)
    return Hardware(device, name, memory, bf16, bf16, flops / 5, flops, peak, link=link)


@contextmanager
def using_tf32(is_on: bool = True) -> Iterator[None]:
    """For a GPU's products in fp32. torch fails if its two switches disagree; the older sets both."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    if (before == "tf32") == is_on:
        yield
        return
    matmul.allow_tf32 = is_on
    try:
        yield
    finally:
        matmul.allow_tf32 = not is_on
        matmul.fp32_precision = before


def expand_segments(device: torch.device) -> None:
    """Lets CUDA's allocator grow its blocks, so that tensors of changing sizes leave no gaps between them."""
    is_set = any(name in os.environ for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))
    if is_set or not torch.version.cuda or sys.platform != "linux" or "microsoft" in platform.release():
        return
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        torch.ones(_LARGE_BLOCK, dtype=torch.uint8, device=device)
    except RuntimeError:  # a virtual GPU may have no way to map memory
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")


def keep_freed_memory(largest_block: int = 2**25) -> None:
    """glibc hands large blocks back to the kernel, and every step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold = -1
        mmap_threshold = -3
        most_arenas = -8
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, largest_block)
        mallopt(trim_threshold, 2**30)
        mallopt(most_arenas, 1)  # a thread's own is handed back whenever it is empty


def keep_few_cpu_kernels() -> None:
    """oneDNN keeps a megabyte for each of 1,024 shapes, and an expert's rows differ at every step.

    Both variables are read at the process's first product in oneDNN.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")


def release_freed_memory() -> None:
    """Before work with blocks so large that they would come on top of what the steps have freed."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an error of its own."""
    said = re.search("out of memory|can't allocate memory|not enough memory", str(error))
    if isinstance(error, torch.OutOfMemoryError) or (isinstance(error, RuntimeError) and bool(said)):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)  # a pipeline wraps its errors


def peak_memory(device: torch.device) -> int:
    """In bytes: a GPU's since the last call, and otherwise the process's since it began."""
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        return peak
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's getrusage also counts the parent that this process was forked from. Sandboxes may lack the line.
    own = re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())
    return 1024 * (int(own[1]) if own else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
