"""Distillation on a CPU beside TRL (`pip install trl peft`): samples a second, and each process's peak.

    python benchmarks/distillation.py ALPACA.json                the forward KL on the samples' answers
    python benchmarks/distillation.py ALPACA.json --on-policy    the reverse KL on the student's own
    python benchmarks/distillation.py ALPACA.json --full         all weights are trained, in place of LoRA

SmolLM2-135M-Instruct teaches a copy of itself, to whose matrices noise is added so that there is something to
learn. The peer is given lehr's ids in lehr's order, and on-policy its prompts. Each side ends by saving what
it trained. The peer's trainers and settings are tried first and the fastest is kept; `--peer` names one.
"""

import argparse
import json
import shutil
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path

import lora
import torch
import yaml
from harness import launch, scratch
from lora import RANK, SAMPLES_PER_STEP, TRIAL_STEPS, WARM_STEPS, Measured, samples_of, shown
from safetensors.torch import load_file, save_file

import lehr
from lehr.formats import hf_hub
from lehr.resolve.inputs import Inputs
from lehr.resolve.resolver import resolve
from lehr.training.feeds.distillation import prompts_in

NOISE = 0.1  # of a matrix's deviation
MAX_TOKENS = 32  # of a student's own answer


@dataclass(frozen=True)
class Setting:
    """The peer's. It never recomputes."""

    trainer: str  # `gkd` forms all logits, and `distillation` tiles of them
    bf16: int
    samples_per_pass: int


def disturbed_copy(model: str, folder: Path) -> str:
    shutil.copytree(hf_hub.locate(model, hf_hub.SETTINGS + hf_hub.WEIGHTS), folder)
    torch.manual_seed(0)
    for path in sorted(folder.glob("model*.safetensors")):
        weights = load_file(path)
        for name, weight in weights.items():
            noise = NOISE * weight.std() * torch.randn_like(weight) if weight.ndim == 2 else 0
            weights[name] = weight + noise
        path.unlink()
        save_file(weights, path, {"format": "pt"})
    return str(folder)


class Sides(lora.Sides):
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self.folder = folder
        self.options = options
        self.output = folder / "lehr"
        self.run = folder / "run.yaml"
        self.student = options.student or disturbed_copy(options.teacher, folder / "student")
        objective = {"name": "distill", "teacher": options.teacher}
        run = {
            "seed": 0,
            "model": self.student,
            "objective": objective
            | ({"on_policy": True, "max_tokens": MAX_TOKENS} if options.on_policy else {}),
            "sources": {"alpaca": str(options.data.resolve())},
            "samples_per_step": SAMPLES_PER_STEP,
            "device": "cpu",
            "cache": "cache",
            "output": self.output.name,
        }
        self.run.write_text(yaml.safe_dump(run if options.full else run | {"lora": {"rank": RANK}}))
        self.job = resolve(lehr.load_run(self.run, "eval=off"), Inputs("read"))
        self.batches = self.job.batches()

    def lehr(self, steps: int) -> Measured:
        lines, peak_bytes = self.train("eval=off", f"phases.0.steps={steps}")
        seconds = [self._tokens(line) / line["tokens_per_second"] for line in lines]
        return Measured.of(seconds, peak_bytes, lines[0]["loss"])

    def _tokens(self, line: dict) -> float:
        """Those that the step's throughput counts."""
        if not self.options.on_policy:
            return self.batches.tokens(line["step"])
        prompts = prompts_in(self.batches[line["step"]])
        return sum(map(len, prompts)) + len(prompts) * line["answer_length"]

    def peer(self, setting: Setting, steps: int) -> Measured:
        samples = []
        for step in range(1, steps + 1):  # by length, so that its passes have the least padding
            samples += sorted(samples_of(self.batches[step]), key=lambda sample: len(sample["labels"]))
        assert len(samples) == steps * SAMPLES_PER_STEP
        path = self.folder / "samples.json"
        path.write_text(json.dumps(samples))
        options = asdict(setting) | {
            "rank": 0 if self.options.full else RANK,
            "samples_per_step": SAMPLES_PER_STEP,
            "max_tokens": MAX_TOKENS if self.options.on_policy else 0,
            "rate": self.job.plan.phases[0].schedule.peak,
        }
        flags = (f"--{name.replace('_', '-')}={value}" for name, value in options.items())
        models = (self.student, self.options.teacher)
        done = launch("distillation_peer", *models, path, self.folder / "trl", *flags)
        result = json.loads(done.output.splitlines()[-1])
        return Measured.of(result["step_seconds"], done.peak_bytes, result["losses"][0])

    def fastest_peer(self) -> Setting:
        """In bf16 where the CPU has it: emulated, it is many times slower than fp32."""
        trainers = ["distillation"] if self.options.on_policy else ["gkd", "distillation"]
        speeds = {}
        for trainer, size in product(trainers, (2, 4, 8, 16)):
            setting = Setting(trainer, int(self.job.hardware.has_bf16), size)
            found = self.peer(setting, TRIAL_STEPS)
            speeds[setting] = found.samples_per_second
            print(f"peer {json.dumps(asdict(setting))}: {shown(found)}", flush=True)
        return max(speeds, key=speeds.__getitem__)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--student", help="in place of the copy")
    parser.add_argument("--teacher", default=lora.MODEL)
    parser.add_argument("--on-policy", action="store_true")
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--peer", type=lambda text: Setting(**json.loads(text)), help="as it is printed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="in each round")
    options = parser.parse_args()
    if options.rounds < 1 or options.steps <= WARM_STEPS:
        parser.error(f"It takes at least one round of {WARM_STEPS + 1} steps.")

    with scratch() as folder:
        sides = Sides(Path(folder), options)
        lora.compare(sides, options.peer or sides.fastest_peer(), options.rounds, options.steps)


if __name__ == "__main__":
    main()
