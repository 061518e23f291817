import os

import pytest
import torch

from lehr import hardware
from tests.support.workspace import Workspace

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def surroundings(tmp_path, monkeypatch):
    """Every test has its own folder and cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LEHR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # in child processes too: bits depend on the thread count
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def space(tmp_path, capsys):
    return Workspace(tmp_path, capsys)


@pytest.fixture
def bf16_cpu(monkeypatch):
    """Takes the bf16 path on any CPU. Where torch has to emulate it, it is slow and just as right."""
    monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: True)
