"""A model that lehr has no family for, under lehr and under transformers' Trainer, on a CPU.

    python benchmarks/general_path.py             StableLM, of bench-5m's size, on made-up text
    python benchmarks/general_path.py gpt_neox    or another model_type that has Llama's keys for its sizes

Both run transformers' layers: lehr at its defaults for a saved model, and the Trainer at its fastest.
"""

import argparse
from pathlib import Path

import torch
from contest import Contest, compare_speed
from harness import scratch, synthetic_run
from transformers import AutoConfig, AutoModelForCausalLM

from lehr.spec.general import GeneralSpec

VOCABULARY = 8192
SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "vocab_size": VOCABULARY}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "tie_word_embeddings": True}
SPECIAL_IDS = {"eos_token_id": 0, "bos_token_id": None, "pad_token_id": None}
WORK = {"tokens_per_step": 4096, "phases": [{"steps": 300, "seq_len": 256}]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model_type", nargs="?", default="stablelm")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=12, help="in each round")
    options = parser.parse_args()
    with scratch() as name:
        folder = Path(name)
        torch.manual_seed(0)
        config = AutoConfig.for_model(options.model_type, **SIZES, **SPECIAL_IDS)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / "base")
        run = synthetic_run(folder, VOCABULARY, model="./base", **WORK)
        contest = Contest(run, folder, "cpu", 1e-3, options.steps)
        job = contest.job
        if not isinstance(job.spec, GeneralSpec):
            parser.error(f"lehr has a family for {options.model_type}, so it does not take the general path")
        size = f"{job.spec.architecture} with {job.spec.parameter_count:,} parameters"
        print(f"{size} on {job.hardware.name}, torch {torch.__version__}")
        print(f"lehr: {job.run.precision}, compile {job.run.compile}, micro-batch {job.run.micro_batch}")
        compare_speed(contest, contest.fastest_peer(options.steps), options.steps, options.rounds)


if __name__ == "__main__":
    main()
