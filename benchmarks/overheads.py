"""What a run spends outside its steps: before the first one, and between them.

python benchmarks/overheads.py RUN
"""

import argparse
import json
import sys
import time
from pathlib import Path

from harness import launch, scratch, spread

STEPS = 12


def observe(arguments: list[str]) -> None:
    """Runs `lehr train` in this process, with a clock around the engine's step."""
    import torch  # noqa: F401

    imported = time.perf_counter()
    from lehr.cli import main
    from lehr.engine.engine import Engine

    starts: list[float] = []
    ends: list[float] = []
    accumulate = Engine.accumulate
    update = Engine.update

    def timed_accumulate(*inputs: object) -> object:
        starts.append(time.perf_counter())
        return accumulate(*inputs)

    def timed_update(*inputs: object) -> object:
        queued = update(*inputs)
        ends.append(time.perf_counter())
        return queued

    Engine.accumulate = timed_accumulate
    Engine.update = timed_update
    main(["train", *arguments])
    in_steps = sum(end - start for start, end in zip(starts, ends, strict=True))
    between = 1 - in_steps / (ends[-1] - starts[0])
    print(json.dumps([starts[0] - imported, between]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options, found = parser.parse_args(), []
    for _ in range(options.rounds + 1):  # the first fills the caches
        with scratch() as folder:
            settings = options.run, "device=cpu", f"output={folder}/out", "--stop-after", STEPS
            found.append(json.loads(launch("overheads", "observe", *settings).output.splitlines()[-1]))
    starts, shares = zip(*found[1:], strict=True)
    print(f"from importing torch to the first step: {spread(starts)} s")
    print(f"fetching, logging and reporting: {spread(shares, '.2%')} of a step")


if __name__ == "__main__":
    observe(sys.argv[2:]) if sys.argv[1:2] == ["observe"] else main()
