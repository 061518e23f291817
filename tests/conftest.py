import atexit
import gc
import multiprocessing
import os
from unittest import mock

import pytest
import torch

from lehr import hardware
from tests.support import forks
from tests.support.files import stop_waiting_for_the_disk
from tests.support.workspace import Workspace

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # for child processes: bits depend on the thread count
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # a child's idle threads would spin on the other worker's core
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool of compilers costs more than tiny graphs do
stop_waiting_for_the_disk()


def pytest_collection_finish():
    forks.session_environment.update(os.environ)
    gc.freeze()  # else every full collection goes through all of torch and transformers
    atexit.register(gc.unfreeze)  # else Triton reports its objects as leaked


@pytest.fixture(autouse=True)
def surroundings(tmp_path, monkeypatch):
    """Every test has its own folder and cache, and leaves no variable and no fork to the next."""
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with mock.patch.dict(os.environ, LEHR_CACHE=str(tmp_path / "cache")):
        yield
        monkeypatch.undo()
    for process in multiprocessing.active_children():
        process.kill()


@pytest.fixture
def space(tmp_path, capsys):
    return Workspace(tmp_path, capsys)


@pytest.fixture
def bf16_cpu(monkeypatch):
    """Takes the bf16 path on any CPU. Where torch has to emulate it, it is slow and just as right."""
    monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: True)


@pytest.fixture
def graphs(monkeypatch):
    """Counts what `torch.compile` traces, and runs it without a code generator."""
    from torch._dynamo.testing import CompileCounterWithBackend
    from torch.nn.attention import flex_attention

    counter = CompileCounterWithBackend("aot_eager")
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *given, **how: compile(*given, **how | {"backend": counter}))
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)  # it refuses a CPU's gradients
    torch.compiler.reset()
    yield counter
    torch.compiler.reset()
