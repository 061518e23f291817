"""What the benchmarks share: processes that are timed from outside, and text that needs no download."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers
import yaml

# Runs a module, then prints the process's own peak memory. The kernel's figure for a child would include
# the size of the parent that it was forked from.
_MEASURED = """
import atexit, re, resource, runpy, sys

def report():
    if sys.platform == "linux":
        peak = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print("\\npeak:", peak)

atexit.register(report)
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


deadline: float | None = None  # by `time.monotonic`; it ends every process that is launched


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_bytes: int
    output: str


def time_left() -> float | None:
    return deadline and max(0.0, deadline - time.monotonic())


def launch(module: str, *arguments: object, expect: int = 0, env: dict[str, str] | None = None) -> Finished:
    """`python -m module`, in a process of its own."""
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    started = time.perf_counter()
    result = subprocess.run(
        [sys.executable, "-c", _MEASURED, module, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        timeout=time_left(),
        env=os.environ | {"PYTHONPATH": paths} | (env or {}),
    )
    seconds = time.perf_counter() - started
    if result.returncode != expect:
        raise RuntimeError(f"{module} ended with {result.returncode}:\n{result.stderr[-3000:]}")
    output, _, peak = result.stdout.rpartition("\npeak:")
    return Finished(seconds, int(peak), output)


def scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="lehr-benchmark-")


def read_metrics(folder: Path) -> list[dict]:
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def synthetic_run(folder: Path, vocab_size: int, **settings: object) -> Path:
    """A run file over words drawn by Zipf's law. Speed does not depend on what a text says."""
    words = {"</s>": 0} | {f"w{n}": n for n in range(1, vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "</s>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    rng, weights = np.random.default_rng(0), 1 / np.arange(1, vocab_size)
    documents = rng.choice(np.arange(1, vocab_size), (2000, 700), p=weights / weights.sum())
    lines = (json.dumps({"text": " ".join(f"w{n}" for n in document)}) for document in documents)
    (folder / "text.jsonl").write_text("\n".join(lines))
    run = {"tokenizer": "tokenizer.json", "sources": {"text": "text.jsonl"}, "cache": "cache", "eval": "off"}
    (folder / "run.yaml").write_text(yaml.safe_dump(run | settings))
    return folder / "run.yaml"


def spread(values: list[float], form: str = ".2f") -> str:
    return f"{np.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
