"""The grammar of `lehr hermes train`, which is hermes-train's."""

import argparse
from typing import Any

from lehr.cli.types import add_plugin, typed
from lehr.values import number, whole_number

PURPOSE = "Train with hermes-train's flags, and write its files."
OVERRIDES = "Keys of lehr's run file may follow as key=value, like device=cpu or precision=fp32."


def add_hermes(commands: Any) -> None:
    hermes = commands.add_parser("hermes", help=PURPOSE, description=PURPOSE)
    parser = hermes.add_subparsers(dest="subcommand", metavar="train", required=True).add_parser(
        "train", help=PURPOSE, description=PURPOSE, epilog=OVERRIDES, allow_abbrev=False
    )
    count = typed(whole_number(1))
    natural = typed(whole_number(0))
    positive = typed(number("a number above 0", lambda value: value > 0))
    amount = typed(number("a number of 0 or more", lambda value: value >= 0))
    start = parser.add_mutually_exclusive_group()

    def add(*names: str, to: Any = parser, **options: Any) -> None:
        """A flag that is not given takes the default of `Flags`."""
        to.add_argument(*names, default=argparse.SUPPRESS, **options)

    add("--config", required=True, metavar="FILE", help="the model: MAL if it ends in .mal, else JSON")
    add("-t", "--tokenizer", required=True, metavar="FILE", help="a tokenizer.json")
    add("-d", "--data", required=True, action="append", metavar="FILE", help="text or .jsonl; one a stage")
    add("-o", "--output", metavar="FOLDER", help="default: checkpoint; for 1.8.58 checkpoints")
    add("-b", "--batch-size", type=count, metavar="N", help="default: 8")
    add("--grad-accum", type=count, metavar="N", help="batches in a step (default: 1)")
    add("-e", "--epochs", type=count, metavar="N", help="default: 1")
    add("--seq-len", type=count, metavar="N", help="default: 256")
    add("--lr", type=positive, metavar="RATE", help="AdamW's; Muon has 20 times that (default: 3e-4)")
    add("--weight-decay", type=amount, metavar="X", help="default: 0.1")
    add("--grad-clip", type=amount, metavar="X", help="0 for none (default: 1)")
    add("--warmup-steps", type=natural, metavar="N", help="default: 1000")
    add("--schedule", choices=["wsd", "cosine"], help="default: wsd")
    add("--max-steps", type=count, metavar="N", help="default: all that the data has")
    add("--checkpoint-every", type=natural, metavar="N", help="0 for the end only (default: 100)")
    add("--shuffle-buffer", type=natural, metavar="N", help="0 for samples in order (default: 8192)")
    add("--seed", type=typed(whole_number(0, 2**64 - 1)), metavar="N", help="default: 0")
    add("--checkpoint", to=start, metavar="FILE", help="a weights.safetensors to start from")
    add("--resume", to=start, action="store_true", help="carry on from what is saved in the output")
    add("--release", choices=["1.8.62", "1.8.58"], help="whose recipe to follow (default: 1.8.62)")
    add_plugin(parser)
    parser.add_argument("--stop-after", type=count, metavar="STEP", help="save and stop after this step")
    parser.add_argument("--json", action="store_true", help="print one JSON object; all else on stderr")
