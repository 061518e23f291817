"""The peer in DPO: TRL's DPOTrainer, on given pairs in their order. Prints its time and losses as JSON."""

import argparse
import json
import time
from pathlib import Path

import torch
from datasets import Dataset
from lora_peer import Clock
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer


class OnIds(DPOTrainer):
    reference_seconds = 0.0

    def _prepare_dataset(self, dataset: Dataset, *_: object) -> Dataset:
        return dataset

    def _precompute_ref_logps(self, *arguments: object) -> Dataset:
        started = time.perf_counter()
        dataset = super()._precompute_ref_logps(*arguments)
        self.reference_seconds += time.perf_counter() - started
        return dataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("pairs", type=Path, help="a JSON array of `prompt_ids`, `chosen_ids`, `rejected_ids`")
    parser.add_argument("output")
    for name in ("rank", "pairs-per-step", "pairs-per-pass", "bf16", "precompute", "pad-to"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--rate", type=float, required=True)
    options = parser.parse_args()

    config = DPOConfig(
        options.output,
        use_cpu=True,
        bf16=bool(options.bf16),
        num_train_epochs=1,
        learning_rate=options.rate,
        per_device_train_batch_size=options.pairs_per_pass,
        gradient_accumulation_steps=options.pairs_per_step // options.pairs_per_pass,
        train_sampling_strategy="sequential",
        precompute_ref_log_probs=bool(options.precompute),
        pad_to_multiple_of=options.pad_to,
        max_length=None,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    # Weights that are trained stay in fp32 on both sides: in bf16, updates as small as DPO's would be lost.
    dtype = torch.bfloat16 if options.bf16 and options.rank else torch.float32
    lora = LoraConfig(r=options.rank, lora_alpha=2 * options.rank, target_modules="all-linear")
    trainer = OnIds(
        AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype),
        args=config,
        train_dataset=Dataset.from_list(json.loads(options.pairs.read_text())),
        peft_config=lora if options.rank else None,
        callbacks=[clock := Clock()],
    )
    trainer.train()
    trainer.save_model()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    print(json.dumps({"seconds": trainer.reference_seconds + sum(clock.seconds), "losses": losses}))


if __name__ == "__main__":
    main()
