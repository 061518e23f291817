"""events.jsonl: what a run's launches saw besides the steps. Unlike the metrics, it depends on the clock."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from lehr.files import check_format
from lehr.report import metrics

FORMAT = 1
Kind = Literal["launch", "memory", "sample"]
Event = dict[str, Any]


def append(path: Path, kind: Kind, step: int, **details: Any) -> None:
    with suppress(OSError):  # no reason to end a run
        if kind == "launch":
            metrics.keep_until(path, math.inf)  # a kill may have torn the last line
        metrics.append(path, {"format": FORMAT, "event": kind, "step": step, **details})


def read(path: Path) -> dict[str, list[Event]]:
    """By kind. A launch undoes what followed its step, as it does in the metrics."""
    found: dict[str, list[Event]] = {"launch": [], "memory": [], "sample": []}
    if not path.exists():
        return found
    for event in metrics.read(path):
        check_format(path, {"format": 0} | event, FORMAT)
        if event.get("event") == "launch":
            for undone in (found["memory"], found["sample"]):
                while undone and undone[-1]["step"] > event["step"]:
                    undone.pop()
        found.get(event.get("event", ""), []).append(event)
    return found
