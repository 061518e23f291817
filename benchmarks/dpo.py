"""DPO on a CPU beside TRL (`pip install trl peft`): pairs a second, and each process's peak.

    python benchmarks/dpo.py ALPACA.json           with LoRA on both sides
    python benchmarks/dpo.py ALPACA.json --full    training all weights
    python benchmarks/dpo.py ALPACA.json --try     first tries the peer's settings, and keeps the fastest

Both sides take the same steps: the peer is given lehr's ids, in lehr's order. The time is that of the
reference's pass and of all steps, without loading the model. Each side ends by saving what it trained.
"""

import argparse
import json
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import yaml
from harness import Finished, launch, scratch, spread
from lora import MODEL, RANK
from preference_pairs import pairs_of, write_pairs

import lehr
from lehr.data.answer_rows import prompts_and_answers
from lehr.resolve.inputs import Inputs
from lehr.resolve.resolver import resolve

PAIRS_PER_STEP = 16
TRIAL_STEPS = 2  # of each of the peer's settings


@dataclass(frozen=True)
class Setting:
    """The peer's. It never recomputes."""

    bf16: int
    pairs_per_pass: int = 4
    precompute: int = 1
    pad_to: int = 1


@dataclass(frozen=True)
class Measured:
    pairs_per_second: float
    peak_bytes: int
    losses: list[float]

    @classmethod
    def of(cls, done: Finished) -> "Measured":
        result = json.loads(done.output.splitlines()[-1])
        losses = result["losses"]
        return cls(len(losses) * PAIRS_PER_STEP / result["seconds"], done.peak_bytes, losses)

    def __str__(self) -> str:
        losses = f"loss {self.losses[0]:.4f} to {self.losses[-1]:.4f}"
        return f"{self.pairs_per_second:.2f} pairs/s, {self.peak_bytes / 1e6:,.0f} MB, {losses}"


class Sides:
    def __init__(self, folder: Path, model: str, data: Path, rank: int, steps: int) -> None:
        self.folder = folder
        self.model = model
        self.rank = rank
        self.run = folder / "run.yaml"
        write_pairs(folder / "pairs.jsonl", pairs_of(json.loads(data.read_bytes())))
        run = {
            "seed": 0,
            "model": model,
            "sources": {"pairs": "pairs.jsonl"},
            "phases": [{"steps": steps, "samples_per_step": PAIRS_PER_STEP}],
            "eval": "off",
            "device": "cpu",
            "cache": "cache",
            "output": "lehr",
        }
        self.run.write_text(yaml.safe_dump(run | ({"lora": rank} if rank else {})))
        self.job = resolve(lehr.load_run(self.run), Inputs("read"))

    def lehr(self) -> Measured:
        shutil.rmtree(self.folder / "lehr", ignore_errors=True)  # and with it the reference's values
        return Measured.of(launch("dpo_side", self.run))

    def peer(self, setting: Setting, steps: int) -> Measured:
        path = self.folder / "ids.json"
        path.write_text(json.dumps([pair for step in range(steps) for pair in self._pairs(step + 1)]))
        options = asdict(setting) | {"rank": self.rank, "pairs_per_step": PAIRS_PER_STEP}
        options["rate"] = self.job.plan.phases[0].schedule.peak
        flags = (f"--{name.replace('_', '-')}={value}" for name, value in options.items())
        return Measured.of(launch("dpo_peer", self.model, path, self.folder / "trl", *flags))

    def _pairs(self, step: int) -> list[dict[str, list[int]]]:
        """By length, so that the peer's passes have the least padding."""
        prompts, answers = prompts_and_answers(self.job.batches().fetch(step))
        pairs = [
            {"prompt_ids": prompt.tolist(), "chosen_ids": chosen.tolist(), "rejected_ids": rejected.tolist()}
            for prompt, chosen, rejected in zip(prompts[::2], answers[::2], answers[1::2], strict=True)
        ]
        assert len(pairs) == PAIRS_PER_STEP
        return sorted(
            pairs, key=lambda x: len(x["prompt_ids"]) + max(len(x["chosen_ids"]), len(x["rejected_ids"]))
        )

    def fastest_peer(self, usual: Setting) -> Setting:
        """One key after the other, each from the best so far."""
        speeds: dict[Setting, float] = {}
        best = usual
        for key, values in {"pairs_per_pass": (1, 2, 4, 8), "precompute": (0, 1), "pad_to": (1, 16)}.items():
            for setting in (replace(best, **{key: value}) for value in values):
                if setting not in speeds:
                    found = self.peer(setting, min(TRIAL_STEPS, self.job.plan.steps))
                    speeds[setting] = found.pairs_per_second
                    print(f"peer {json.dumps(asdict(setting))}: {found}", flush=True)
            best = max(speeds, key=speeds.__getitem__)
        return best


def compare(sides: Sides, setting: Setting, rounds: int) -> None:
    print(f"{sides.job.hardware.name}, {sides.job.run.precision}; peer {json.dumps(asdict(setting))}")
    ours = []
    theirs = []
    for number in range(1, rounds + 1):
        ours.append(sides.lehr())
        theirs.append(sides.peer(setting, sides.job.plan.steps))
        print(f"round {number}: lehr {ours[-1]}; peer {theirs[-1]}", flush=True)
    for name, side in (("lehr", ours), ("peer", theirs)):
        megabytes = spread([one.peak_bytes / 1e6 for one in side], ",.0f")
        print(f"{name}: {spread([one.pairs_per_second for one in side])} pairs/s, peak {megabytes} MB")
    both = list(zip(ours, theirs, strict=True))
    print("speed ratio", spread([a.pairs_per_second / b.pairs_per_second for a, b in both]))
    print("memory ratio", spread([a.peak_bytes / b.peak_bytes for a, b in both]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--try", dest="tries", action="store_true")
    parser.add_argument("--peer", type=lambda text: Setting(**json.loads(text)), help="as it is printed")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3, help="in each round")
    options = parser.parse_args()
    if options.rounds < 1 or options.steps < 1:
        parser.error("It takes at least one round of one step.")

    with scratch() as folder:
        sides = Sides(Path(folder), options.model, options.data, 0 if options.full else RANK, options.steps)
        setting = options.peer or Setting(int(sides.job.hardware.has_bf16))  # emulated, it is far slower
        compare(sides, sides.fastest_peer(setting) if options.tries else setting, options.rounds)


if __name__ == "__main__":
    main()
