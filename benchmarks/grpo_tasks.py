"""Makes tasks by a rule, on which GRPO shows a gain within minutes: to add two numbers up to 40.

    python benchmarks/grpo_tasks.py FOLDER      writes tasks.jsonl, held_out.jsonl and run.yaml

No two numbers meet in both files, in either order. No sum stands in its prompt, so an echo earns nothing.
"""

import argparse
import itertools
import json
import random
from pathlib import Path

HELD_OUT = 200
RUN = """\
model: HuggingFaceTB/SmolLM2-135M-Instruct
sources: {tasks: tasks.jsonl}
objective: {name: grpo, reward: number, group: 8, max_tokens: 12}
samples_per_step: 8
phases: [{steps: 30}]
lr: 2e-5
eval: {answers: {held_out: held_out.jsonl}, every: 15}
output: run
"""


def tasks(generator: random.Random) -> list[dict[str, str]]:
    pairs = [generator.sample(pair, 2) for pair in itertools.combinations(range(1, 41), 2)]
    generator.shuffle(pairs)
    return [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new one")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists. Name a new folder.")
    folder.mkdir(parents=True)
    lines = [json.dumps(task) + "\n" for task in tasks(random.Random(0))]
    (folder / "held_out.jsonl").write_text("".join(lines[:HELD_OUT]))
    (folder / "tasks.jsonl").write_text("".join(lines[HELD_OUT:]))
    (folder / "run.yaml").write_text(RUN)


if __name__ == "__main__":
    main()
