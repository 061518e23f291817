"""Runs a command as the ranks of a launch.

One server imports torch once for the whole test session, and every rank is a fork of it. So a launch costs
well under a second, and yet a rank that dies takes no other test with it.
"""

import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from lehr.cli import main
from tests.support.workspace import Result

needs_ranks = pytest.mark.skipif(
    sys.platform != "linux" or not dist.is_available(), reason="forks after importing torch.distributed"
)
PRELOADED = [
    "tests.support.ranks",
    "tensorboardX",
    "lehr.training",
    "lehr.distributed.engine",
    "lehr.distributed.processes",
]


def _be_rank(environment, arguments, plant, logs):
    os.environ.update(environment)
    for stream, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(logs / name, os.O_WRONLY | os.O_APPEND), stream)
    torch.set_num_threads(1)
    if plant:
        plant(int(environment["RANK"]))
    sys.exit(main(arguments) if arguments else 0)


class Launch:
    """`plant(rank)` runs first in each process. `nodes` divides them, each node with a cache of its own."""

    def __init__(self, count, *arguments, plant=None, nodes=1):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._logs = Path(f"logs-{self.store.port}").absolute()
        self._logs.mkdir(exist_ok=True)
        for name in ("out", "err"):
            (self._logs / name).write_text("")
        self.processes = []
        for rank in range(count):
            node, local_rank = divmod(rank, count // nodes)
            environment = {"RANK": rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": count}
            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.store.port}
            environment |= {"TORCHELASTIC_USE_AGENT_STORE": True, "GLOO_SOCKET_IFNAME": "lo"}
            environment |= {"LEHR_CACHE": os.environ["LEHR_CACHE"] + f"-{node}" * bool(node)}
            environment = dict(os.environ) | {key: str(value) for key, value in environment.items()}
            details = environment, [str(word) for word in arguments], plant, self._logs
            self.processes.append(context.Process(target=_be_rank, args=details, daemon=True))
            self.processes[-1].start()

    def finish(self, expect=0, seconds=240):
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        self.statuses = [process.exitcode for process in self.processes]
        for process in self.processes:
            process.kill()
        out, err = ((self._logs / name).read_text(encoding="utf-8") for name in ("out", "err"))
        assert self.statuses == (expect if isinstance(expect, list) else [expect] * len(self.statuses)), err[
            -5000:
        ]
        return Result(self.statuses[0], out, err)


def size_of(layout):
    size = 1
    for word in layout.split():
        value = word.partition("=")[2]
        size *= int(value) if value.isdigit() and "stages" not in word else 1
    return size


def train(layout, *arguments, expect=0, **options):
    """`layout` is like "shard=2 tensor=2"."""
    overrides = [f"parallel.{word}" for word in layout.split()]
    return Launch(size_of(layout), "train", "run.yaml", *overrides, *arguments, **options).finish(expect)


def assert_agree(space, left, right, tolerance=1e-4):
    """Every figure of every step, and the final weights."""

    def figures(value):
        if isinstance(value, dict):
            return {key: figures(item) for key, item in value.items()}
        return pytest.approx(value, rel=tolerance) if isinstance(value, float) else value

    for found, expected in zip(space.metrics(left), space.metrics(right), strict=True):
        assert found == figures(expected), (found, expected)
    assert_close(space.weights(left), space.weights(right), rtol=0, atol=20 * tolerance)


def note(rank, **facts):
    Path(f"rank-{rank}.json").write_text(json.dumps(facts))


def notes():
    return [json.loads(path.read_text()) for path in sorted(Path().glob("rank-*.json"))]
