"""Sweeps of the default recipe by `lehr sweep`, with one run on each core.

    python benchmarks/recipe.py RUN compare "optimizer.momentum=0.95" "lr.warmup=20 lr.decay_span=50%"
    python benchmarks/recipe.py RUN transfer OTHER_TEXT

`compare` tries each set of overrides beside the defaults, at each width and seed. `transfer` tries half and
twice the default rate at each width and, at the first, on a shorter run, other text and another mixer.
RUN is benchmarks/bench-5m.yaml, or one like it. With --output, the same command carries on; its runs keep the
defaults that they began with.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from harness import launch, scratch

from lehr.hardware import core_count
from lehr.sweep.grid import split_words

FACTORS = (0.5, 1, 2)


def plan(options: argparse.Namespace, *overrides: str) -> dict:
    return json.loads(
        launch("lehr", "plan", options.run, *shared(options), *overrides, "--rates", "--json").output
    )


def shared(options: argparse.Namespace) -> list[str]:
    """A sweep takes each key once."""
    words = [f"phases.0.steps={options.steps}", "checkpoint.keep=1", *split_words(options.shared)]
    return list({word.partition("=")[0]: word for word in words}.values())


def at_width(model: dict, width: int) -> list[str]:
    """The run's model, with heads of the same size and its other sizes in proportion."""
    if width == model["hidden_size"]:
        return []
    sizes = ("hidden_size", "heads", "kv_heads", "ffn_size")
    return [f"model.{key}={max(1, model[key] * width // model['hidden_size'])}" for key in sizes]


def sweep(options: argparse.Namespace, name: str, alternatives: list[str]) -> list[list[float]]:
    """For each alternative, the held-out loss of each seed. It is NaN where a run has diverged."""
    seeds = "seed=" + ",".join(map(str, range(options.seeds)))
    command = [sys.executable, "-m", "lehr", "sweep", str(options.run), *shared(options), seeds, "--json"]
    command += [f"--try={each}" for each in alternatives]
    command += [f"--jobs={options.jobs}", f"--output={options.output / name}"]
    finished = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8")
    if finished.returncode:
        sys.exit(finished.returncode)
    losses = defaultdict(list)
    for run in sorted(json.loads(finished.stdout)["runs"], key=lambda run: int(run["values"].get("seed", 0))):
        losses[run["try"]].append(run["eval_loss"] if run["rank"] else float("nan"))
    for each in alternatives:
        if len(losses[each.strip()]) != options.seeds:
            sys.exit(f"`{each}` must be one set of overrides, and differ from the others.")
    return [losses[each.strip()] for each in alternatives]


def compare(options: argparse.Namespace) -> list[str]:
    model = plan(options)["model"]
    lines = []
    for width in options.widths:
        alternatives = [" ".join([change, *at_width(model, width)]) for change in ["", *options.inputs]]
        usual, *others = sweep(options, f"compare-{width}", alternatives)
        lines.append(f"width {width}, defaults: {statistics.fmean(usual):.3f}")
        for change, losses in zip(options.inputs, others, strict=True):
            gaps = [new - old for new, old in zip(losses, usual, strict=True)]
            verdict = "; wins on every seed" if all(gap < 0 for gap in gaps) else ""
            lines.append(f"  {change}: {', '.join(f'{gap:+.3f}' for gap in gaps)}{verdict}")
    return lines


def transfer(options: argparse.Namespace) -> list[str]:
    usual = plan(options)
    cases = {f"width {width}": at_width(usual["model"], width) for width in options.widths}
    first, small = next(iter(cases.items()))
    text = json.dumps(str(Path(options.inputs[0]).absolute()))
    other_text = [f"sources={{other: {text}}}", "eval={holdout: 0.02}", "tokenizer={train: 4096}"]
    cases[f"{first}, a quarter of the steps"] = [*small, f"phases.0.steps={max(1, usual['steps'] // 4)}"]
    cases[f"{first}, other text"] = [*small, *other_text]
    cases[f"{first}, Mamba hybrid"] = [*small, "model.pattern=[mamba, attention]"]
    lines = []
    for name, settings in cases.items():
        peak = max(plan(options, *settings)["lr"])
        alternatives = [" ".join([*settings, f"lr.peak={peak * factor:.3g}"]) for factor in FACTORS]
        folder = "transfer-" + name.replace(",", "").replace(" ", "-").lower()
        half, default, twice = map(statistics.fmean, sweep(options, folder, alternatives))
        lines.append(
            f"{name}: {half:.3f}, {default:.3f}, {twice:.3f}; behind by {default - min(half, twice):+.3f}"
        )
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Path)
    parser.add_argument("sweep", choices=["compare", "transfer"])
    parser.add_argument("inputs", nargs="+")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--widths", type=int, nargs="+", default=[128, 256])
    parser.add_argument("--with", dest="shared", default="", help="overrides for every run")
    parser.add_argument("--jobs", type=int, default=core_count(), help="runs at once")
    parser.add_argument("--output", type=Path, help="a folder that keeps the runs (default: a temporary one)")
    options = parser.parse_args()
    with scratch() as folder:
        options.output = options.output or Path(folder)
        print("\n".join(compare(options) if options.sweep == "compare" else transfer(options)))


if __name__ == "__main__":
    main()
