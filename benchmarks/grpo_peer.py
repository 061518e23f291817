"""The peer in GRPO: TRL's GRPOTrainer, on given prompts in their order. Prints its steps as JSON."""

import argparse
import json
from pathlib import Path

import torch
from datasets import Dataset
from grpo_reward import vowels
from lora_peer import Clock, load_model
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer


def reward(completions: list[list[dict]], **_) -> list[float]:
    return [vowels("", turns[-1]["content"], {}) for turns in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path, help="a JSON array of strings")
    parser.add_argument("output")
    for name in ("rank", "prompts-per-step", "group", "max-tokens", "answers-per-pass", "bf16", "autocast"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--rate", type=float, required=True)
    parser.add_argument("--sampler", choices=["dynamic", "static", "continuous"], required=True)
    options = parser.parse_args()

    config = GRPOConfig(
        options.output,
        use_cpu=True,
        bf16=bool(options.bf16 and options.autocast),
        num_train_epochs=1,
        learning_rate=options.rate,
        num_generations=options.group,
        max_completion_length=options.max_tokens,
        per_device_train_batch_size=options.answers_per_pass,
        gradient_accumulation_steps=options.prompts_per_step * options.group // options.answers_per_pass,
        scale_rewards="none",
        shuffle_dataset=False,
        cache_implementation="static" if options.sampler == "static" else None,
        use_transformers_continuous_batching=options.sampler == "continuous",
        # Room for all answers at once. Left open, it would take a share of all free memory.
        transformers_continuous_batching_config={"num_blocks": 2 * options.prompts_per_step * options.group},
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    prompts = [[{"role": "user", "content": text}] for text in json.loads(options.prompts.read_text())]
    lora = (
        LoraConfig(r=options.rank, lora_alpha=2 * options.rank, target_modules="all-linear")
        if options.rank
        else None
    )
    trainer = GRPOTrainer(
        load_model(options.model, torch.bfloat16 if options.bf16 else torch.float32, nf4=False, device="cpu"),
        reward,
        config,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        peft_config=lora,
        callbacks=[clock := Clock()],
    )
    trainer.train()
    trainer.save_model()
    lines = [line for line in trainer.state.log_history if "reward" in line]
    result = {
        "step_seconds": clock.seconds,
        "answer_lengths": [line["completions/mean_length"] for line in lines],
        "uniform_groups": [line["frac_reward_zero_std"] for line in lines],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
