"""The peer in distillation: one of TRL's two trainers, on given samples in their order. Prints JSON.

DistillationTrainer always samples. Without `--max-tokens` it is handed the samples' answers in place of that.
"""

import argparse
import json
from pathlib import Path

import torch
from datasets import Dataset
from lora_peer import Clock
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq
from trl import DistillationConfig, DistillationTrainer
from trl.experimental.gkd import GKDConfig, GKDTrainer

IGNORED = -100


class OnGivenPrompts(DistillationTrainer):
    """A prompt is a sample's ids and labels."""

    def _tokenize_prompts(self, prompts: list[list[list[int]]]) -> tuple[list[list[int]], None, dict]:
        self.answers = [[label for label in labels if label != IGNORED] for _, labels in prompts]
        return [ids[: labels.count(IGNORED)] for ids, labels in prompts], None, {}


class OnGivenAnswers(OnGivenPrompts):
    def _generate_single_turn(self, *_, **__) -> list[list[int]]:
        return self.answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("student")
    parser.add_argument("teacher")
    parser.add_argument("samples", type=Path, help="a JSON array of `input_ids` and `labels`")
    parser.add_argument("output")
    parser.add_argument("--trainer", choices=["gkd", "distillation"], required=True)
    for name in ("rank", "samples-per-step", "samples-per-pass", "bf16", "max-tokens"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--rate", type=float, required=True)
    options = parser.parse_args()

    dtype = torch.bfloat16 if options.bf16 else torch.float32
    tokenizer = AutoTokenizer.from_pretrained(options.teacher)
    samples = json.loads(options.samples.read_text())
    settings = {
        "output_dir": options.output,
        "use_cpu": True,
        "bf16": bool(options.bf16),
        "num_train_epochs": 1,
        "learning_rate": options.rate,
        "per_device_train_batch_size": options.samples_per_pass,
        "gradient_accumulation_steps": options.samples_per_step // options.samples_per_pass,
        "gradient_checkpointing": False,
        "temperature": 1.0,
        "beta": 1.0 if options.max_tokens else 0.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    lora = LoraConfig(r=options.rank, lora_alpha=2 * options.rank, target_modules="all-linear")
    parts = {
        # Trained in bf16, a weight would lose any update below 1/256 of its size.
        "model": AutoModelForCausalLM.from_pretrained(
            options.student, dtype=dtype if options.rank else torch.float32
        ),
        "teacher_model": AutoModelForCausalLM.from_pretrained(options.teacher, dtype=dtype),
        "processing_class": tokenizer,
        "peft_config": lora if options.rank else None,
        "callbacks": [clock := Clock()],
    }
    if options.trainer == "gkd":
        trainer = GKDTrainer(
            args=GKDConfig(lmbda=0.0, train_sampling_strategy="sequential", max_length=None, **settings),
            train_dataset=Dataset.from_list(samples),
            data_collator=DataCollatorForSeq2Seq(tokenizer),
            **parts,
        )
    else:
        prompts = [{"prompt": [sample["input_ids"], sample["labels"]]} for sample in samples]
        trainer = (OnGivenPrompts if options.max_tokens else OnGivenAnswers)(
            args=DistillationConfig(
                shuffle_dataset=False, max_completion_length=options.max_tokens or None, **settings
            ),
            train_dataset=Dataset.from_list(prompts),
            **parts,
        )
    trainer.train()
    trainer.save_model()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    print(json.dumps({"step_seconds": clock.seconds, "losses": losses}))


if __name__ == "__main__":
    main()
