"""What must stay cheap in a long run: the batch of a late step, and the pause for a checkpoint."""

import argparse
import time
from pathlib import Path

import numpy as np
from harness import scratch, spread, synthetic_run

import lehr
from lehr.resolve.inputs import Inputs
from lehr.resolve.resolver import resolve

RECIPE_INTERVAL = 1000  # steps between the Hanse recipe's checkpoints


def late_batches(folder: Path) -> None:
    sources = {f"source-{n}": "text.jsonl" for n in range(100)}
    phase = {"tokens": "10T", "seq_len": 4096, "mix": {name: n + 1 for n, name in enumerate(sources)}}
    run = synthetic_run(folder, 32_000, model="100m", sources=sources, tokens_per_step=2**22, phases=[phase])
    job = resolve(lehr.load_run(run), Inputs("read"))
    seconds: dict[int, list[float]] = {10: [], 1_000_000: []}
    for _ in range(15):
        for step, times in seconds.items():
            batches = job.batches()
            started = time.perf_counter()
            batches.fetch(step)
            times.append(time.perf_counter() - started)
    print(f"{job.plan.steps:,} steps of {job.plan.tokens(1):,} tokens from {len(sources)} sources")
    for step, times in seconds.items():
        print(f"  the batch of step {step:,}: {spread([1000 * value for value in times], '.1f')} ms")
    print(
        "  ratio", spread([late / early for early, late in zip(*seconds.values(), strict=True)]), flush=True
    )


class Ticks(lehr.Callback):
    def __init__(self) -> None:
        self.at: dict[int, float] = {}

    def on_step(self, trainer: lehr.Trainer, metrics: dict) -> None:
        self.at[metrics["step"]] = time.perf_counter()


def save_stall(folder: Path, batch: int, every: int) -> None:
    """All the time that a save adds, also by slowing the steps that run beside its writing."""
    steps, settings = 4 * every, {"model": "100m", "optimizer": "adamw", "tokens_per_step": batch}
    phases = [{"steps": steps, "seq_len": min(batch, 2048)}]
    run = synthetic_run(folder, 32_000, **settings, phases=phases, checkpoint={"every": every, "keep": 1})
    ticks = Ticks()
    lehr.Trainer(lehr.load_run(run, output=str(folder / "run")), [ticks]).train()
    usual = np.median([ticks.at[step + 1] - ticks.at[step] for step in range(1, steps)])
    stalls = [ticks.at[step + every] - ticks.at[step] - every * usual for step in range(every, steps, every)]
    print(f"99M model with AdamW, {usual:.2f} s a step of {batch:,} tokens")
    print(f"  a save costs {spread(stalls)} s")
    print(f"  that is {np.median(stalls) / (RECIPE_INTERVAL * usual):.2%} of {RECIPE_INTERVAL} such steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens-per-step", type=int, default=64, help="131072 on a GPU, as in the recipe")
    parser.add_argument("--every", type=int, default=12, help="steps between the timed saves")
    options = parser.parse_args()
    with scratch() as folder:
        late_batches(Path(folder))
        save_stall(Path(folder), options.tokens_per_step, options.every)


if __name__ == "__main__":
    main()
