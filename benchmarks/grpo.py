"""GRPO on a CPU beside TRL (`pip install trl peft`): answers and tokens a second, and each process's peak.

    python benchmarks/grpo.py ALPACA.json              all weights are trained
    python benchmarks/grpo.py ALPACA.json --lora       adapters of rank 16

Both sides answer the same prompts in the same order, in groups of one size, up to one length and at
temperature 1. A step's time has its sampling, its rewards and its update. The reward tells nearly all answers
apart, so lehr gains nothing by leaving out those without advantage. The peer's settings are tried first and
the fastest is kept; `--peer` names one instead.
"""

import argparse
import json
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import yaml
from harness import launch, read_metrics, scratch, spread
from lora import MODEL, RANK

import lehr
from lehr.plugins import Plugins
from lehr.report import answers
from lehr.resolve.inputs import Inputs
from lehr.resolve.resolver import resolve

REWARD = Path(__file__).with_name("grpo_reward.py")
GROUP = 8
RATE = 1e-6  # so low that both sides keep sampling from nearly the same model
TASKS = 256
WARM_STEPS = 1  # left out of the speed on both sides
TRIAL_STEPS = 2  # of each of the peer's settings


@dataclass(frozen=True)
class Work:
    prompts_per_step: int
    max_tokens: int
    rank: int  # 0 without adapters


@dataclass(frozen=True)
class Setting:
    """The peer's. It never recomputes, and with `bf16` its weights and AdamW's state are in bf16 too."""

    bf16: int
    answers_per_pass: int
    autocast: int = 0
    sampler: str = "dynamic"


@dataclass(frozen=True)
class Measured:
    answers_per_second: float
    answer_length: float  # in tokens
    uniform_groups: float
    peak_bytes: int

    @classmethod
    def of(
        cls, work: Work, step_seconds: list, answer_lengths: list, uniform_groups: list, peak_bytes: int
    ) -> "Measured":
        seconds, length, uniform = (
            float(np.mean(each[WARM_STEPS:])) for each in (step_seconds, answer_lengths, uniform_groups)
        )
        return cls(work.prompts_per_step * GROUP / seconds, length, uniform, peak_bytes)

    @property
    def tokens_per_second(self) -> float:
        return self.answers_per_second * self.answer_length

    def __str__(self) -> str:
        return (
            f"{self.answers_per_second:.2f} answers/s, {self.tokens_per_second:.0f} tokens/s "
            f"({self.answer_length:.1f} an answer), {self.uniform_groups:.0%} of groups without signal, "
            f"{self.peak_bytes / 1e6:,.0f} MB"
        )


class Sides:
    def __init__(self, folder: Path, model: str, data: Path, work: Work) -> None:
        self.folder = folder
        self.model = model
        self.work = work
        self.output = folder / "lehr"
        self.run = folder / "run.yaml"
        records = json.loads(data.read_text(encoding="utf-8"))[:TASKS]
        prompts = ("\n\n".join(filter(None, [each["instruction"], each.get("input")])) for each in records)
        (folder / "tasks.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))
        run = {
            "seed": 0,
            "model": model,
            "sources": {"tasks": "tasks.jsonl"},
            "objective": {"name": "grpo", "reward": "vowels", "group": GROUP, "max_tokens": work.max_tokens},
            "samples_per_step": work.prompts_per_step,
            "lr": RATE,
            "eval": "off",
            "report": {"sample_tokens": 0},
            "device": "cpu",
            "cache": "cache",
            "output": self.output.name,
        }
        self.run.write_text(yaml.safe_dump(run | ({"lora": {"rank": work.rank}} if work.rank else {})))
        self.job = resolve(lehr.load_run(self.run, plugins=Plugins.from_files([str(REWARD)])), Inputs("read"))

    def lehr(self, steps: int) -> Measured:
        shutil.rmtree(self.output, ignore_errors=True)
        done = launch("lehr", "train", self.run, f"phases.0.steps={steps}", "--plugin", REWARD)
        lines = read_metrics(self.output)
        seconds = [self._tokens(line["step"]) / line["tokens_per_second"] for line in lines]
        columns = ([line[key] for line in lines] for key in ("answer_length", "uniform_groups"))
        return Measured.of(self.work, seconds, *columns, done.peak_bytes)

    def _tokens(self, step: int) -> int:
        groups = answers.read(self.output / "answers", step)
        return sum(len(group.prompt_ids) + len(answer.ids) for group in groups for answer in group.answers)

    def peer(self, setting: Setting, steps: int) -> Measured:
        tasks = self.job.corpus.step_tasks(self.job.plan)
        path = self.folder / "prompts.json"
        path.write_text(json.dumps([task.prompt for step in range(1, steps + 1) for task in tasks[step]]))
        options = asdict(setting) | asdict(self.work) | {"group": GROUP, "rate": RATE}
        flags = (f"--{name.replace('_', '-')}={value}" for name, value in options.items())
        done = launch("grpo_peer", self.model, path, self.folder / "trl", *flags)
        return Measured.of(self.work, **json.loads(done.output.splitlines()[-1]), peak_bytes=done.peak_bytes)

    def fastest_peer(self) -> Setting:
        """One setting at a time. In bf16 only where the CPU has it: emulated, it is many times slower."""
        speeds: dict[Setting, float] = {}
        best = Setting(int(self.job.hardware.has_bf16), GROUP)
        choices = {
            "answers_per_pass": (4, 8, 16),
            "sampler": ("static", "continuous"),
            "autocast": (1,),
            "bf16": (0,),
        }
        for key, values in choices.items():
            for setting in (replace(best, **{key: value}) for value in values):
                if setting not in speeds:
                    speeds[setting] = self._trial(setting)
            best = max(speeds, key=speeds.__getitem__)
        return best

    def _trial(self, setting: Setting) -> float:
        try:
            found = self.peer(setting, TRIAL_STEPS)
        except RuntimeError as error:
            print(f"peer {json.dumps(asdict(setting))} fails: {str(error).splitlines()[-1]}", flush=True)
            return 0.0
        print(f"peer {json.dumps(asdict(setting))}: {found}", flush=True)
        return found.tokens_per_second


def compare(sides: Sides, setting: Setting, rounds: int, steps: int) -> None:
    print(f"{sides.job.hardware.name}, {sides.job.run.precision}; peer {json.dumps(asdict(setting))}")
    pairs = []
    for number in range(1, rounds + 1):
        pairs.append((sides.lehr(steps), sides.peer(setting, steps)))
        print(f"round {number}: lehr {pairs[-1][0]}\n         peer {pairs[-1][1]}", flush=True)
    for name in ("answers_per_second", "tokens_per_second", "peak_bytes"):
        ratios = [getattr(ours, name) / getattr(theirs, name) for ours, theirs in pairs]
        print(f"ratio of {name.replace('_', ' ')}: {spread(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--prompts", type=int, default=4, help="in each step")
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--peer", type=lambda text: Setting(**json.loads(text)), help="as it is printed")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2, help="in each round")
    options = parser.parse_args()
    if options.rounds < 1 or options.steps <= WARM_STEPS:
        parser.error(f"It takes at least one round of {WARM_STEPS + 1} steps.")

    work = Work(options.prompts, options.max_tokens, RANK if options.lora else 0)
    with scratch() as folder:
        sides = Sides(Path(folder), options.model, options.data, work)
        compare(sides, options.peer or sides.fastest_peer(), options.rounds, options.steps)


if __name__ == "__main__":
    main()
