"""Every causal architecture of the installed transformers, trained by lehr at a tiny size and compared.

    python benchmarks/architectures.py                       all of them; needs no download
    python benchmarks/architectures.py opt rwkv --verbose    these, with what lehr prints
    python benchmarks/architectures.py --set lora=4 --set recompute=full

Two steps' losses, each tensor's change and the export are compared with transformers' own training; with
LoRA or another optimizer, the first loss and the export. The exit status is 1 if any architecture is wrong or
crashes, or if fewer than 80% of the trainable ones pass. It forks, so it does not run on Windows.
"""

import os

os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

import argparse
import atexit
import gc
import importlib
import json
import multiprocessing
import pkgutil
import resource
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch
import transformers
from architectures_trial import CRASHED, PASSES, REFUSED, UNTRAINABLE, WRONG, Verdict, try_architecture
from harness import scratch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import lehr

TARGET = 0.8
MOST_SECONDS = 600
MOST_BYTES = 6 * 10**9


def silence() -> None:
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, sys.stdout.fileno())
    os.dup2(nowhere, sys.stderr.fileno())


def work(name: str, folder: Path, options: argparse.Namespace, answer: Connection) -> None:
    signal.alarm(MOST_SECONDS)
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    if not options.verbose:
        silence()
    answer.send(try_architecture(name, folder, options.set))


def survey(names: list[str], options: argparse.Namespace) -> Iterator[tuple[str, Verdict]]:
    """Each in a fork, so that one's hang, hunger or global state does not reach the next."""
    forks = multiprocessing.get_context("fork")
    waiting = names[::-1]
    running = {}
    while waiting or running:
        while waiting and len(running) < options.workers:
            name = waiting.pop()
            folder = scratch()
            reader, writer = forks.Pipe(duplex=False)
            process = forks.Process(target=work, args=(name, Path(folder.name), options, writer))
            process.start()
            writer.close()
            running[reader] = name, process, folder
        for reader in wait(running):
            name, process, folder = running.pop(reader)
            try:
                verdict = reader.recv()
            except EOFError:
                process.join()
                verdict = Verdict(CRASHED, f"its process ended with {process.exitcode}")
            process.join()
            folder.cleanup()
            yield name, verdict


def summarise(verdicts: dict[str, Verdict]) -> bool:
    """Prints the counts, and returns whether they are good enough."""
    print(
        f"\ntransformers {transformers.__version__}, torch {torch.__version__}: {len(verdicts)} architectures"
    )
    ways = Counter(verdict.detail for verdict in verdicts.values() if verdict.kind == PASSES)
    for way, count in ways.most_common():
        print(f"{count:4} {PASSES}: {way}")
    kinds = Counter(verdict.kind for verdict in verdicts.values())
    for kind in (REFUSED, WRONG, CRASHED, UNTRAINABLE):
        names = sorted(name for name, verdict in verdicts.items() if verdict.kind == kind)
        print(f"{kinds[kind]:4} {kind}", *names, sep="  ")
    trainable = len(verdicts) - kinds[UNTRAINABLE]
    print(f"{kinds[PASSES]} of the {trainable} that transformers can train pass")
    return not kinds[WRONG] and not kinds[CRASHED] and kinds[PASSES] >= TARGET * trainable


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="values of model_type; by default all")
    parser.add_argument("--workers", type=int, default=min(8, os.cpu_count() or 1))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="of lehr's run file")
    parser.add_argument("--json", type=Path, help="a file for the verdicts")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error(f"transformers has no causal model of the type {', '.join(sorted(unknown))}")
    if options.workers < 1:
        parser.error("--workers must be 1 or more")

    import_everything()
    verdicts = {}
    for name, verdict in survey(options.names or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), options):
        verdicts[name] = verdict
        print(f"{name}: {verdict.kind}: {verdict.detail}", flush=True)
    if options.json:
        options.json.write_text(
            json.dumps({name: asdict(verdicts[name]) for name in sorted(verdicts)}, indent=1)
        )
    sys.exit(0 if summarise(verdicts) else 1)


def import_everything() -> None:
    """Once, and not in each fork."""
    for module in pkgutil.walk_packages(lehr.__path__, "lehr."):
        if not any(word in module.name for word in ("__main__", "triton")):
            importlib.import_module(module.name)
    for name in ("torch._dynamo", "tensorboardX", "transformers.models.llama.modeling_llama"):
        importlib.import_module(name)
    gc.freeze()  # else each fork's first collection copies every page of these modules
    atexit.register(gc.unfreeze)  # else Triton reports its objects as leaked


if __name__ == "__main__":
    main()
