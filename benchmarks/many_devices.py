"""What more devices bring, as far as a CPU can show it.

    python benchmarks/many_devices.py speed [RUN]   two one-thread ranks beside one, in alternating rounds
    python benchmarks/many_devices.py memory        what a rank holds with 4-way sharding, beside one process
    python benchmarks/many_devices.py shares        the busiest rank's part in starting, resuming, exporting
    python benchmarks/many_devices.py trace         one rank of the 8B model on 512 devices, with fake tensors
    python benchmarks/many_devices.py trace-moe     the same of the 30B mixture on 64

RUN is a run file. Without one, the 5M model trains on made-up text.
"""

import argparse
import hashlib
import json
import os
import pkgutil
import shutil
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from harness import launch, read_metrics, scratch, spread, synthetic_run

import lehr
from lehr.hardware import peak_memory
from lehr.optim import Optimizer

WARM_STEPS = 2
BENCH_5M = {"model": "5m", "tokens_per_step": 4096, "phases": [{"steps": 300, "seq_len": 256}]}
SHARED = ["shard=1", "shard=2", "shard=4", "replicate=4"]
TRACED = [
    "{shard: 512}",
    "{replicate: 8, shard: 8, tensor: 4, context: 2}",
    "{shard: 64, tensor: 8}",
]
TRACED_MIXTURES = ["{shard: 64, expert: 8}", "{replicate: 2, shard: 16, tensor: 2, expert: 32}"]


def speed(run: Path, folder: Path, rounds: int, steps: int) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"

    def tokens_per_second(*arguments: object) -> float:
        shutil.rmtree(output := folder / "out", ignore_errors=True)
        launch("lehr", "train", run, "device=cpu", f"output={output}", "--stop-after", steps, *arguments)
        return statistics.median(line["tokens_per_second"] for line in read_metrics(output)[WARM_STEPS:])

    ways = {
        "one rank": (),
        "two, lehr's layout": ("--nproc", 2),
        "two, sharded": ("--nproc", 2, "parallel.shard=2"),
    }
    speeds = [[tokens_per_second(*arguments) for arguments in ways.values()] for _ in range(rounds)]
    for index, name in enumerate(ways):
        ratios = [each[index] / each[0] for each in speeds]
        print(f"{name}: {spread([each[index] for each in speeds], ',.0f')} tokens/s, ratio {spread(ratios)}")


def memory(folder: Path) -> None:
    settings = {"model": "100m", "tokens_per_step": 512, "phases": [{"steps": 2, "seq_len": 128}]}
    run = synthetic_run(
        folder, 32_000, **settings, device="cpu", micro_batch=1, checkpoint={"background": False}
    )
    for optimizer in ("muon", "adamw"):
        found = []
        for count in (1, 4):
            output = folder / f"{optimizer}-{count}"
            words = "rank", run, f"optimizer={optimizer}", f"parallel.shard={count}", f"output={output}"
            launch("torch.distributed.run", "--standalone", f"--nproc-per-node={count}", __file__, *words)
            ranks = [json.loads(path.read_text()) for path in output.glob("rank-*.json")]
            found.append({key: max(rank[key] for rank in ranks) for key in ranks[0]})
        for key in found[0]:
            one, sharded = (each[key] for each in found)
            print(f"{optimizer}, {key}: {sharded / 1e6:,.0f} of {one / 1e6:,.0f} MB, {sharded / one:.1%}")


def rank(path: Path, overrides: list[str]) -> None:
    """One process of `memory`. It counts whole storages, at the moment when all gradients are there."""
    held, step = {}, Optimizer.step

    def counting(self: Optimizer, *arguments: object) -> object:
        tensors = [*trainer.engine.weights().values(), *self.state().values()]
        storages = [t.untyped_storage() for t in (*tensors, *(w.grad for w in self.parameters.values()))]
        held["weights, gradients and optimizer state"] = sum(
            {s.data_ptr(): s.nbytes() for s in storages}.values()
        )
        return step(self, *arguments)

    Optimizer.step = counting
    trainer = lehr.Trainer(lehr.load_run(path, *overrides))
    output = trainer.train().output
    held["peak of the process, with saving and export"] = peak_memory(torch.device("cpu"))
    (output / f"rank-{trainer.team.rank}.json").write_text(json.dumps(held))


def shares(folder: Path, model: str, layouts: list[str]) -> None:
    """No step is trained, so every layout must export the bytes that one process does."""
    os.environ["OMP_NUM_THREADS"] = "1"
    settings = {"model": model, "tokens_per_step": 512, "phases": [{"steps": 2, "seq_len": 128}]}
    settings |= {"skip_steps": "1-2", "export": {"shard_bytes": 50_000_000}, "report": {"sample_tokens": 0}}
    run = synthetic_run(folder, 32_000, **settings, device="cpu", kernels={"cpu": "portable"}, compile=False)
    for layout in layouts:
        output = folder / "out"
        count = layout.partition("=")[2]
        words = "share", run, f"parallel.{layout}", f"output={output}"
        launch("torch.distributed.run", "--standalone", f"--nproc-per-node={count}", __file__, *words)
        ranks = [json.loads(path.read_text()) for path in output.glob("rank-*.json")]
        files = sorted((output / "final").glob("*.safetensors"))
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
        print(f"{layout}, whose export has the SHA-256 {digest:.12}. The most of any rank:")
        for part, figures in ranks[0].items():
            most = {key: max(rank[part][key] for rank in ranks) for key in figures}
            print(f"  {part}: " + ", ".join(f"{value:,.2f} {key}" for key, value in most.items()))
        shutil.rmtree(output)


def share(path: Path, overrides: list[str]) -> None:
    """One process of `shares`. Its CPU time includes the transfers, and the polling while it waits."""
    work: Counter[str] = Counter()
    parts = {}

    def count(place: str, unit: str, amount: Callable[..., int]) -> None:
        def counting(*arguments: object) -> object:
            result = original(*arguments)
            with lock:
                work[unit] += amount(result, *arguments) / 1e6
            return result

        original = replaced(place, counting)

    def measure(place: str, part: str, *units: str) -> None:
        def measuring(*arguments: object, **keywords: object) -> object:
            work.clear()
            started = time.process_time()
            result = original(*arguments, **keywords)
            parts[part] = {unit: work[unit] for unit in units} | {"CPU s": time.process_time() - started}
            return result

        original = replaced(place, measuring)

    lock = threading.Lock()
    run = lehr.load_run(path, *overrides)
    count("lehr.model.initialise._draw", "M values drawn", lambda drawn, *_: drawn.numel())
    count("hashlib.file_digest", "MB hashed", lambda _, file, kind: file.tell())
    count("lehr.checkpoint.shards._bytes_of", "MB written", lambda written, *_: len(written))
    measure("lehr.training.start._fill", "initial weights", "M values drawn")
    lehr.Trainer(run).train(stop_after=1)
    first_launch = dict(parts)
    measure("lehr.training.trainer.resolve_in_team", "resolving a resume", "MB hashed")
    trainer = lehr.Trainer(run)
    measure("lehr.training.trainer.Trainer._export", "final/, read back", "MB written", "MB hashed")
    output = trainer.train().output
    (output / f"rank-{trainer.team.rank}.json").write_text(json.dumps(parts | first_launch))


def replaced(place: str, new: Callable) -> Callable:
    """Returns what was there."""
    original = pkgutil.resolve_name(place)
    owner, _, name = place.rpartition(".")
    setattr(pkgutil.resolve_name(owner), name, new)
    return original


def trace(model: str, devices: int, layout: str) -> None:
    """Of the last rank."""
    import numpy as np
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from torch.utils.flop_counter import FlopCounterMode

    from lehr.cli.outline import outlined
    from lehr.data.batch import Batch
    from lehr.distributed.axes import Groups
    from lehr.distributed.experts import SplitMixture
    from lehr.distributed.placement import MeshPlacement
    from lehr.distributed.team import Team
    from lehr.engine.engine import Engine
    from lehr.engine.setup import Setup
    from lehr.objectives.head import HeadKernels
    from lehr.objectives.next_token import NextToken
    from lehr.plugins import NO_PLUGINS

    dispatch = SplitMixture.dispatch

    def evenly(mixture: SplitMixture, x: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        """Fake counts have no values, so every rank is taken to get as many tokens as any other."""
        sizes = [len(x) // mixture.axis.size] * mixture.axis.size
        with mock.patch.object(FakeTensor, "tolist", lambda _: [sizes, sizes]):
            return dispatch(mixture, x, counts)

    grouped = {
        torch.ops.lehr.grouped_product: lambda x, matrices, *_, **__: 2 * x.numel() * matrices[2],
        torch.ops.lehr.grouped_outer: lambda a, b, *_, **__: 2 * a.numel() * b[1],
    }
    tokens = f"tokens_per_step={4096 * devices}"
    asked = lehr.load_run(None, f"parallel={layout}", tokens, "compile=false", data=".", model=model)
    run, spec, plan, _ = outlined(asked, devices, "h100")
    (phase,) = plan.phases
    started = time.perf_counter()
    setup = Setup.of(replace(run, device="cpu"), spec)
    gpu_head = HeadKernels.of("cuda", setup.execution.dtype, setup.z_loss)
    ids = np.zeros((run.mesh.own_rows(phase.rows_per_step), phase.seq_len), np.int64)
    dist.init_process_group(
        "fake", timeout=timedelta(seconds=60), store=FakeStore(), rank=devices - 1, world_size=devices
    )
    with FakeTensorMode(allow_non_fake_inputs=True):
        with (
            # A mesh reads its ranks.
            mock.patch.object(Groups, "for_sharding", unset_fake_temporarily()(Groups.for_sharding)),
            mock.patch("weakref.getweakrefs", lambda _: []),  # the mode's own would stop `to_empty`
            mock.patch.object(HeadKernels, "of", return_value=gpu_head),
        ):
            engine = Engine(setup, MeshPlacement(setup, NO_PLUGINS, Team()))
        built = time.perf_counter()
        with (
            FlopCounterMode(display=False, custom_mapping=grouped) as flops,
            mock.patch.object(SplitMixture, "dispatch", evenly),
        ):
            totals = engine.accumulate(Batch(ids, ids, None), phase.tokens_per_step, NextToken(), number=1)
            engine.update(totals, 1e-3, number=1)
    held = sum(weight.numel() for weight in engine.weights().values())
    print(
        f"{layout}: {held:,} of {spec.parameter_count:,} weights, built in {built - started:.1f} s; "
        f"{flops.get_total_flops() / 1e12:.0f} TFLOP traced in {time.perf_counter() - built:.1f} s; "
        f"{peak_memory(torch.device('cpu')) / 1e6:,.0f} MB of real memory"
    )
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory", "shares", "trace", "trace-moe", "rank", "share"])
    parser.add_argument("run", nargs="?", type=Path)
    parser.add_argument("overrides", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--model", default="100m", help="for `shares`")
    parser.add_argument("--layouts", nargs="+", default=SHARED, help="for `shares`, each of one axis")
    arguments = parser.parse_args()
    with scratch() as name:
        folder = Path(name)
        if arguments.what == "speed":
            speed(
                arguments.run or synthetic_run(folder, 8192, **BENCH_5M),
                folder,
                arguments.rounds,
                arguments.steps,
            )
        elif arguments.what == "memory":
            memory(folder)
        elif arguments.what == "shares":
            shares(folder, arguments.model, arguments.layouts)
        elif arguments.what == "share":
            share(arguments.run, arguments.overrides)
        elif arguments.what == "rank":
            rank(arguments.run, arguments.overrides)
        elif arguments.what == "trace":
            for layout in TRACED:
                trace("8b", 512, layout)
        else:
            for layout in TRACED_MIXTURES:
                trace("moe-30b", 64, layout)


if __name__ == "__main__":
    main()
