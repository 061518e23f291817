"""LoRA on Llama-3-8B's shape with random weights: lehr beside TRL with peft, for `gpu.py`.

Both sides take the same rows and run as on a small card: a row a micro-batch, and every block recomputed.
"""

import json
import shutil
import statistics
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import transformers
from contest import WARM_STEPS, Contest
from frozen_memory import WORDS, write_base
from harness import launch, read_metrics, synthetic_run

RANK = 16
ROWS_PER_STEP = 2
STEPS = 6
LLAMA_3_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
REHEARSED = LLAMA_3_8B | {
    "vocab_size": WORDS,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
}


class LargeLora:
    def __init__(self, folder: Path, device: str, seq_len: int, rehearses: bool) -> None:
        self.folder = folder
        self.base = folder / "base"
        self.device = device
        self.seq_len = seq_len
        self.shape = REHEARSED if rehearses else LLAMA_3_8B

    @cached_property
    def contest(self) -> Contest:
        """Writes the base, which takes 16 GB of disk."""
        write_base(self.base, transformers.LlamaConfig(**self.shape, eos_token_id=0), self.device)
        run = synthetic_run(
            self.folder,
            WORDS,
            model=self.base.name,
            tokenizer=None,
            lora={"rank": RANK},
            optimizer="adamw",
            micro_batch=1,
            recompute="full",
            export="bf16",
            tokens_per_step=ROWS_PER_STEP * self.seq_len,
            phases=[{"steps": 2000, "seq_len": self.seq_len}],
        )
        shutil.move(self.folder / "tokenizer.json", self.base)
        tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
        (self.base / "tokenizer_config.json").write_text(json.dumps(tokenizer))
        return Contest(run, self.folder, self.device, peer_rate=0.0, rows_for_steps=0)

    def lehr(self, base: str) -> dict:
        """The first loss is from before any update, so it shows that both sides compute the same."""
        measured = self.contest.lehr(f"lora.base={base}", "--stop-after", STEPS)
        output = self.contest.output
        return {
            "tokens_per_second": measured.tokens_per_second,
            "peak_bytes": measured.peak_bytes,
            "first_loss": read_metrics(output)[0]["loss"],
            "run": (output / "run.yaml").read_text(),
        }

    def peer(self, base: str) -> dict:
        needed = ("trl", "peft", "bitsandbytes") if base == "nf4" else ("trl", "peft")
        if missing := [name for name in needed if not find_spec(name)]:
            return {"skipped": f"it needs `pip install {' '.join(missing)}`"}
        job = self.contest.job
        batches = job.batches()
        rows = [row for step in range(1, STEPS + 1) for row in batches[step].input_ids.tolist()]
        samples = self.folder / "samples.json"
        samples.write_text(json.dumps([{"input_ids": row, "labels": row} for row in rows]))
        options = {
            "rank": RANK,
            "samples-per-step": ROWS_PER_STEP,
            "samples-per-pass": 1,
            "bf16": int(job.hardware.has_bf16),
            "nf4": int(base == "nf4"),
            "padding-free": 0,
            "compile": 0,
            "recompute": 1,
            "rate": job.plan.phases[0].schedule.peak,
            "device": self.device,
        }
        flags = (f"--{name}={value}" for name, value in options.items())
        done = launch("lora_peer", self.base, samples, self.folder / "trl", *flags)
        result = json.loads(done.output.splitlines()[-1])
        seconds = statistics.median(result["step_seconds"][WARM_STEPS:])
        return {
            "tokens_per_second": ROWS_PER_STEP * self.seq_len / seconds,
            "peak_bytes": result["device_peak"] or done.peak_bytes,
            "first_loss": result["losses"][0],
        }
