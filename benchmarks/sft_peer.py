"""The peer in fine-tuning: TRL's SFTTrainer, for one epoch. Prints its time and supervised tokens as JSON."""

import argparse
import json
import time
from pathlib import Path

from datasets import Dataset
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer


class Clock(TrainerCallback):
    def on_train_begin(self, *_, **__) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_, **__) -> None:
        self.seconds = time.perf_counter() - self.began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path, help="Alpaca records in a JSON array")
    parser.add_argument("output")
    parser.add_argument("--bf16", type=int, required=True)
    parser.add_argument("--settings", type=json.loads, default={}, help="of SFTConfig, as JSON")
    options = parser.parse_args()

    # In this form it trains on the answers alone, as lehr does.
    records = [
        {
            "prompt": [
                {"role": "user", "content": "\n".join(filter(None, (row["instruction"], row["input"])))}
            ],
            "completion": [{"role": "assistant", "content": row["output"]}],
        }
        for row in json.loads(options.data.read_text(encoding="utf-8"))
    ]
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    config = SFTConfig(
        options.output, use_cpu=True, bf16=bool(options.bf16), num_train_epochs=1, **quiet | options.settings
    )
    trainer = SFTTrainer(
        str(options.model), config, train_dataset=Dataset.from_list(records), callbacks=[clock := Clock()]
    )
    supervised = sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in trainer.get_train_dataloader())
    trainer.train()
    print(json.dumps({"seconds": clock.seconds, "supervised": supervised}))


if __name__ == "__main__":
    main()
