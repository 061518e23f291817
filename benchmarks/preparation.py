"""Preparing text beside the tokenizer library's own batch call, and its memory at ten times the text.

python benchmarks/preparation.py TEXT TOKENIZER
"""

import argparse
import json
import shutil
import time
from pathlib import Path

from harness import launch, scratch, spread

from lehr.config.run import Source
from lehr.corpus.recognise import list_records
from lehr.data.cache import Cache
from lehr.data.discover import discover
from lehr.data.kinds.text import TextData
from lehr.data.prepare import Preparer
from lehr.data.readers import read
from lehr.data.source import Lookup
from lehr.data.tokenizer import Tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    source = Source((str(options.text),))
    texts = ["".join(record.blocks) for file in discover(source)[0] for record in read(file, source)]

    with scratch() as name:
        folder, library, ours = Path(name), [], []
        for number in range(options.rounds):
            backend = Tokenizer.load(options.tokenizer).backend
            started = time.perf_counter()
            encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
            library.append(sum(map(len, encodings)) / (time.perf_counter() - started))

            # From the file to the synced store: hashing, reading, tokenizing and writing.
            cache, tokenizer = Cache(str(folder / f"cache-{number}")), Tokenizer.load(options.tokenizer)
            started = time.perf_counter()
            listing = list_records("text", source, Lookup(cache, holdout_buckets=100))
            TextData(listing, listing.segments).stored(Preparer(cache, tokenizer, []))
            ours.append(sum(map(len, encodings)) / (time.perf_counter() - started))
        print(f"library, text in memory: {spread(library, ',.0f')} tokens/s")
        print(f"lehr, file to store: {spread(ours, ',.0f')} tokens/s")
        print("speed ratio", spread([a / b for a, b in zip(ours, library, strict=True)]), flush=True)

        for copies in (1, 10):
            with (folder / "text.jsonl").open("w") as file:
                file.writelines(json.dumps({"text": text}) + "\n" for _ in range(copies) for text in texts)
            shutil.rmtree(folder / "cache", ignore_errors=True)
            flags = (
                "--data",
                folder / "text.jsonl",
                "--tokenizer",
                options.tokenizer,
                "--output",
                folder / "run",
            )
            done = launch("lehr", "prepare", *flags, f"cache={folder / 'cache'}")
            print(f"lehr prepare, text x {copies}: peak {done.peak_bytes / 1e6:.0f} MB, {done.seconds:.1f} s")


if __name__ == "__main__":
    main()
