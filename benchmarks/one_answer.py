"""Greedy generation from a cache on a CPU, in fp32, beside transformers' `generate` on the exported model.

python benchmarks/one_answer.py
"""

import argparse
import time
from functools import partial
from pathlib import Path

import torch
from harness import launch, scratch, spread, synthetic_run
from transformers import AutoModelForCausalLM

from lehr.generation import Sampling, generate_ids
from lehr.saved import SavedModel

MODELS = {
    "5m": "5m",
    "100m": "100m",
    "mamba": {"mixer": "mamba", "hidden_size": 128, "layers": 4, "ffn_size": 0},
}
PROMPT, NEW_TOKENS = list(range(1, 65)), 128


def compare(name: str, folder: Path, rounds: int) -> None:
    phases = [{"steps": 1, "seq_len": 256}]
    run = synthetic_run(folder, 8192, model=MODELS[name], tokens_per_step=256, phases=phases, lr=1e-6)
    launch("lehr", "train", run, "device=cpu", f"output={folder / 'out'}")
    saved, peer = (
        SavedModel.open(str(folder / "out")),
        AutoModelForCausalLM.from_pretrained(folder / "out/final"),
    )
    model, tokenizer, sampling = saved.load("cpu"), saved.tokenizer(), Sampling(NEW_TOKENS, temperature=0)
    theirs = partial(peer.generate, torch.tensor([PROMPT]), max_new_tokens=NEW_TOKENS, do_sample=False)
    sides = {
        "lehr": lambda: list(generate_ids(model, tokenizer, PROMPT, sampling)),
        "transformers": lambda: theirs()[0, len(PROMPT) :].tolist(),
    }
    ours = sides["lehr"]()
    assert ours == sides["transformers"]() and len(ours) == NEW_TOKENS, "the texts differ, or end early"
    speeds: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(rounds):
        for side, generate in sides.items():
            started = time.perf_counter()
            speeds[side].append(len(generate()) / (time.perf_counter() - started))
    found = ", ".join(f"{side} {spread(each, ',.0f')}" for side, each in speeds.items())
    print(f"{name}: {found} tokens/s, ratio", spread([a / b for a, b in zip(*speeds.values(), strict=True)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    for name in MODELS:
        with scratch() as folder:
            compare(name, Path(folder), rounds)


if __name__ == "__main__":
    main()
