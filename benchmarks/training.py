"""lehr at its defaults beside transformers' Trainer at its fastest setting, in one run.

    python benchmarks/training.py RUN              tokens/s and peak memory, in alternating rounds
    python benchmarks/training.py RUN --fp32       the same with both sides in fp32
    python benchmarks/training.py RUN --to-loss    also the time to the peer's held-out loss
    python benchmarks/training.py --large          the 99M model at context 2048, on `--rows` rows a step
    python benchmarks/training.py --gpu            the same on a GPU; benchmarks/gpu.py measures more

RUN is a run file with one phase. Without one, the model trains on made-up text.
"""

import argparse
import math
from functools import partial
from pathlib import Path

import torch
from contest import Contest, compare_speed
from harness import scratch, synthetic_run

Points = list[tuple[int, float, float]]  # steps, seconds and held-out loss


def compare_time_to_loss(
    contest: Contest, setting: dict[str, int], known_loss: float, plot: Path | None
) -> None:
    """Whole commands with warm caches. lehr's run is lengthened until it is as good as the peer's."""
    full, points = contest.phase.steps, {"lehr": Points(), "Trainer": Points()}

    def measure(side: str, steps: int) -> float:
        is_ours = side == "lehr"
        done = contest.lehr(f"phases.0.steps={steps}") if is_ours else contest.peer(setting, steps, steps)
        loss = contest.held_out_loss((contest.output if is_ours else contest.folder) / "final")
        points[side].append((steps, done.seconds, loss))
        share = f"{done.seconds / points['Trainer'][0][1]:.3f} of the peer's full run"
        print(f"{side}, {steps} steps: loss {loss:.4f} in {done.seconds:.1f} s, {share}", flush=True)
        return loss

    target = min(known_loss, measure("Trainer", full))
    for steps in range(full // 6, full, max(1, full // 50)):
        if measure("lehr", steps) <= target:
            break
    measure("lehr", full)
    if plot:
        for side, steps in (("lehr", full // 2), ("Trainer", full // 2), ("Trainer", full // 4)):
            measure(side, steps)
        draw(points, plot)


def draw(points: dict[str, Points], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 3.8), layout="constrained")
    axes = figure.subplots()
    for side, own in points.items():
        steps, seconds, losses = zip(*sorted(own), strict=True)
        axes.plot(seconds, losses, "o-", label=side, markersize=4)
        for end in (0, -1):
            axes.annotate(
                f"{steps[end]} steps", (seconds[end], losses[end]), (5, 4), textcoords="offset points"
            )
    axes.set(xlabel="seconds for the whole command; each point is a run of its own", ylabel="held-out loss")
    axes.margins(0.12)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", nargs="?", type=Path)
    for flag in ("--gpu", "--large", "--fp32", "--to-loss"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--plot", type=Path, help="a picture of loss against time; needs matplotlib")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=15, help="in each round")
    parser.add_argument("--rows", type=int, default=1, help="in a step of --large")
    parser.add_argument("--peer-rate", type=float, default=1e-3, help="its best for bench-5m")
    parser.add_argument("--known-loss", type=float, default=math.inf, help="the peer's best in other runs")
    options = parser.parse_args()
    with scratch() as name:
        folder, to_loss = Path(name), options.to_loss or options.plot
        model, vocab_size, batch, phase = (
            ("100m", 32_000, 2048 * (64 if options.gpu else options.rows), {"steps": 20_000, "seq_len": 2048})
            if options.gpu or options.large
            else ("5m", 8192, 4096, {"steps": 300, "seq_len": 256})
        )
        run = options.run or synthetic_run(
            folder, vocab_size, model=model, tokens_per_step=batch, phases=[phase]
        )
        device = "cuda" if options.gpu else "cpu"
        contest = Contest(run, folder, device, options.peer_rate, None if to_loss else options.steps)
        job = contest.job
        print(f"{job.spec.parameter_count:,} parameters on {job.hardware.name}, torch {torch.__version__}")
        print(f"lehr: {job.run.precision}, compile {job.run.compile}, micro-batch {job.run.micro_batch}")
        sizes = sorted({1, options.rows}) if options.large else None
        setting = contest.fastest_peer(options.steps, may_narrow=not options.fp32, sizes=sizes)
        variants = {"lehr": partial(contest.lehr, *["precision=fp32"] * options.fp32)}
        if not options.gpu and not options.large:
            variants["lehr with no compiler"] = partial(variants["lehr"], env={"CXX": "no-such-compiler"})
        if options.rounds:
            compare_speed(contest, setting, options.steps, options.rounds, variants)
        if to_loss:
            compare_time_to_loss(contest, setting, options.known_loss, options.plot)


if __name__ == "__main__":
    main()
