"""A small Mamba beside transformers' MambaForCausalLM under its Trainer, and lehr's cost by row length.

    python benchmarks/mamba.py

The model has width 128, 4 layers and 8,192 tokens, and trains on a CPU in fp32 on 4 made-up rows a step.
"""

import argparse
from pathlib import Path

import torch
from contest import Contest, compare_speed
from harness import scratch, synthetic_run

MODEL = {"mixer": "mamba", "hidden_size": 128, "layers": 4, "ffn_size": 0}
ROWS, LENGTHS = 4, (256, 512, 1024, 2048, 4096)


def compare_lengths(contest: Contest, steps: int) -> None:
    """All rows are in flight at once, so that memory grows as a step does. Two sweeps; the faster counts."""

    def measure(length: int):
        sizes = (f"phases.0.seq_len={length}", f"tokens_per_step={ROWS * length}", f"micro_batch={ROWS}")
        return contest.lehr("--stop-after", steps, *sizes)

    sweeps = [[measure(length) for length in LENGTHS] for _ in range(2)]
    shortest = None
    for length, *rounds in zip(LENGTHS, *sweeps, strict=True):
        best = max(rounds, key=lambda one: one.tokens_per_second)
        shortest = shortest or best
        line = (
            f"length {length}: {1e6 / best.tokens_per_second:.0f} µs a token, {best.peak_bytes / 1e6:,.0f} MB"
        )
        if added := ROWS * (length - LENGTHS[0]):
            line += f", {(best.peak_bytes - shortest.peak_bytes) / added / 1e3:.0f} kB for each further token"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8, help="in each round")
    options = parser.parse_args()
    with scratch() as name:
        folder, phase = Path(name), {"steps": 300, "seq_len": LENGTHS[0]}
        run = synthetic_run(
            folder, 8192, model=MODEL, tokens_per_step=ROWS * LENGTHS[0], phases=[phase], precision="fp32"
        )
        contest = Contest(run, folder, "cpu", 1e-3, options.steps)
        job = contest.job
        print(f"{job.spec.parameter_count:,} parameters on {job.hardware.name}, torch {torch.__version__}")
        print(f"lehr: {job.run.precision}, compile {job.run.compile}, micro-batch {job.run.micro_batch}")
        for compiled in (0, 1) if options.rounds else ():  # compiled, the peer has a parallel scan
            setting = contest.fastest_peer(options.steps, (compiled,), may_narrow=False)
            compare_speed(contest, setting, options.steps, options.rounds)
        compare_lengths(contest, options.steps)


if __name__ == "__main__":
    main()
