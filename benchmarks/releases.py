"""This checkout beside another one, such as the last release, in fresh processes that alternate.

    python benchmarks/releases.py OTHER_CHECKOUT           bench-5m
    python benchmarks/releases.py OTHER_CHECKOUT --lora    LoRA on SmolLM2-135M-Instruct, with alpaca.json

`--corpus` has the files that bench-5m.yaml names, and alpaca.json. Ratios are this checkout's to the other's.
"""

import argparse
import os
import shutil
import statistics
from pathlib import Path

import yaml
from harness import launch, read_metrics, scratch, spread

HERE = Path(__file__).parent
WARM_STEPS = 3  # left out of the speed
HELP_CALLS = 5  # in each round
FORMATS = {"tokens/s": ",.0f", "peak MB": ",.0f", "final loss": ".4f", "seconds for --help": ".3f"}
LORA = {
    "seed": 0,
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sources": {"alpaca": "corpus/alpaca.json"},
    "lora": 16,
    "samples_per_step": 16,
    "eval": "off",
}

Figures = dict[str, float]


def write_run(folder: Path, corpus: Path, lora: bool) -> Path:
    shutil.copytree(corpus, folder / "corpus")
    run = LORA if lora else yaml.safe_load((HERE / "bench-5m.yaml").read_text())
    path = folder / "run.yaml"
    path.write_text(yaml.safe_dump(run | {"device": "cpu", "cache": "cache"}))
    return path


def measure(checkout: Path, run: Path, steps: int) -> Figures:
    """The final loss is the held-out one, if the run evaluates."""
    env = {"PYTHONPATH": os.fspath(checkout / "src")}
    output = run.parent / "out"
    shutil.rmtree(output, ignore_errors=True)
    trained = launch("lehr", "train", run, f"phases.0.steps={steps}", f"output={output}", env=env)
    lines = read_metrics(output)
    helped = [launch("lehr", "--help", env=env) for _ in range(HELP_CALLS)]
    return {
        "tokens/s": statistics.median(line["tokens_per_second"] for line in lines[WARM_STEPS:]),
        "peak MB": trained.peak_bytes / 1e6,
        "final loss": lines[-1].get("eval_loss", lines[-1]["loss"]),
        "seconds for --help": statistics.median(call.seconds for call in helped),
    }


def compare(checkouts: dict[str, Path], run: Path, rounds: int, steps: int) -> None:
    for checkout in checkouts.values():  # fills the caches of tokens, kernels and the compiler
        measure(checkout, run, WARM_STEPS + 1)

    found: dict[str, list[Figures]] = {side: [] for side in checkouts}
    order = list(checkouts)
    for number in range(1, rounds + 1):
        for side in order:
            figures = measure(checkouts[side], run, steps)
            found[side].append(figures)
            shown = ", ".join(f"{figures[name]:{form}} {name}" for name, form in FORMATS.items())
            print(f"round {number}, {side}: {shown}", flush=True)
        order.reverse()  # so that a drift in the machine's speed favours neither

    for name, form in FORMATS.items():
        ours = [figures[name] for figures in found["this"]]
        theirs = [figures[name] for figures in found["other"]]
        ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
        print(f"{name}: this {spread(ours, form)}, other {spread(theirs, form)}")
        print(f"  ratio {spread(ratios, '.3f')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path, metavar="OTHER_CHECKOUT")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--corpus", type=Path, default=HERE / "corpus")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=20, help="in each round")
    options = parser.parse_args()
    if not (options.other / "src/lehr").is_dir():  # else the installed lehr would be measured in its place
        parser.error(f"{options.other} has no src/lehr. Name the root of a checkout.")
    if not options.corpus.is_dir():
        parser.error(f"{options.corpus} is not a folder. Name the one with the data by --corpus.")
    if options.rounds < 1 or options.steps <= WARM_STEPS:
        parser.error(f"It takes at least one round of more than {WARM_STEPS} steps.")

    checkouts = {"this": HERE.resolve().parent, "other": options.other.resolve()}
    with scratch() as folder:
        run = write_run(Path(folder), options.corpus, options.lora)
        compare(checkouts, run, options.rounds, options.steps)


if __name__ == "__main__":
    main()
