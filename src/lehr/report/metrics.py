"""metrics.jsonl: one line for each step, exactly once."""

import json
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from types import NoneType
from typing import Any

Metrics = dict[str, Any]

_OF_EVERY_STEP = {"step", "phase", "loss", "lr", "tokens"}
_TAIL_BYTES = 2**17
_FIGURE = (int, float, NoneType)
_TYPES: dict[str, tuple[type, ...]] = {
    "step": (int,),
    "tokens": (int,),
    "phase": (str,),
    "skipped": (str,),
    "loss": _FIGURE,
    "eval_loss": _FIGURE,
}


def append(path: Path, metrics: Metrics) -> None:
    with path.open("ab") as file:
        file.write(json.dumps(metrics, allow_nan=False).encode() + b"\n")


def keep_until(path: Path, step: float) -> Metrics | None:
    """Cuts off what follows `step`, reading from the end. Returns the last line that stays."""
    path.touch()
    size = 0
    last = None
    if path.stat().st_size:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            size = text.rfind(b"\n") + 1
            while size and last is None:
                start = text.rfind(b"\n", 0, size - 1) + 1
                line = _parsed(text[start:size])
                if line and line["step"] <= step:
                    last = line
                else:
                    size = start
    if size != path.stat().st_size:
        os.truncate(path, size)
    return last


def replace_last(path: Path, metrics: Metrics) -> None:
    """In one write over the old line, so that a kill leaves one or the other."""
    line = json.dumps(metrics, allow_nan=False).encode()
    with path.open("rb+") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            start = text.rfind(b"\n", 0, len(text) - 1) + 1
            end = len(text) - 1
        file.seek(start)
        file.write(line.ljust(end - start) + b"\n")


def read(path: Path) -> Iterator[Metrics]:
    """Without the lines that are torn, or hold another type than lehr writes."""
    if path.is_file():
        with path.open("rb") as file:
            yield from filter(None, map(_parsed, file))


def read_steps(path: Path) -> Iterator[Metrics]:
    """The lines that have all that lehr tells of every step."""
    return (line for line in read(path) if line.keys() >= _OF_EVERY_STEP and line["step"] > 0)


def is_evaluated(line: Metrics) -> bool:
    return any(name.startswith("eval_") and name != "eval_pending" for name in line)


def last_evaluation(path: Path, step: int) -> Metrics | None:
    """The last line up to `step` that has one. Only such lines are parsed, as a run may have millions."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        lines = (_parsed(line) for line in file if b'"eval_' in line)
        evaluations = [line for line in lines if line and line["step"] <= step and is_evaluated(line)]
    return evaluations[-1] if evaluations else None


def last_line(path: Path) -> Metrics | None:
    """Of a file that another process may be writing or cutting."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            lines = file.read().splitlines()
    except OSError:
        return None
    return next(filter(None, map(_parsed, reversed(lines))), None)


def count_lines(path: Path) -> int:
    if not path.is_file():
        return 0
    with path.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(lambda: file.read(2**20), b""))


def _parsed(line: bytes) -> Metrics | None:
    """None for the torn line that a power cut can leave."""
    try:
        content = json.loads(line)
    except ValueError:
        return None
    return content if isinstance(content, dict) and "step" in content and _is_well_typed(content) else None


def _is_well_typed(line: Metrics) -> bool:
    by_source = [line[key] for key in ("losses", "eval_losses") if key in line]
    return all(type(line[key]) in types for key, types in _TYPES.items() if key in line) and all(
        isinstance(losses, dict) and all(type(loss) in _FIGURE for loss in losses.values())
        for losses in by_source
    )
