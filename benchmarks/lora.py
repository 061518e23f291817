"""LoRA on a CPU beside TRL with peft (`pip install trl peft`): samples a second, and each process's peak.

    python benchmarks/lora.py ALPACA.json               on the base as it is stored
    python benchmarks/lora.py ALPACA.json --nf4         on NF4, beside TRL with bitsandbytes
    python benchmarks/lora.py ALPACA.json --held-out    lehr's loss after an epoch on each kind of base

Both sides take the same steps: the peer is given lehr's ids and targets, in lehr's order. Each ends by saving
what it trained. The peer's settings are tried first and the fastest is kept; `--peer` names one instead.
Only so is it compiled, which takes many minutes.
"""

import argparse
import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import yaml
from harness import launch, read_metrics, scratch, spread

import lehr
from lehr.data.batch import Batch
from lehr.resolve.inputs import Inputs
from lehr.resolve.resolver import resolve
from lehr.values import IGNORED

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 16
SAMPLES_PER_STEP = 16
WARM_STEPS = 1  # left out of the speed on both sides
TRIAL_STEPS = 2  # of each of the peer's settings
BASES = ("fp32", "bf16", "nf4")


@dataclass(frozen=True)
class Setting:
    """The peer's. It never recomputes."""

    bf16: int
    samples_per_pass: int
    padding_free: int
    compile: int = 0


@dataclass(frozen=True)
class Measured:
    samples_per_second: float
    peak_bytes: int
    first_loss: float  # before any update, so it shows that both sides compute the same

    @classmethod
    def of(cls, step_seconds: list[float], peak_bytes: int, first_loss: float) -> "Measured":
        return cls(SAMPLES_PER_STEP / float(np.mean(step_seconds[WARM_STEPS:])), peak_bytes, first_loss)


def samples_of(batch: Batch) -> list[dict[str, list[int]]]:
    """As transformers takes them: up to the last target, and with each label at its own token."""
    samples = []
    cuts = np.flatnonzero(batch.starts)[1:]
    for ids, labels in zip(
        *(np.split(x.ravel(), cuts) for x in (batch.input_ids, batch.labels)), strict=True
    ):
        if len(targets := np.flatnonzero(labels != IGNORED)):  # else it is padding
            end = targets[-1] + 1
            tokens = [*ids[:end].tolist(), int(labels[end - 1])]
            samples.append({"input_ids": tokens, "labels": [IGNORED, *labels[:end].tolist()]})
    return samples


class Sides:
    def __init__(self, folder: Path, model: str, data: Path, nf4: bool) -> None:
        self.folder = folder
        self.model = model
        self.nf4 = nf4
        self.output = folder / "lehr"
        self.run = folder / "run.yaml"
        run = {
            "seed": 0,
            "model": model,
            "sources": {"alpaca": str(data.resolve())},
            "lora": {"rank": RANK} | ({"base": "nf4"} if nf4 else {}),
            "samples_per_step": SAMPLES_PER_STEP,
            "device": "cpu",
            "cache": "cache",
            "output": self.output.name,
        }
        self.run.write_text(yaml.safe_dump(run))
        self.job = resolve(lehr.load_run(self.run, "eval=off"), Inputs("read"))
        self.batches = self.job.batches()

    def train(self, *overrides: str) -> tuple[list[dict], int]:
        """Its metrics and its peak."""
        shutil.rmtree(self.output, ignore_errors=True)
        done = launch("lehr", "train", self.run, *overrides)
        return read_metrics(self.output), done.peak_bytes

    def lehr(self, steps: int) -> Measured:
        lines, peak_bytes = self.train("eval=off", f"phases.0.steps={steps}")
        seconds = [self.batches.tokens(line["step"]) / line["tokens_per_second"] for line in lines]
        return Measured.of(seconds, peak_bytes, lines[0]["loss"])

    def peer(self, setting: Setting, steps: int) -> Measured:
        samples = []
        for step in range(1, steps + 1):  # by length, so that its passes have the least padding
            samples += sorted(samples_of(self.batches[step]), key=lambda sample: len(sample["labels"]))
        assert len(samples) == steps * SAMPLES_PER_STEP
        path = self.folder / "samples.json"
        path.write_text(json.dumps(samples))
        options = asdict(setting) | {"rank": RANK, "samples_per_step": SAMPLES_PER_STEP, "nf4": int(self.nf4)}
        options["rate"] = self.job.plan.phases[0].schedule.peak
        flags = (f"--{name.replace('_', '-')}={value}" for name, value in options.items())
        done = launch("lora_peer", self.model, path, self.folder / "trl", *flags)
        result = json.loads(done.output.splitlines()[-1])
        return Measured.of(result["step_seconds"], done.peak_bytes, result["losses"][0])

    def fastest_peer(self) -> Setting:
        """In bf16 where the CPU has it: emulated, it is many times slower than fp32."""
        bf16 = int(self.job.hardware.has_bf16)
        speeds = {}
        for size, padding_free in [(4, 0), (8, 0), (16, 0), (2, 1), (4, 1), (8, 1)]:
            setting = Setting(bf16, size, padding_free)
            found = self.peer(setting, TRIAL_STEPS)
            speeds[setting] = found.samples_per_second
            print(f"peer {json.dumps(asdict(setting))}: {shown(found)}", flush=True)
        return max(speeds, key=speeds.__getitem__)


def shown(found: Measured) -> str:
    peak = f"{found.peak_bytes / 1e6:,.0f} MB"
    return f"{found.samples_per_second:.2f} samples/s, {peak}, first loss {found.first_loss:.4f}"


def compare(sides: Sides, setting: Setting, rounds: int, steps: int) -> None:
    print(f"{sides.job.hardware.name}, {sides.job.run.precision}; peer {json.dumps(asdict(setting))}")
    ours = []
    theirs = []
    for number in range(1, rounds + 1):
        ours.append(sides.lehr(steps))
        theirs.append(sides.peer(setting, steps))
        print(f"round {number}: lehr {shown(ours[-1])}; peer {shown(theirs[-1])}", flush=True)
    for name, side in (("lehr", ours), ("peer", theirs)):
        megabytes = spread([one.peak_bytes / 1e6 for one in side], ",.0f")
        print(f"{name}: {spread([one.samples_per_second for one in side])} samples/s, peak {megabytes} MB")
    pairs = list(zip(ours, theirs, strict=True))
    print("speed ratio", spread([a.samples_per_second / b.samples_per_second for a, b in pairs]))
    print("memory ratio", spread([a.peak_bytes / b.peak_bytes for a, b in pairs]))


def report_held_out(sides: Sides) -> None:
    for base in BASES:
        lines, peak_bytes = sides.train("phases.0.epochs=1", "eval.holdout=10%", f"lora.base={base}")
        loss = f"held-out loss {lines[-1]['eval_loss']:.4f} after {lines[-1]['step']} steps"
        print(f"{base}: {loss}, peak {peak_bytes / 1e6:,.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--nf4", action="store_true")
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--peer", type=lambda text: Setting(**json.loads(text)), help="as it is printed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=6, help="in each round")
    options = parser.parse_args()
    if options.rounds < 1 or options.steps <= WARM_STEPS:
        parser.error(f"It takes at least one round of {WARM_STEPS + 1} steps.")

    with scratch() as folder:
        sides = Sides(Path(folder), options.model, options.data, options.nf4)
        if options.held_out:
            report_held_out(sides)
        else:
            compare(sides, options.peer or sides.fastest_peer(), options.rounds, options.steps)


if __name__ == "__main__":
    main()
