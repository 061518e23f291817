"""Held-out loss against the time of whole commands, for lehr, nanochat and transformers' Trainer.

    python benchmarks/time_to_loss.py RUN --nanochat CHECKOUT --results FILE --plot loss.png \\
        "nanochat 1000" "nanochat 1000 rate=2" "trainer 300" "lehr 1000" "lehr 700 model=fast-5m"

Each entry is a trainer, its steps and its settings. lehr's are overrides. The Trainer's is `rate`, and
nanochat's are `rate`, a factor on its own, `seed` and `without`, as in `without=value_embeddings,smear`.
All train on the rows of RUN, which has one phase, and one function scores them. A peer has RUN's width, depth
and heads, and runs at the fastest of its settings. This runs the code in CHECKOUT.

FILE gets a line for each entry as it ends, and an entry that it has is not run again.
"""

import argparse
import json
import shlex
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

import nanochat_peer
from contest import Contest
from harness import scratch

TRIAL_STEPS = 8


@dataclass(frozen=True)
class Entry:
    trainer: str
    steps: int
    settings: str

    @classmethod
    def of(cls, text: str) -> "Entry":
        trainer, steps, *settings = shlex.split(text)
        if trainer not in ("lehr", "nanochat", "trainer"):
            raise argparse.ArgumentTypeError(f"`{trainer}` is not lehr, nanochat or trainer")
        return cls(trainer, int(steps), shlex.join(settings))

    @property
    def label(self) -> str:
        return f"{self.trainer.replace('trainer', 'Trainer')} {self.settings}".strip()


@dataclass(frozen=True)
class Result:
    loss: float
    seconds: float
    tokens_per_second: float


class Race:
    def __init__(self, contest: Contest, checkout: Path | None) -> None:
        self._contest = contest
        self._checkout = checkout
        self._fastest: dict[str, dict] = {}

    def run(self, entry: Entry) -> Result:
        """After a short trial, which also warms the caches."""
        contest = self._contest
        settings = shlex.split(entry.settings)
        if entry.trainer == "lehr":
            contest.lehr(*settings, "--stop-after", TRIAL_STEPS)
            done = contest.lehr(f"phases.0.steps={entry.steps}", *settings)
            loss = contest.held_out_loss(contest.output / "final")
            return Result(loss, done.seconds, done.tokens_per_second)

        is_nanochat = entry.trainer == "nanochat"
        peer = {"checkout": self._checkout} if is_nanochat else {}
        if entry.trainer not in self._fastest:
            self._fastest[entry.trainer] = contest.fastest_peer(TRIAL_STEPS, shared=peer)
        setting = self._fastest[entry.trainer] | dict(each.split("=", 1) for each in settings)
        done = contest.peer(setting, entry.steps, entry.steps)
        if is_nanochat:
            loss = contest.score(nanochat_peer.load(self._checkout, contest.folder, contest.device))
        else:
            loss = contest.held_out_loss(contest.folder / "final")
        return Result(loss, done.seconds, done.tokens_per_second)


def read_results(path: Path, work: str) -> dict[Entry, Result]:
    lines = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    return {Entry(**line["entry"]): Result(**line["result"]) for line in lines if line["work"] == work}


def draw(results: dict[Entry, Result], path: Path) -> None:
    from matplotlib.figure import Figure

    curves = defaultdict(list)
    for entry in sorted(results, key=lambda entry: (entry.label, entry.steps)):
        curves[entry.label].append(entry)
    figure = Figure((7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for label, entries in curves.items():
        points = [(results[entry].seconds, results[entry].loss) for entry in entries]
        axes.plot(*zip(*points, strict=True), "o-", label=label, markersize=4)
        for entry, point in zip(entries, points, strict=True):
            axes.annotate(f"{entry.steps:,}", point, (4, 4), textcoords="offset points", fontsize=8)
    axes.set(xlabel="seconds for the whole command; each point is a run of so many steps")
    axes.set(ylabel="held-out loss")
    axes.margins(0.08)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Path)
    parser.add_argument("entries", nargs="+", type=Entry.of)
    parser.add_argument("--nanochat", type=Path, help="a checkout of karpathy/nanochat")
    parser.add_argument("--results", type=Path, default=Path("time-to-loss.jsonl"))
    parser.add_argument("--plot", type=Path, help="a picture of loss against time; needs matplotlib")
    parser.add_argument("--with", dest="shared", default="", help="overrides of RUN, for every trainer")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_intermixed_args()
    has_checkout = options.nanochat and (options.nanochat / "nanochat/gpt.py").exists()
    if not has_checkout and any(entry.trainer == "nanochat" for entry in options.entries):
        parser.error("name a checkout of karpathy/nanochat with --nanochat")

    work = f"{options.run.name} on {options.device} {options.shared}".strip()
    results = read_results(options.results, work)
    longest = max(TRIAL_STEPS, *(entry.steps for entry in options.entries))
    overrides = [*shlex.split(options.shared), f"phases.0.steps={longest}"]
    with scratch() as folder:
        contest = Contest(options.run, Path(folder), options.device, 1e-3, None, overrides)
        race = Race(contest, options.nanochat)
        for entry in options.entries:
            if entry not in results:
                results[entry] = race.run(entry)
                line = {"work": work, "entry": asdict(entry), "result": asdict(results[entry])}
                with options.results.open("a") as file:
                    print(json.dumps(line), file=file)
            result = results[entry]
            speed = f"{result.seconds:,.0f} s, {result.tokens_per_second:,.0f} tokens/s"
            print(f"{entry.label}, {entry.steps:,} steps: {result.loss:.4f} in {speed}", flush=True)
    if options.plot:
        draw({entry: results[entry] for entry in options.entries}, options.plot)


if __name__ == "__main__":
    main()
