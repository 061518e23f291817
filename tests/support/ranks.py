"""Runs a command as the ranks of a launch, each a fork, so that one that dies takes no test with it."""

import json
import math
import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from lehr.cli import main
from lehr.config.mesh import Mesh, Parallel
from tests.support import forks
from tests.support.processes import Result

needs_ranks = pytest.mark.skipif(
    sys.platform != "linux" or not dist.is_available(), reason="forks after importing torch.distributed"
)
AXES = ("replicate", "shard", "tensor", "pipeline", "context", "expert")
WEIGHT_OF_A_NICE_LEVEL = 1.25  # in Linux's scheduler


def _be_rank(arguments, plant, logs):
    with (logs / "out").open("a") as out, (logs / "err").open("a") as err:
        forks.print_to(out.fileno(), err.fileno())
    # Together the ranks weigh as two processes do, so a large launch starves no test that runs beside it.
    os.nice(max(0, round(math.log(int(os.environ["WORLD_SIZE"]) / 2, WEIGHT_OF_A_NICE_LEVEL))))
    torch.set_num_threads(1)
    if plant:
        plant(int(os.environ["RANK"]))
    sys.exit(main(arguments) if arguments else 0)


class Launch:
    """`plant(rank)` runs first in each process. `nodes` divides them, each node with a cache of its own."""

    def __init__(self, count, *arguments, plant=None, nodes=1):
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._logs = Path(f"logs-{self.store.port}").absolute()
        self._logs.mkdir(exist_ok=True)
        for name in ("out", "err"):
            (self._logs / name).write_text("")
        words = [str(word) for word in arguments]
        self.processes = []
        for rank in range(count):
            node, local_rank = divmod(rank, count // nodes)
            environment = os.environ | {
                "RANK": str(rank),
                "LOCAL_RANK": str(local_rank),
                "WORLD_SIZE": str(count),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(self.store.port),
                "TORCHELASTIC_USE_AGENT_STORE": "True",
                "GLOO_SOCKET_IFNAME": "lo",
            }
            if node:
                environment["LEHR_CACHE"] += f"-{node}"
            self.processes.append(forks.fork(_be_rank, words, plant, self._logs, environment=environment))

    def finish(self, expect=0, seconds=600):
        """`expect` is the status of all ranks, or a list with that of each, or None for any."""
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        self.statuses = [process.exitcode for process in self.processes]
        for process in self.processes:
            process.kill()
        out = (self._logs / "out").read_text(encoding="utf-8")
        err = (self._logs / "err").read_text(encoding="utf-8")
        if expect is not None:
            expected = expect if isinstance(expect, list) else [expect] * len(self.statuses)
            assert self.statuses == expected, err[-5000:]
        return Result(self.statuses[0], out, err)


def size_of(layout):
    settings = dict(word.split("=") for word in layout.split())
    return Mesh.of(Parallel(**{axis: int(settings[axis]) for axis in AXES if axis in settings})).size


def overrides_of(layout):
    """`layout` is like "shard=2 tensor=2"."""
    return [f"parallel.{word}" for word in layout.split()]


def train(layout, *arguments, expect=0, **options):
    launch = Launch(size_of(layout), "train", "run.yaml", *overrides_of(layout), *arguments, **options)
    return launch.finish(expect)


def assert_agree(space, left, right, tolerance=1e-4, absolute=1e-12):
    """Every figure of every step, and the final weights. `absolute` is for figures that are near 0."""

    def figures(value):
        if isinstance(value, dict):
            return {key: figures(item) for key, item in value.items()}
        return pytest.approx(value, rel=tolerance, abs=absolute) if isinstance(value, float) else value

    for found, expected in zip(space.metrics(left), space.metrics(right), strict=True):
        assert found == figures(expected), (found, expected)
    assert_close(space.weights(left), space.weights(right), rtol=0, atol=20 * tolerance)


def note(rank, **facts):
    Path(f"rank-{rank}.json").write_text(json.dumps(facts))


def notes():
    return [json.loads(path.read_text()) for path in sorted(Path().glob("rank-*.json"))]
