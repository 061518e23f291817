"""lehr at its defaults beside transformers' Trainer at its fastest setting, in one run.

    python benchmarks/training.py RUN              tokens/s and peak memory, in alternating rounds
    python benchmarks/training.py RUN --fp32       the same with both sides in fp32
    python benchmarks/training.py --large          the 99M model at context 2048, on `--rows` rows a step
    python benchmarks/training.py --gpu            the same on a GPU; benchmarks/gpu.py measures more

RUN is a run file with one phase. Without one, the model trains on made-up text.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from contest import Contest, compare_speed
from harness import scratch, synthetic_run


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", nargs="?", type=Path)
    for flag in ("--gpu", "--large", "--fp32"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=15, help="in each round")
    parser.add_argument("--rows", type=int, default=1, help="in a step of --large")
    parser.add_argument("--peer-rate", type=float, default=1e-3, help="its best for bench-5m")
    options = parser.parse_args()
    with scratch() as name:
        folder = Path(name)
        model, vocab_size, batch, phase = (
            ("100m", 32_000, 2048 * (64 if options.gpu else options.rows), {"steps": 20_000, "seq_len": 2048})
            if options.gpu or options.large
            else ("5m", 8192, 4096, {"steps": 300, "seq_len": 256})
        )
        run = options.run or synthetic_run(
            folder, vocab_size, model=model, tokens_per_step=batch, phases=[phase]
        )
        device = "cuda" if options.gpu else "cpu"
        contest = Contest(run, folder, device, options.peer_rate, options.steps)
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


if __name__ == "__main__":
    main()
