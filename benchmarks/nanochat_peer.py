"""The harder peer: nanochat's model and optimizer, from a checkout, on prepared rows.

Prints its step times as JSON. The rates and schedules are those of its `scripts/base_train.py` at 92d63d4.
"""

import argparse
import json
import math
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

RATES = {"embedding_lr": 0.3, "unembedding_lr": 0.008, "matrix_lr": 0.02, "scalar_lr": 0.5}
# Its own 40 steps and its rule for the decay are for batches a hundred times as large, and do worse here.
WARMUP_STEPS = 10
WEIGHT_DECAY = 0.1
DECAY_SHARE = 0.65
FINAL_RATE = 0.05
MOMENTUM_WARMUP_STEPS = 400

# For ablations: the parameters that switch a part off, with the values at which they do.
PARTS = {
    "value_embeddings": {"value_embeds.": 0.0},
    "smear": {"smear_lambda": 0.0},
    "shortcuts": {"resid_lambdas": 1.0, "x0_lambdas": 0.0, "backout_lambda": 0.0},
}


def build(checkout: Path, folder: Path, bf16: bool, device: str) -> torch.nn.Module:
    """With the width, depth and heads of the folder's config.json, and full attention."""
    os.environ["NANOCHAT_DTYPE"] = "bfloat16" if bf16 else "float32"  # read as it is imported
    sys.path.insert(0, str(checkout))
    from nanochat.gpt import GPT, GPTConfig

    sizes = json.loads((folder / "config.json").read_text())
    config = GPTConfig(
        sequence_len=sizes["max_position_embeddings"],
        vocab_size=sizes["vocab_size"],
        n_layer=sizes["num_hidden_layers"],
        n_head=sizes["num_attention_heads"],
        n_kv_head=sizes["num_key_value_heads"],
        n_embd=sizes["hidden_size"],
        window_pattern="L",
    )
    model = GPT(config).to(device)
    model.init_weights()
    return model


def load(checkout: Path, folder: Path, device: str) -> torch.nn.Module:
    """What the last run in this folder trained, in fp32."""
    model = build(checkout, folder, bf16=False, device=device)
    model.load_state_dict(load_file(folder / "nanochat.safetensors"))
    return model.eval()


def switch_off(model: torch.nn.Module, parts: list[str]) -> list[torch.Tensor]:
    """Returns the parameters that must stay as they are now."""
    values = {prefix: value for part in parts for prefix, value in PARTS[part].items()}
    fixed = []
    for prefix, value in values.items():
        matches = [weight for name, weight in model.named_parameters() if name.startswith(prefix)]
        if not matches:
            raise SystemExit(f"This nanochat has no `{prefix}`. Check out 92d63d4.")
        fixed += [torch.nn.init.constant_(weight, value) for weight in matches]
    return fixed


def follow_schedules(optimizer: torch.optim.Optimizer, done: int, steps: int) -> None:
    decay_start = steps - round(DECAY_SHARE * steps)
    decayed = max(0.0, (done - decay_start) / (steps - decay_start))
    share = (done + 1) / WARMUP_STEPS if done < WARMUP_STEPS else 1 - (1 - FINAL_RATE) * decayed
    is_rising = done < MOMENTUM_WARMUP_STEPS
    momentum = 0.85 + 0.12 * done / MOMENTUM_WARMUP_STEPS if is_rising else 0.97 - 0.07 * decayed
    for group in optimizer.param_groups:
        group["lr"] = group["initial_lr"] * share
        if group["kind"] == "muon":
            group["momentum"] = momentum
            group["weight_decay"] = WEIGHT_DECAY * (1 + math.cos(math.pi * done / steps)) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds config.json, rows.npy and labels.npy")
    parser.add_argument("--checkout", type=Path, required=True)
    for name in ("steps", "stop-after", "rows", "micro-batch", "compile", "bf16"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--device", required=True)
    parser.add_argument("--rate", type=float, default=1.0, help="a factor on all its reference rates")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--without", default="", help=f"some of {', '.join(PARTS)}, with commas")
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    model = build(options.checkout, options.folder, bool(options.bf16), options.device)
    fixed = switch_off(model, options.without.split(",") if options.without else [])
    values = [weight.detach().clone() for weight in fixed]
    optimizer = model.setup_optimizer(**{name: rate * options.rate for name, rate in RATES.items()})
    forward = torch.compile(model, dynamic=False) if options.compile else model
    rows = torch.from_numpy(np.load(options.folder / "rows.npy")).to(options.device)
    labels = torch.from_numpy(np.load(options.folder / "labels.npy")).clamp(min=-1).to(options.device)

    step_seconds = []
    for done in range(options.stop_after):
        started = time.perf_counter()
        for first in range(done * options.rows, (done + 1) * options.rows, options.micro_batch):
            taken = slice(first, first + options.micro_batch)
            loss = forward(rows[taken], labels[taken])
            (loss * (options.micro_batch / options.rows)).backward()
        follow_schedules(optimizer, done, options.steps)
        optimizer.step()
        model.zero_grad()
        for weight, value in zip(fixed, values, strict=True):
            weight.data.copy_(value)
        print(done + 1, loss.item(), file=sys.stderr)  # it waits for each loss, as its own loop does
        step_seconds.append(time.perf_counter() - started)
    if options.stop_after == options.steps:
        save_file(model.state_dict(), options.folder / "nanochat.safetensors")
    device_peak = torch.cuda.max_memory_allocated() if options.device != "cpu" else None
    print(json.dumps({"step_seconds": step_seconds[1:], "device_peak": device_peak}))


if __name__ == "__main__":
    main()
