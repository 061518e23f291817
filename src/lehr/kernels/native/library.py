"""Builds the kernels once for each kind of processor, and calls them.

They include none of torch's headers, so they load at once and outlast its versions.
"""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import platformdirs
import torch
from torch import Tensor

SOURCES = Path(__file__).parent
FLAGS = "-std=c++17 -O3 -shared -fPIC -fopenmp -fno-math-errno -fno-trapping-math -ffp-contract=fast"
PROCESSORS = {"AVX512": "-march=skylake-avx512 -mprefer-vector-width=512", "AVX2": "-march=haswell"}
IS_SUPPORTED = sys.platform == "linux"  # elsewhere a second OpenMP runtime would meet torch's

_is_on = ContextVar("native kernels", default=False)


@contextmanager
def using(is_on: bool = True) -> Iterator[None]:
    token = _is_on.set(is_on)
    try:
        yield
    finally:
        _is_on.reset(token)


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "g++")


def can_build() -> bool:
    return IS_SUPPORTED and any(map(shutil.which, _compiler()[:1]))


def is_in_use() -> bool:
    return _is_on.get()


def takes(*tensors: Tensor) -> bool:
    """Whether the kernels are in use, and these are plain tensors of one type that they know."""
    if torch.compiler.is_compiling() or not _is_on.get():
        return False
    dtype = tensors[0].dtype
    are_alike = all(type(x) is Tensor and x.is_cpu and x.dtype == dtype for x in tensors)
    return are_alike and dtype in (torch.float32, torch.bfloat16)


def call(
    name: str, dtype: torch.dtype, *arguments: int | float | Tensor | None, unit: str = "kernels"
) -> None:
    """`dtype` is the kernel's `T`."""
    getattr(load(dtype, unit), name)(*map(_to_c, arguments))


def _to_c(value: int | float | Tensor | None) -> object:
    if value is None:
        return ctypes.c_void_p()
    if isinstance(value, Tensor):
        assert value.is_contiguous()
        return ctypes.c_void_p(value.data_ptr())
    return ctypes.c_int64(value) if isinstance(value, int) else ctypes.c_float(value)


@cache
def load(dtype: torch.dtype, unit: str = "kernels") -> ctypes.CDLL:
    """`unit` names a .cpp file. Generation has its own, for which training need not wait."""
    capability = torch.backends.cpu.get_cpu_capability()
    command = [*_compiler(), *FLAGS.split(), *PROCESSORS.get(capability, "").split()]
    if dtype == torch.bfloat16:
        command.append("-DBF16")
        if capability == "AVX512" and torch.cpu._is_avx512_bf16_supported():
            command.append("-mavx512bf16")
    sources = [file.read_bytes() for file in sorted(SOURCES.iterdir()) if file.suffix in (".h", ".cpp")]
    key = hashlib.sha256(repr((command, unit, platform.machine(), sources)).encode()).hexdigest()[:24]
    # The user's own folder, and not the cache that a team may share: this is code.
    built = platformdirs.user_cache_path("lehr-kernels", ensure_exists=True) / f"{key}.so"
    if not built.exists():
        with tempfile.TemporaryDirectory(dir=built.parent) as folder:
            fresh = Path(folder, built.name)
            done = subprocess.run([*command, SOURCES / f"{unit}.cpp", "-o", fresh], capture_output=True)
            if done.returncode:
                raise OSError(f"{command[0]} failed: {done.stderr.decode(errors='replace')}")
            fresh.replace(built)
    return ctypes.CDLL(str(built))
