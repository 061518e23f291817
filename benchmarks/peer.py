"""The peer: transformers' Trainer on a prepared model and rows. Prints its step times as JSON."""

import argparse
import json
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)


class Clock(TrainerCallback):
    def __init__(self, stop_after: int) -> None:
        self.ticks, self.stop_after = [], stop_after

    def on_step_end(self, args, state, control, **_) -> None:
        if args.device.type == "cuda":  # events time the device without making the host wait
            self.ticks.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
        else:
            self.ticks.append(time.perf_counter())
        control.should_training_stop |= state.global_step >= self.stop_after

    def step_seconds(self) -> list[float]:
        if isinstance(self.ticks[0], float):
            return [after - before for before, after in pairwise(self.ticks)]
        torch.cuda.synchronize()
        return [before.elapsed_time(after) / 1000 for before, after in pairwise(self.ticks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds config.json and rows.npy; the model is saved here")
    for name in ("steps", "stop-after", "rows", "micro-batch", "compile", "bf16"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--rate", type=float, required=True)
    parser.add_argument("--device", required=True)
    parser.add_argument("--experts", help="transformers' implementation of them")
    options = parser.parse_args()

    set_seed(0)
    config = AutoConfig.from_pretrained(options.folder, use_cache=False)
    model = AutoModelForCausalLM.from_config(config, experts_implementation=options.experts)
    rows, clock = torch.from_numpy(np.load(options.folder / "rows.npy")), Clock(options.stop_after)
    arguments = TrainingArguments(
        str(options.folder / "trainer"),
        use_cpu=options.device == "cpu",
        max_steps=options.steps,
        per_device_train_batch_size=options.micro_batch,
        gradient_accumulation_steps=options.rows // options.micro_batch,
        learning_rate=options.rate,
        adam_beta2=0.95,
        weight_decay=0.1,
        max_grad_norm=1.0,
        warmup_steps=options.steps // 20,
        lr_scheduler_type="warmup_stable_decay",
        lr_scheduler_kwargs={"num_decay_steps": int(0.4 * options.steps), "decay_type": "linear"},
        optim="adamw_torch_fused",
        bf16=bool(options.bf16),
        torch_compile=bool(options.compile),
        logging_nan_inf_filter=False,  # it would make the host wait at every step
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    Trainer(model, arguments, train_dataset=dataset, callbacks=[clock]).train()
    if options.stop_after == options.steps:
        model.save_pretrained(options.folder / "final")
    device_peak = torch.cuda.max_memory_allocated() if options.device != "cpu" else None
    print(json.dumps({"step_seconds": clock.step_seconds(), "device_peak": device_peak}))


if __name__ == "__main__":
    main()
