"""Makes pairs from Alpaca's records by a rule: a record's own answer is chosen, and another's rejected.

    python benchmarks/preference_pairs.py ALPACA.json FOLDER               train.jsonl and held_out.jsonl
    python benchmarks/preference_pairs.py ALPACA.json FOLDER --shuffled    each label to train on by a coin

The other answer is the nearest in length, and each is as often chosen as rejected. So only how an answer fits
its prompt tells them apart. No prompt or answer that is held out is trained on.
"""

import argparse
import json
import random
from pathlib import Path

HELD_OUT_EVERY = 5


def pairs_of(records: list[dict[str, str]]) -> list[dict]:
    def turn(role: str, *parts: str) -> list[dict[str, str]]:
        return [{"role": role, "content": "\n\n".join(filter(None, parts))}]

    by_length = sorted(records, key=lambda record: len(record["output"]))
    pairs = []
    for first, second in zip(by_length[::2], by_length[1::2], strict=False):
        for own, other in ((first, second), (second, first)):
            if own["output"] and other["output"] and own["output"] != other["output"]:
                pairs.append(
                    {
                        "prompt": turn("user", own["instruction"], own.get("input", "")),
                        "chosen": turn("assistant", own["output"]),
                        "rejected": turn("assistant", other["output"]),
                    }
                )
    return pairs


def write_pairs(path: Path, pairs: list[dict]) -> None:
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shuffled", action="store_true")
    options = parser.parse_args()
    records = json.loads(options.data.read_bytes())
    held_out = pairs_of(records[::HELD_OUT_EVERY])
    training = pairs_of([record for n, record in enumerate(records) if n % HELD_OUT_EVERY])
    coin = random.Random(0)
    for pair in training:
        if options.shuffled and coin.random() < 0.5:
            pair.update(chosen=pair["rejected"], rejected=pair["chosen"])
    options.folder.mkdir(parents=True, exist_ok=True)
    write_pairs(options.folder / "train.jsonl", training)
    write_pairs(options.folder / "held_out.jsonl", held_out)
    print(f"{len(training):,} pairs to train on, and {len(held_out):,} held out")


if __name__ == "__main__":
    main()
