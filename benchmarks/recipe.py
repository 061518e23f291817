"""Sweeps of the default recipe. Runs go side by side, one on each core, and each prints its held-out loss.

    python benchmarks/recipe.py RUN compare "optimizer.momentum=0.95" "lr.warmup=20 lr.decay_span=50%"
    python benchmarks/recipe.py RUN transfer OTHER_TEXT

`compare` tries each set of overrides beside the defaults, on several seeds. `transfer` tries half and twice
the default rate on other sizes, budgets, text and mixers. RUN is benchmarks/bench-5m.yaml, or one like it.
"""

import argparse
import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from harness import launch, read_metrics, scratch

from lehr.hardware import core_count


def held_out_loss(run: Path, settings: list[str]) -> float:
    with scratch() as folder:
        launch("lehr", "train", run, *settings, f"output={folder}/out", env={"OMP_NUM_THREADS": "1"})
        loss = read_metrics(Path(folder, "out"))[-1]["eval_loss"]
    print(f"  {loss:.4f} {' '.join(settings)}", flush=True)
    return loss


def losses_of(run: Path, groups: list[list[list[str]]]) -> list[list[float]]:
    with ThreadPoolExecutor(core_count()) as pool:
        started = [pool.map(partial(held_out_loss, run), group) for group in groups]
        return [list(group) for group in started]


def compare(run: Path, changes: list[str], shared: list[str], seeds: int) -> None:
    groups = [[[*shared, *each.split(), f"seed={seed}"] for seed in range(seeds)] for each in ["", *changes]]
    usual, *others = losses_of(run, groups)
    print(f"defaults: {statistics.mean(usual):.3f}")
    for change, losses in zip(changes, others, strict=True):
        print(f"{change}:", ", ".join(f"{new - old:+.3f}" for new, old in zip(losses, usual, strict=True)))


def transfer(run: Path, other_text: str, shared: list[str]) -> None:
    def model(width: int, layers: int, more: str = "") -> str:
        return f"model={{hidden_size: {width}, layers: {layers}, heads: {width // 64}{more}}}"

    small, short = model(128, 3), ["phases.0.steps=100", "tokens_per_step=2048"]
    text = json.dumps(str(Path(other_text).absolute()))
    cases = {
        "width 128": [small, *short],
        "width 256": short,
        "width 384": [model(384, 4), *short],
        "width 128, six times the budget": [small],
        "width 128, other text": [
            small,
            *short,
            f"sources={{other: {text}}}",
            "eval={holdout: 0.02}",
            "tokenizer={train: 4096}",
        ],
        "width 128, Mamba hybrid": [model(128, 4, ", pattern: [mamba, attention]"), *short],
    }
    groups = []
    for settings in cases.values():
        plan = json.loads(launch("lehr", "plan", run, *settings, *shared, "--rates", "--json").output)
        groups.append(
            [[*settings, *shared, f"lr.peak={max(plan['lr']) * factor:.3g}"] for factor in (0.5, 1, 2)]
        )
    for name, (half, usual, twice) in zip(cases, losses_of(run, groups), strict=True):
        print(f"{name}: {half:.3f}, {usual:.3f}, {twice:.3f}; behind by {usual - min(half, twice):+.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Path)
    parser.add_argument("sweep", choices=["compare", "transfer"])
    parser.add_argument("inputs", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--with", dest="shared", default="", help="overrides for every run")
    options = parser.parse_args()
    if options.sweep == "compare":
        compare(options.run, options.inputs, options.shared.split(), options.seeds)
    else:
        transfer(options.run, options.inputs[0], options.shared.split())


if __name__ == "__main__":
    main()
