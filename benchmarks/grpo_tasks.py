"""Makes tasks by a rule, on which GRPO shows a gain within minutes: to name the larger of two numbers.

    python benchmarks/grpo_tasks.py FOLDER      writes tasks.jsonl, held_out.jsonl and run.yaml

No two numbers meet in both files, in either order. Always naming the first or the second is right half of
the time.
"""

import argparse
import itertools
import json
import random
from pathlib import Path

HELD_OUT = 200
TRAINED = 1000
RUN = """\
model: HuggingFaceTB/SmolLM2-135M-Instruct
sources: {tasks: tasks.jsonl}
objective: {name: grpo, reward: number, group: 8, max_tokens: 10}
samples_per_step: 8
phases: [{steps: 30}]
lr: 3e-5
eval: {answers: {held_out: held_out.jsonl}, every: 15}
output: run
"""


def tasks(generator: random.Random) -> list[dict[str, str]]:
    """The larger number stands first in every other one."""
    pairs = generator.sample(list(itertools.combinations(range(10, 100), 2)), HELD_OUT + TRAINED)
    ordered = (pair if place % 2 else pair[::-1] for place, pair in enumerate(pairs))
    return [{"prompt": f"Which is larger, {a} or {b}?", "answer": str(max(a, b))} for a, b in ordered]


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
