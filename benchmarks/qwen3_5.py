"""A Qwen3.5 hybrid beside transformers' Qwen3_5ForCausalLM under its Trainer, on a CPU.

    python benchmarks/qwen3_5.py

Both models have three DeltaNet layers to one of attention and 8,192 tokens, and train on made-up text.
Without bf16 in the CPU, both sides compute in fp32.
"""

import argparse
from pathlib import Path

import torch
import yaml
from contest import Contest, compare_speed
from harness import scratch, synthetic_run

HYBRID = {"layers": 4, "pattern": ["deltanet"] * 3 + ["attention"], "norm": "rms_offset", "qk_norm": True}
HYBRID |= {"attention_gate": True, "rope_share": 0.25, "heads": 4, "kv_heads": 2}
# A model, its rows in a step, and their length. The wider one has the published size of a head.
CASES = {
    "small": ({"hidden_size": 256, "key_heads": 4, "key_dim": 64}, 8, 256),
    "wide": ({"hidden_size": 512, "key_heads": 4, "value_heads": 8, "key_dim": 128}, 2, 1024),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8, help="in each round")
    parser.add_argument("--eager-peer", action="store_true", help="do not also try the peer compiled")
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    options = parser.parse_args()
    compilations = (0,) if options.eager_peer else (0, 1)
    for sizes, rows, length in (CASES[name] for name in options.cases):
        with scratch() as name:
            work = {"tokens_per_step": rows * length, "phases": [{"steps": 300, "seq_len": length}]}
            run = synthetic_run(Path(name), 8192, model=HYBRID | sizes, optimizer="adamw", **work)
            contest = Contest(run, Path(name), "cpu", 1e-3, options.steps)
            job = contest.job
            print(
                f"{job.spec.parameter_count:,} parameters on {job.hardware.name}, torch {torch.__version__}"
            )
            print(f"lehr: {job.run.precision}, compile {job.run.compile}, micro-batch {job.run.micro_batch}")
            setting = contest.fastest_peer(options.steps, compilations)
            compare_speed(contest, setting, options.steps, options.rounds)
            print("lehr's kernels:", yaml.safe_load((contest.output / "run.yaml").read_text())["kernels"])


if __name__ == "__main__":
    main()
