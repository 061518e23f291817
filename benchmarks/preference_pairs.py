"""Makes pairs from Alpaca's records by a rule, as train.jsonl and held_out.jsonl.

    python benchmarks/preference_pairs.py ALPACA.json FOLDER                 the right answer is chosen
    python benchmarks/preference_pairs.py ALPACA.json FOLDER --lower-case    one in small letters is

A right answer is a record's own, against that of the record which is nearest in length. Each is as often
chosen as rejected, so only how it fits its prompt tells them apart. Small letters are preferred to the same
answer as it is written, which no model does of itself. No record that is held out is trained on.
"""

import argparse
import json
from pathlib import Path

HELD_OUT_EVERY = 5


def pair_for(record: dict[str, str], chosen: str, rejected: str) -> dict:
    prompt = "\n\n".join(filter(None, [record["instruction"], record.get("input")]))
    return {
        "prompt": [{"role": "user", "content": prompt}],
        "chosen": [{"role": "assistant", "content": chosen}],
        "rejected": [{"role": "assistant", "content": rejected}],
    }


def pairs_of(records: list[dict[str, str]]) -> list[dict]:
    by_length = sorted(records, key=lambda record: len(record["output"]))
    return [
        pair_for(own, own["output"], other["output"])
        for first, second in zip(by_length[::2], by_length[1::2], strict=False)
        for own, other in ((first, second), (second, first))
        if own["output"] and other["output"] and own["output"] != other["output"]
    ]


def lower_case_pairs_of(records: list[dict[str, str]]) -> list[dict]:
    with_capitals = (record for record in records if record["output"] != record["output"].lower())
    return [pair_for(record, record["output"].lower(), record["output"]) for record in with_capitals]


def write_pairs(path: Path, pairs: list[dict]) -> None:
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--lower-case", action="store_true")
    options = parser.parse_args()
    records = json.loads(options.data.read_bytes())
    rule = lower_case_pairs_of if options.lower_case else pairs_of
    held_out = rule(records[::HELD_OUT_EVERY])
    training = rule([record for n, record in enumerate(records) if n % HELD_OUT_EVERY])
    options.folder.mkdir(parents=True, exist_ok=True)
    write_pairs(options.folder / "train.jsonl", training)
    write_pairs(options.folder / "held_out.jsonl", held_out)
    print(f"{len(training):,} pairs to train on, and {len(held_out):,} held out")


if __name__ == "__main__":
    main()
