"""All GPU checks and figures in one command, with no network and no data.

    python benchmarks/gpu.py [--results FILE] [--minutes 10] [--only 8B]

It needs `pip install ".[test,fp8]"`. The file is written anew after each part. Parts come in order of
importance, and one that fails or finds no time left is recorded as such. `--rehearse` runs on a CPU, with
tiny models.

`--only` keeps the parts whose names begin with a text. Those of `8B` are LoRA on NF4 and on bf16. They need
50 GB of free disk, and their peer needs `pip install trl peft bitsandbytes`.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import harness
import torch
from contest import Contest, Measured
from harness import scratch, synthetic_run
from large_lora import LargeLora

from lehr.errors import Refusal

STEPS = 10
REPOSITORY = Path(__file__).parent.parent
REHEARSED = {"hermes/retriever-100m": "hermes/hybrid-tiny", "moe-500m": "moe-20m"}  # else 1m
NO_SHORTCUTS = [f"kernels.{key}=portable" for key in ("head", "projections", "residual", "casts")]
RATIOS = {  # of tokens a second
    "lehr to the fastest compiled Trainer": ("lehr", "Trainer compiled"),
    "lehr to Hanse-LM's setting": ("lehr", "Trainer eager"),
    "the shortcuts to none": ("lehr", "without shortcuts"),
    "fp8 to bf16, 1B": ("fp8, 1B Llama", "1B Llama"),
    "a mixture to the dense model of its arithmetic": ("mixture", "lehr"),
    "isolated documents to plain rows": ("isolated", "lehr"),
    "lehr to TRL, 8B on NF4": ("8B on NF4, lehr", "8B on NF4, TRL"),
    "lehr to TRL, 8B on bf16": ("8B on bf16, lehr", "8B on bf16, TRL"),
}


def parts(folder: Path, rehearses: bool) -> dict[str, Callable[[], dict]]:
    vocabulary, seq_len, device = (300, 16, "cpu") if rehearses else (32_000, 2048, "cuda")

    @cache
    def contest(name: str) -> Contest:
        small = REHEARSED.get(name, "1m")
        model = {"base": small if rehearses else name, "vocab_size": vocabulary}
        (own := folder / name.replace("/", "-")).mkdir()
        phases = [{"steps": 20_000, "seq_len": seq_len}]
        run = synthetic_run(own, vocabulary, model=model, tokens_per_step=64 * seq_len, phases=phases)
        return Contest(run, own, device, 1e-3, STEPS if name == "100m" else 0)

    def figures(name: str, measured: Measured) -> dict:
        job, speed = contest(name).job, measured.tokens_per_second
        peak = job.hardware.peak_flops
        mfu = peak and speed * job.spec.flops_per_token(seq_len) / peak
        return {"tokens_per_second": speed, "mfu": mfu, "peak_bytes": measured.peak_bytes}

    def ours(name: str, *settings: str) -> dict:
        found = figures(name, contest(name).lehr(*settings, "--stop-after", STEPS))
        return found | {"run": (contest(name).output / "run.yaml").read_text()}

    def peer(compiled: bool, rows: int) -> dict:
        setting = {
            "compile": int(compiled and not rehearses),
            "bf16": int(not rehearses),
            "micro-batch": rows,
        }
        return figures("100m", contest("100m").peer(setting, STEPS))

    def checks() -> dict:
        tests = ["tests/test_gpu.py"] * rehearses
        command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-m", "gpu", *tests]
        done = subprocess.run(
            command, cwd=REPOSITORY, capture_output=True, text=True, timeout=harness.time_left()
        )
        return {"passed": done.returncode == 0, "output": done.stdout[-4000:]}

    large = LargeLora(folder / "8b", device, seq_len, rehearses)
    return {
        "lehr": partial(ours, "100m"),
        "Trainer compiled, 32 rows a micro-batch": partial(peer, True, 32),
        "isolated": partial(ours, "100m", "isolate_documents=true"),
        "Trainer eager, 2 rows a micro-batch": partial(peer, False, 2),
        "checks": checks,
        "without shortcuts": partial(ours, "100m", *NO_SHORTCUTS),
        "8B on NF4, lehr": partial(large.lehr, "nf4"),
        "8B on NF4, TRL": partial(large.peer, "nf4"),
        "8B on bf16, lehr": partial(large.lehr, "bf16"),
        "8B on bf16, TRL": partial(large.peer, "bf16"),
        "mixture": partial(ours, "moe-500m"),
        "Trainer compiled, 16 rows a micro-batch": partial(peer, True, 16),
        "1B Llama": partial(ours, "1b"),
        # A rehearsal's model has no matrix that is wide enough.
        "fp8, 1B Llama": partial(ours, "1b", "precision=fp32" if rehearses else "precision=fp8"),
        "retriever-100m": partial(ours, "hermes/retriever-100m"),
    }


def ratios(results: dict[str, dict]) -> dict[str, float]:
    def fastest(start: str) -> float:
        alike = (found for name, found in results.items() if name.startswith(start))
        return max((found.get("tokens_per_second", 0) for found in alike), default=0)

    return {name: fastest(a) / fastest(b) for name, (a, b) in RATIOS.items() if fastest(a) and fastest(b)}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--results", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--only", default="", metavar="START", help="of the names of the parts to run")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} finds no GPU. --rehearse tries the script without one.")
    harness.deadline = time.monotonic() + 60 * options.minutes - 15  # for this process's start and end
    results: dict[str, dict] = {}
    device = "a rehearsal on a CPU" if options.rehearse else torch.cuda.get_device_name()
    with scratch() as folder:
        known = parts(Path(folder), options.rehearse)
        chosen = {name: part for name, part in known.items() if name.startswith(options.only)}
        if not chosen:
            parser.error(f"No part begins with `{options.only}`. They are: {'; '.join(known)}.")
        for name, part in chosen.items():
            try:
                results[name] = part() if harness.time_left() else {"not measured": "no time left"}
            except subprocess.TimeoutExpired:
                results[name] = {"not measured": "no time left"}
            except (RuntimeError, OSError, Refusal) as error:
                results[name] = {"not measured": str(error)}
            print(name, {key: value for key, value in results[name].items() if key != "run"}, flush=True)
            report = {
                "device": device,
                "torch": torch.__version__,
                "ratios": ratios(results),
                "parts": results,
            }
            options.results.write_text(json.dumps(report, indent=1))
    print(f"{ratios(results)}\nThe results are in {options.results}")
    return int(any("not measured" in found or found.get("passed") is False for found in results.values()))


if __name__ == "__main__":
    sys.exit(main())
