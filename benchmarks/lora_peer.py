"""The peer in LoRA: TRL's SFTTrainer with peft, on given samples in their order. Prints its steps as JSON."""

import argparse
import json
import time
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback
from trl import SFTConfig, SFTTrainer


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_train_begin(self, *_, **__) -> None:
        self.last = time.perf_counter()

    def on_step_end(self, config: SFTConfig, *_, **__) -> None:
        if not config.use_cpu:
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.seconds.append(now - self.last)
        self.last = now


def load_model(name: str, dtype: torch.dtype, nf4: bool, device: str) -> torch.nn.Module:
    quantization = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    options = {"quantization_config": quantization, "device_map": device} if nf4 else {}
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("samples", type=Path, help="a JSON array of `input_ids` and `labels`")
    parser.add_argument("output")
    for name in ("rank", "samples-per-step", "samples-per-pass", "bf16", "nf4", "padding-free", "compile"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--rate", type=float, required=True)
    parser.add_argument("--recompute", type=int, default=0)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    on_cpu = options.device == "cpu"
    dtype = torch.bfloat16 if options.bf16 else torch.float32 if on_cpu else torch.float16

    config = SFTConfig(
        options.output,
        use_cpu=on_cpu,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        num_train_epochs=1,
        learning_rate=options.rate,
        per_device_train_batch_size=options.samples_per_pass,
        gradient_accumulation_steps=options.samples_per_step // options.samples_per_pass,
        train_sampling_strategy="sequential",
        padding_free=bool(options.padding_free),
        max_length=None,
        gradient_checkpointing=bool(options.recompute),
        torch_compile=bool(options.compile),
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = SFTTrainer(
        load_model(options.model, dtype, options.nf4, options.device),
        config,
        train_dataset=Dataset.from_list(json.loads(options.samples.read_text())),
        peft_config=LoraConfig(r=options.rank, lora_alpha=2 * options.rank, target_modules="all-linear"),
        callbacks=[clock := Clock()],
    )
    trainer.train()
    trainer.save_model()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    device_peak = 0 if on_cpu else torch.cuda.max_memory_allocated()
    print(json.dumps({"step_seconds": clock.seconds, "losses": losses, "device_peak": device_peak}))


if __name__ == "__main__":
    main()
