"""An epoch of fine-tuning on a CPU, in supervised tokens/s, beside TRL's SFTTrainer (`pip install trl`).

    python benchmarks/fine_tuning.py ALPACA.json TOKENIZER.json

The model is the 5M Llama with that tokenizer. Both sides use one chat template and count the same tokens.
"""

import argparse
import json
import shutil
from pathlib import Path

from harness import launch, read_metrics, scratch, spread

import lehr
from lehr.resolve.inputs import Inputs
from lehr.resolve.resolver import resolve

PEERS = {
    "TRL at its defaults": {},
    "TRL packing": {"packing": True},
    # Not asked of a user, and faster on a CPU.
    "TRL packing rows of 256, no recomputation": {
        "packing": True,
        "max_length": 256,
        "gradient_checkpointing": False,
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("tokenizer")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with scratch() as name:
        folder, data = Path(name), str(options.data)
        base, output = folder / "base/final", folder / "lehr"
        shared = ("device=cpu", "eval=off", f"cache={folder / 'cache'}")
        start = ("--model", "5m", "--tokenizer", options.tokenizer, "--output", base.parent)
        launch("lehr", "train", "--data", data, *start, *shared, "phases.0={steps: 1, seq_len: 1024}")
        settings = (*shared, "phases.0.epochs=1", f"model={base}", f"output={output}")
        job = resolve(lehr.load_run(None, *settings, data=data), Inputs("read"))
        batches = job.batches()
        supervised = sum(batches[step].supervised for step in range(1, job.plan.steps + 1))
        (phase,), (source,) = job.plan.phases, job.corpus.training.values()
        table = source.training.table(phase.seq_len)
        full = table.tokens / len(table.rows) / phase.seq_len
        print(f"{job.spec.parameter_count:,} parameters on {job.hardware.name}, {job.run.precision}")
        print(f"lehr: {supervised:,} targets in {phase.steps} steps, rows of {phase.seq_len} {full:.1%} full")

        def ours() -> float:
            shutil.rmtree(output, ignore_errors=True)
            launch("lehr", "train", "--data", data, *settings)
            return supervised / sum(
                phase.tokens_per_step / line["tokens_per_second"] for line in read_metrics(output)
            )

        def theirs(peer: dict) -> float:
            bf16 = f"--bf16={int(job.hardware.has_bf16)}"  # emulated, its default is a hundred times slower
            done = launch("sft_peer", base, data, folder / "trl", bf16, "--settings", json.dumps(peer))
            result = json.loads(done.output.splitlines()[-1])
            assert result["supervised"] == supervised, result
            return supervised / result["seconds"]

        rounds = [(ours(), *map(theirs, PEERS.values())) for _ in range(options.rounds)]
    own, *others = zip(*rounds, strict=True)
    print(f"lehr: {spread(own, ',.0f')} supervised tokens/s")
    for label, speeds in zip(PEERS, others, strict=True):
        ratios = [mine / speed for mine, speed in zip(own, speeds, strict=True)]
        print(f"{label}: {spread(speeds, ',.0f')}; ratio {spread(ratios)}")


if __name__ == "__main__":
    main()
