"""A step's rows as text."""

from itertools import groupby
from typing import Any

from rich.text import Text

from lehr.data.batches import IGNORED
from lehr.data.tokenizer import Tokenizer
from lehr.report import terminal
from lehr.text import printable


def print_rows(step: dict[str, Any], tokenizer: Tokenizer) -> None:
    """Text that the loss does not count is dimmed in a terminal, and between ⟦ and ⟧ anywhere else."""
    console = terminal.console()
    console.print(printable(f"step {step['step']}, phase {step['phase']}, lr {step['lr']:.3g}"), style="bold")
    for number, row in enumerate(step["rows"], 1):
        counted = [label != IGNORED for label in row["labels"]]
        heading = f"row {number}: {row['source']}, {sum(counted)} of {len(counted)} targets, from "
        console.print("\n" + printable(heading + ", ".join(row["origins"])), style="cyan", soft_wrap=True)
        text = Text()
        # A token counts when it is the target of the position before it.
        tokens = zip(row["input_ids"], [True, *counted], strict=False)
        for is_counted, stretch in groupby(tokens, key=lambda token: token[1]):
            part = printable(tokenizer.decode([token for token, _ in stretch]))
            text.append(
                part if is_counted or console.is_terminal else f"⟦{part}⟧", None if is_counted else "dim"
            )
        console.print(text, soft_wrap=True)
