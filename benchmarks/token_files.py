"""The time and memory to the first batch of a 100 GB set of token files, beside a small one.

    python benchmarks/token_files.py

The ids are sparse files, which take no room. The indexes are real, with a document every 1,000 tokens, and
take up to 1 GB. Before every other round the files are dropped from the page cache, where the platform can.
"""

import argparse
import os
import struct
from pathlib import Path

import numpy as np
import yaml
from harness import Finished, launch, scratch, spread

DOCUMENT, SHARDS, BLOCK = 1000, 100, 2**20


def sparse(path: Path, tokens: int, header: bytes = b"") -> None:
    path.write_bytes(header)
    os.truncate(path, len(header) + 2 * tokens)


def megatron(folder: Path, tokens: int) -> None:
    count = tokens // DOCUMENT
    sparse(folder / "set.bin", tokens)
    with (folder / "set.idx").open("wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, count, count + 1))
        np.full(count, DOCUMENT, "<i4").tofile(file)
        for total, factor in ((count, 2 * DOCUMENT), (count + 1, 1)):
            for start in range(0, total, BLOCK):
                (np.arange(start, min(total, start + BLOCK), dtype="<i8") * factor).tofile(file)


def datatrove(folder: Path, tokens: int) -> None:
    shards = SHARDS if tokens > 10**9 else 1
    for path in (folder / f"{number:05}.ds" for number in range(shards)):
        sparse(path, tokens // shards)
        np.arange(DOCUMENT, tokens // shards + 1, DOCUMENT, dtype="<u8").tofile(f"{path}.index")


def llmc(folder: Path, tokens: int) -> None:
    each = min(tokens, 10**8)
    for number in range(tokens // each):
        sparse(folder / f"train_{number:06}.bin", each, struct.pack("<3i1012x", 20240520, 1, each))


def bare(folder: Path, tokens: int) -> None:
    sparse(folder / "train.bin", tokens)


def first_batch(folder: Path, cold: bool) -> Finished:
    for path in (folder / "set").iterdir() if cold and hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return launch("lehr", "batch", folder / "run.yaml", "--json")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--gigabytes", type=int, default=100)
    options = parser.parse_args()
    run = {"model": "5m", "sources": {"set": "set"}, "tokens_per_step": 64 * 2048, "device": "cpu"}
    run |= {"phases": [{"steps": 1000, "seq_len": 2048}]}
    for write in (megatron, datatrove, llmc, bare):
        with scratch() as small, scratch() as large:
            for name, tokens in ((small, 10**6), (large, options.gigabytes * 10**9 // 2)):
                Path(name, "set").mkdir()
                write(Path(name, "set"), tokens)
                Path(name, "run.yaml").write_text(yaml.safe_dump(run))
            pairs = [
                [first_batch(Path(name), n % 2 == 1) for name in (small, large)]
                for n in range(options.rounds)
            ]
        seconds = [second.seconds - first.seconds for first, second in pairs]
        megabytes = [(second.peak_bytes - first.peak_bytes) / 1e6 for first, second in pairs]
        usual = spread([first.seconds for first, _ in pairs])
        print(f"{write.__name__}: {spread(seconds)} s and {spread(megabytes, '.0f')} MB more than {usual} s")


if __name__ == "__main__":
    main()
