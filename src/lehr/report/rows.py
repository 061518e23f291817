"""A step's rows as text or, without a tokenizer, as ids."""

from itertools import groupby
from typing import Any

from rich.console import Console
from rich.text import Text

from lehr.data.tokenizer import Tokenizer
from lehr.report import terminal
from lehr.text import printable
from lehr.values import IGNORED


def print_rows(step: dict[str, Any], tokenizer: Tokenizer | None) -> None:
    """What the loss counts is green in a terminal. The rest is dim there, and elsewhere between ⟦ and ⟧."""
    console = terminal.console()
    console.print(printable(f"step {step['step']}, phase {step['phase']}, lr {step['lr']:.3g}"), style="bold")
    if "groups" in step:
        _print_groups(console, step["groups"])
        return
    for number, row in enumerate(step["rows"], 1):
        inputs = row["input_ids"]
        labels = row["labels"]
        name = row["source"]
        if "answer" in row:  # without the padding, and with the last token, which is only a target
            labels = labels[: row["length"]]
            inputs = inputs[: row["length"]] + labels[-1:]
            name += f", {row['answer']}"
        counted = [label != IGNORED for label in labels]
        heading = f"row {number}: {name}, {sum(counted)} of {len(counted)} targets, from "
        console.print("\n" + printable(heading + _places(row["origins"])), style="cyan", soft_wrap=True)
        text = Text()
        # A token counts when it is the target of the position before it.
        tokens = zip(inputs, [not row.get("has_samples"), *counted], strict=False)
        for is_counted, stretch in groupby(tokens, key=lambda token: token[1]):
            ids = [token for token, _ in stretch]
            part = printable(tokenizer.decode(ids)) if tokenizer else "".join(f" {token}" for token in ids)
            text.append(
                part if is_counted or console.is_terminal else f"⟦{part}⟧", "green" if is_counted else "dim"
            )
        console.print(text, soft_wrap=True)


def _print_groups(console: Console, groups: list[dict[str, Any]]) -> None:
    """Each prompt with the answers that were sampled for it."""
    if not any(group["answers"] for group in groups):
        console.print(
            "No answers are kept for this step. They are sampled when it is trained.", soft_wrap=True
        )
    for number, group in enumerate(groups, 1):
        heading = f"prompt {number}: {group['source']}, from {group['origin']}"
        console.print("\n" + printable(heading), style="cyan", soft_wrap=True)
        console.print(Text(printable(group["prompt"]), "dim"), soft_wrap=True)
        for answer in group["answers"]:
            figures = f"  reward {answer['reward']:.4g}, advantage {answer['advantage']:+.4g}"
            text = Text(figures + (": " if answer["stopped"] else ", cut off: "), "cyan")
            text.append(printable(answer["text"]).replace("\n", "\n    "), "green")
            console.print(text, soft_wrap=True)


def _places(origins: list[str]) -> str:
    """A file is named once for its lines in a row."""
    by_file = groupby((origin.rpartition(":") for origin in origins), key=lambda parts: parts[0])
    return ", ".join(f"{file}:{','.join(line for _, _, line in parts)}" for file, parts in by_file)
