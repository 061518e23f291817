"""The peak memory of a whole `lehr train` with LoRA on a CPU, beside the size of the base's bf16 weights.

    python benchmarks/frozen_memory.py [--shape tinyllama] [--base bf16]

The base has a published model's shape and random weights. The run makes two steps of short rows, and then
writes its checkpoint and its export in fp32 and reads that back. It needs 8 GB of disk.
"""

import argparse
import shutil
from pathlib import Path

import torch
import transformers
from harness import launch, scratch, synthetic_run

from lehr.checkpoint.shards import write_in_turn

SHAPES = {
    "llama-3.2-1b": transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    ),
    "tinyllama": transformers.LlamaConfig(
        vocab_size=32000,
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=22,
        num_attention_heads=32,
        num_key_value_heads=4,
    ),
    "pythia-1b": transformers.GPTNeoXConfig(  # which lehr leaves to transformers
        vocab_size=50304,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=8,
    ),
}
WORDS = 8000


def write_base(folder: Path, config: transformers.PreTrainedConfig, device: str = "cpu") -> int:
    """Returns the bytes of its weights, which are drawn on `device`."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    outline = dict(model.named_parameters())

    def drawn(key: str) -> torch.Tensor:
        is_gain = outline[key].ndim == 1 and key.endswith("weight")
        return torch.empty(outline[key].shape, device=device).normal_(float(is_gain), 0.02).bfloat16().cpu()

    model.config.save_pretrained(folder)
    write_in_turn(folder / "model.safetensors", outline, drawn)
    return sum(weight.nbytes for weight in outline.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.2-1b")
    parser.add_argument("--base", choices=["nf4", "bf16", "fp32"], default="nf4")
    parser.add_argument("--seq-len", type=int, default=128)
    arguments = parser.parse_args()

    with scratch() as name:
        folder = Path(name)
        weight_bytes = write_base(folder / "base", SHAPES[arguments.shape])
        run = synthetic_run(
            folder,
            WORDS,
            model="base",
            tokenizer=None,
            output="out",
            device="cpu",
            lora={"rank": 16, "base": arguments.base},
            tokens_per_step=arguments.seq_len,
            phases=[{"steps": 2, "seq_len": arguments.seq_len}],
        )
        shutil.move(folder / "tokenizer.json", folder / "base")
        finished = launch("lehr", "train", run)
    print(
        f"{arguments.shape} on {arguments.base}: a peak of {finished.peak_bytes / 1e9:.2f} GB, "
        f"and {weight_bytes / 1e9:.2f} GB of weights in bf16"
    )


if __name__ == "__main__":
    main()
