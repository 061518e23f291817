"""A mixture of experts beside transformers' Trainer and beside lehr's dense model, in one run.

    python benchmarks/experts.py RUN                       tokens/s and peak memory, in alternating rounds
    python benchmarks/experts.py RUN --loss --rounds 0     held-out loss of the mixture and the dense model

RUN is a dense model's run file with one phase. Without one, the 5m model trains on made-up text.
Its feed-forward layers become 16 experts of half their size, of which a token meets two.
"""

import argparse
import json
import subprocess
import time
from functools import partial
from itertools import product
from pathlib import Path

import harness
import torch
from contest import WARM_STEPS, Contest, Measured
from harness import read_metrics, scratch, spread, synthetic_run

import lehr
from lehr.formats.families import mixtral
from lehr.resolve.inputs import Inputs
from lehr.resolve.resolver import resolve

MIXTURE = ("model.experts=16", "model.active_experts=2")
IMPLEMENTATIONS = ("grouped_mm", "eager", "batched_mm")
TRIAL_STEPS = WARM_STEPS + 3
PATIENCE = 2  # an uncompiled trial may take this many times as long as the first
WORTH_COMPILING = 0.5  # of the best uncompiled speed

Setting = dict[str, int | str]


def give_peer_a_mixture(contest: Contest) -> None:
    """A Mixtral, transformers' plainest mixture, of the same sizes. It is spared all balancing."""
    run = lehr.load_run(contest.run, *MIXTURE, "model.router=softmax", output=str(contest.output))
    spec = resolve(run, Inputs("read")).spec
    config = mixtral.FAMILY.write(spec, contest.phase.seq_len) | {"output_router_logits": False}
    (contest.folder / "config.json").write_text(json.dumps(config))
    print(f"{spec.parameter_count:,} parameters, {spec.active_parameter_count:,} of them active")


def trial(contest: Contest, setting: Setting, seconds: float | None = None) -> Measured | None:
    harness.deadline = seconds and time.monotonic() + seconds
    try:
        measured = contest.peer(setting, TRIAL_STEPS)
        print(f"peer {setting}: {measured.tokens_per_second:,.0f} tokens/s", flush=True)
        return measured
    except subprocess.TimeoutExpired:
        print(f"peer {setting}: given up after {seconds:.0f} s", flush=True)
    except RuntimeError as error:  # out of memory, or no compiler
        print(f"peer {setting} failed: {str(error).strip().splitlines()[-1]}", flush=True)
    finally:
        harness.deadline = None
    return None


def fastest_peer(contest: Contest) -> Setting:
    """`batched_mm` copies an expert's weights for each token, so on a CPU it gets one row at a time."""
    tried: list[tuple[Measured, Setting]] = []
    precisions = sorted({0, int(contest.job.hardware.has_bf16)})
    for bf16, experts in product(precisions, IMPLEMENTATIONS):
        rows = 1 if experts == "batched_mm" and contest.device == "cpu" else contest.phase.rows_per_step
        setting: Setting = {"experts": experts, "compile": 0, "bf16": bf16, "micro-batch": rows}
        if measured := trial(contest, setting, PATIENCE * tried[0][0].seconds if tried else None):
            tried.append((measured, setting))
    best = max(measured.tokens_per_second for measured, _ in tried)
    for setting in [each for found, each in tried if found.tokens_per_second >= WORTH_COMPILING * best]:
        if measured := trial(contest, setting | {"compile": 1}):
            tried.append((measured, setting | {"compile": 1}))
    return max(tried, key=lambda pair: pair[0].tokens_per_second)[1]


def compare_speed(contest: Contest, setting: Setting, steps: int, rounds: int) -> None:
    sides = {
        "mixture": partial(contest.lehr, "--stop-after", steps, *MIXTURE),
        "mixture with AdamW": partial(contest.lehr, "--stop-after", steps, *MIXTURE, "optimizer=adamw"),
        "dense": partial(contest.lehr, "--stop-after", steps),
        "peer": partial(contest.peer, setting, steps),
    }
    found: dict[str, list[Measured]] = {name: [] for name in sides}
    for number in range(1, rounds + 1):
        for name, side in sides.items():
            found[name].append(side())
        speeds = (f"{name} {each[-1].tokens_per_second:,.0f}" for name, each in found.items())
        print(f"round {number}:", ", ".join(speeds), flush=True)
    for name, side in found.items():
        speed = spread([one.tokens_per_second for one in side], ",.0f")
        print(f"{name}: {speed} tokens/s, peak {spread([one.peak_bytes / 1e6 for one in side], ',.0f')} MB")
    for name, beside in [("mixture", "peer"), ("mixture", "dense"), ("mixture with AdamW", "peer")]:
        pairs = list(zip(found[name], found[beside], strict=True))
        speed = spread([ours.tokens_per_second / other.tokens_per_second for ours, other in pairs])
        memory = spread([ours.peak_bytes / other.peak_bytes for ours, other in pairs])
        print(f"{name} to {beside}: speed ratio {speed}, memory ratio {memory}", flush=True)


def compare_loss(contest: Contest, steps: int) -> None:
    for name, overrides in {"mixture": MIXTURE, "dense": ()}.items():
        done = contest.lehr(f"phases.0.steps={steps}", "eval.enabled=true", *overrides)
        loss = read_metrics(contest.output)[-1]["eval_loss"]
        print(f"{name}: held-out loss {loss:.4f} after {steps:,} steps and {done.seconds:,.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", nargs="?", type=Path)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8, help="in each round")
    parser.add_argument("--loss", type=int, nargs="?", const=1000, metavar="STEPS", help="by default 1,000")
    parser.add_argument("--peer-rate", type=float, default=1e-3)
    options = parser.parse_args()
    with scratch() as name:
        folder = Path(name)
        phases = [{"steps": 300, "seq_len": 256}]
        run = options.run or synthetic_run(folder, 8192, model="5m", tokens_per_step=4096, phases=phases)
        device = "cuda" if options.gpu else "cpu"
        contest = Contest(run, folder, device, options.peer_rate, max(options.steps, TRIAL_STEPS))
        print(f"{contest.job.hardware.name}, torch {torch.__version__}, lehr in {contest.job.run.precision}")
        if options.rounds:
            give_peer_a_mixture(contest)
            compare_speed(contest, fastest_peer(contest), options.steps, options.rounds)
        if options.loss:
            compare_loss(contest, options.loss)


if __name__ == "__main__":
    main()
