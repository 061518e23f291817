"""What a device offers. Speeds are estimates from its kind, not timings, so choices repeat exactly."""

import ctypes
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from lehr.errors import Failure, Refusal

# Dense bf16 TFLOP/s from the makers' data sheets. The first match counts.
_GPU_PEAKS = {
    "B200": 2250,
    "H100 PCIe": 756,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "MI300X": 1307,
    "RTX 5090": 209,
    "RTX 4090": 165,
    "RTX 3090": 71,
}
_USUAL_GPU_PEAK = 60
_GPU_UTILISATION = 0.3
_GFLOPS_PER_CORE = 45  # in a whole fp32 training step with AVX2
_MPS_FLOPS = 1e12


@dataclass(frozen=True)
class Hardware:
    device: str
    name: str
    memory: int  # in bytes
    has_bf16: bool  # can compute in it
    prefers_bf16: bool  # and is faster for it
    fp32_flops: float  # sustained in training
    bf16_flops: float
    peak_flops: float | None = None  # in bf16, where the device is known

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]

    def flops(self, precision: str | None = None) -> float:
        bf16 = self.prefers_bf16 if precision is None else precision == "bf16"
        return self.bf16_flops if bf16 else self.fp32_flops


def detect(device: str | None = None) -> Hardware:
    """The named device, or else the fastest one."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0  # a driver may be too old
    has_mps = torch.backends.mps.is_available()
    device = device or ("cuda" if gpus else "mps" if has_mps else "cpu")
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
        memory, has_bf16 = torch.mps.recommended_max_memory(), torch.backends.mps.is_macos_or_newer(14, 0)
        return Hardware(device, "Apple GPU", memory, has_bf16, False, _MPS_FLOPS, _MPS_FLOPS)
    threads, bf16 = torch.get_num_threads(), cpu_has_bf16()
    flops = _GFLOPS_PER_CORE * 1e9 * threads**0.85  # small models use many cores less well
    name = f"CPU ({platform.machine()}, {threads} thread{'s' * (threads > 1)})"
    return Hardware(device, name, psutil.virtual_memory().total, bf16, bf16, flops, 2 * flops)


def cpu_has_bf16() -> bool:
    """In its instructions. Emulated, bf16 is many times slower than fp32."""
    if not torch.backends.mkldnn.is_available() or not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return False
    return platform.machine().lower() in ("aarch64", "arm64") or torch.cpu._is_avx512_bf16_supported()


def _gpu(device: str) -> Hardware:
    properties = torch.cuda.get_device_properties(device)
    bf16 = torch.version.hip is not None or properties.major >= 8
    peaks = (peak for name, peak in _GPU_PEAKS.items() if re.search(rf"{name}\b", properties.name))
    known = next((peak * 1e12 for peak in peaks), None)
    flops = _GPU_UTILISATION * (known or _USUAL_GPU_PEAK * 1e12)
    return Hardware(device, properties.name, properties.total_memory, bf16, bf16, flops / 5, flops, known)


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and every step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 2**25)
        mallopt(trim_threshold, 2**30)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an error of its own."""
    said = re.search("out of memory|can't allocate memory|not enough memory", str(error))
    return isinstance(error, torch.OutOfMemoryError) or (isinstance(error, RuntimeError) and bool(said))


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise Failure(
            "The device ran out of memory. Run the same command with a lower `micro_batch`, which changes "
            "the speed and not the result. If one row is too much, the model or `seq_len` is too large."
        ) from None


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
