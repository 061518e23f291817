"""lehr at its defaults beside transformers' Trainer at its fastest setting, in one run.

    python benchmarks/training.py RUN              tokens/s and peak memory, in alternating rounds
    python benchmarks/training.py RUN --to-loss    also the time to the peer's held-out loss
    python benchmarks/training.py --gpu            the 99M model at context 2048; needs no data

RUN is a run file with one phase. Without one, the 5M model (or with --gpu the 99M) trains on made-up text.
"""

import argparse
import json
import math
import shutil
import statistics
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import torch
from harness import launch, read_metrics, scratch, spread, synthetic_run
from transformers import AutoModelForCausalLM

import lehr
from lehr.data.batches import evaluation_batches
from lehr.interop.hf_config import to_config
from lehr.resolve.resolver import resolve

WARM_STEPS = 3  # left out of the speed on both sides
SCORED_ROWS = 128


@dataclass(frozen=True)
class Measured:
    tokens_per_second: float
    peak_bytes: int
    seconds: float  # of the whole command


class Contest:
    def __init__(
        self, run: Path, folder: Path, device: str, peer_rate: float, rows_for_steps: int | None
    ) -> None:
        self.run, self.folder, self.device, self.peer_rate = run, folder, device, peer_rate
        self.output = folder / "lehr"
        self.job = job = resolve(lehr.load_run(run, f"device={device}", output=str(self.output)), "read")
        (self.phase,) = job.plan.phases
        batches = job.corpus.batches(job.run, job.plan)
        rows = [batches[step].input_ids for step in range(1, (rows_for_steps or job.plan.steps) + 1)]
        np.save(folder / "rows.npy", np.concatenate(rows))
        (folder / "config.json").write_text(json.dumps(to_config(job.spec, self.phase.seq_len)))

    def lehr(self, *arguments: object) -> Measured:
        shutil.rmtree(self.output, ignore_errors=True)
        done = launch("lehr", "train", self.run, f"device={self.device}", f"output={self.output}", *arguments)
        speeds = [line["tokens_per_second"] for line in read_metrics(self.output)[WARM_STEPS:]]
        own_peak = max(json.loads((self.output / "status.json").read_text())["peak_memory"].values())
        return Measured(
            statistics.median(speeds), done.peak_bytes if self.device == "cpu" else own_peak, done.seconds
        )

    def peer(self, setting: dict[str, int], stop_after: int) -> Measured:
        options = setting | {
            "steps": self.phase.steps,
            "stop-after": stop_after,
            "rows": self.phase.rows_per_step,
        }
        options |= {"rate": self.peer_rate, "device": self.device}
        done = launch("peer", self.folder, *(f"--{name}={value}" for name, value in options.items()))
        result = json.loads(done.output.splitlines()[-1])
        speed = self.phase.tokens_per_step / statistics.median(result["step_seconds"][WARM_STEPS - 1 :])
        return Measured(speed, result["device_peak"] or done.peak_bytes, done.seconds)

    def fastest_peer(self, steps: int, compilations: tuple[int, ...] = (0, 1)) -> dict[str, int]:
        """Emulated bf16 is not tried, as it is a hundred times slower; nor is fp32 on a GPU that has bf16."""
        rows, has_bf16 = self.phase.rows_per_step, self.job.hardware.has_bf16
        on_cpu = self.device == "cpu"
        precisions = {0, int(has_bf16)} if on_cpu else {int(has_bf16)}
        sizes = [rows] if on_cpu else [size for size in (8, 16, 32) if rows % size == 0] or [rows]
        speeds = []
        for compiled, bf16, size in product(compilations, precisions, sizes):
            setting = {"compile": compiled, "bf16": bf16, "micro-batch": size}
            try:
                speeds.append((self.peer(setting, steps).tokens_per_second, setting))
                print(f"peer {setting}: {speeds[-1][0]:,.0f} tokens/s", flush=True)
            except RuntimeError as error:  # out of memory, or no compiler
                print(f"peer {setting} failed: {str(error).strip().splitlines()[-1]}", flush=True)
        return max(speeds, key=lambda pair: pair[0])[1]

    @torch.no_grad()
    def held_out_loss(self, model_folder: Path) -> float:
        """One function for both sides: transformers scores the exported model."""
        model, seq_len = (
            AutoModelForCausalLM.from_pretrained(model_folder).to(self.device),
            self.phase.seq_len,
        )
        selection = self.job.corpus.held_out(self.job.run)[0].selection
        nats = targets = 0
        for batch in evaluation_batches(selection, seq_len, SCORED_ROWS * seq_len, 8, isolate=False):
            ids, labels = (
                torch.from_numpy(array).to(self.device) for array in (batch.input_ids, batch.labels)
            )
            logits = model(ids).logits.flatten(0, 1)
            nats += torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum").item()
            targets += batch.supervised
        return nats / targets


def compare_speed(contest: Contest, setting: dict[str, int], steps: int, rounds: int) -> None:
    pairs = []
    for number in range(1, rounds + 1):
        ours, theirs = contest.lehr("--stop-after", steps), contest.peer(setting, steps)
        pairs.append((ours, theirs))
        print(
            f"round {number}: lehr {ours.tokens_per_second:,.0f}, peer {theirs.tokens_per_second:,.0f}",
            flush=True,
        )
    flops, peak = contest.job.spec.flops_per_token(contest.phase.seq_len), contest.job.hardware.peak_flops
    for name, side in zip(("lehr", "peer"), zip(*pairs, strict=True), strict=True):
        speeds, megabytes = [one.tokens_per_second for one in side], [one.peak_bytes / 1e6 for one in side]
        rate = statistics.median(speeds) * flops
        use = f"MFU {rate / peak:.1%}" if peak else f"{rate / 1e9:,.0f} GFLOP/s"
        print(f"{name}: {spread(speeds, ',.0f')} tokens/s, {use}, peak {spread(megabytes, ',.0f')} MB")
    print(
        "speed ratio", spread([ours.tokens_per_second / theirs.tokens_per_second for ours, theirs in pairs])
    )
    print("memory ratio", spread([ours.peak_bytes / theirs.peak_bytes for ours, theirs in pairs]), flush=True)


def compare_time_to_loss(contest: Contest, setting: dict[str, int], known_loss: float) -> None:
    """Whole commands with warm caches. lehr's run is lengthened until it is as good as the peer's."""
    full = contest.phase.steps
    theirs, target = contest.peer(setting, full), contest.held_out_loss(contest.folder / "final")
    print(
        f"peer, {full} steps: loss {target:.4f} in {theirs.seconds:.0f} s, {theirs.peak_bytes / 1e6:,.0f} MB"
    )
    reached = False
    for steps in [*range(full // 5, full, max(1, full // 50)), full]:
        if reached and steps < full:
            continue
        ours, loss = contest.lehr(f"phases.0.steps={steps}"), contest.held_out_loss(contest.output / "final")
        memory = f"{ours.peak_bytes / 1e6:,.0f} MB"
        share = f"{ours.seconds / theirs.seconds:.3f} of the peer's time"
        print(
            f"lehr, {steps} steps: loss {loss:.4f} in {ours.seconds:.0f} s ({share}), {memory}",
            flush=True,
        )
        reached = loss <= min(target, known_loss)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", nargs="?", type=Path)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--to-loss", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=15, help="in each round")
    parser.add_argument("--peer-rate", type=float, default=1e-3, help="its best for bench-5m")
    parser.add_argument("--known-loss", type=float, default=math.inf, help="the peer's best in other runs")
    options = parser.parse_args()
    with scratch() as name:
        folder = Path(name)
        model, vocab_size, batch, phase = (
            ("100m", 32_000, 131_072, {"steps": 20_000, "seq_len": 2048})
            if options.gpu
            else ("5m", 8192, 4096, {"steps": 300, "seq_len": 256})
        )
        run = options.run or synthetic_run(
            folder, vocab_size, model=model, tokens_per_step=batch, phases=[phase]
        )
        device = "cuda" if options.gpu else "cpu"
        contest = Contest(run, folder, device, options.peer_rate, None if options.to_loss else options.steps)
        job = contest.job
        print(f"{job.spec.parameter_count:,} parameters on {job.hardware.name}, torch {torch.__version__}")
        print(f"lehr: {job.run.precision}, compile {job.run.compile}, {job.run.micro_batch} rows a pass")
        setting = contest.fastest_peer(options.steps)
        if options.rounds:
            compare_speed(contest, setting, options.steps, options.rounds)
        if options.to_loss:
            compare_time_to_loss(contest, setting, options.known_loss)


if __name__ == "__main__":
    main()
