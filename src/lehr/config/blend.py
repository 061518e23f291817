"""Megatron's blends, in which weights and paths alternate: `30 data/web 70 data/code`."""

import math
import re
from collections.abc import Container, Sequence
from pathlib import PurePath

from lehr.errors import Refusal


def is_blend(words: Sequence[str]) -> bool:
    return len(words) > 1 and _number(words[0]) is not None


def read_blend(words: Sequence[str]) -> dict[str, float]:
    """Each path's weight."""
    weights: dict[str, float] = {}
    for index in range(0, len(words), 2):
        weight = _number(words[index])
        if weight is None or weight < 0 or index + 1 == len(words):
            raise Refusal(
                f"a blend has a weight of 0 or more and then a path, but not at `{words[index]:.80}`."
            )
        path = words[index + 1]
        weights[path] = weights.get(path, 0.0) + weight
    return weights


def source_name(path: str, taken: Container[str]) -> str:
    """`books` for books.jsonl.zst, books/ and books/*.txt alike, and then `books-2`."""
    stem = _stem(path)
    name = stem
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name


def _stem(path: str) -> str:
    for part in reversed(PurePath(path).parts):
        stem = re.sub(r"[^\w-]+", "-", part.partition(".")[0]).strip("-")
        if stem and not re.search(r"[*?]", part):
            return stem
    return "data"


def _number(word: str) -> float | None:
    try:
        value = float(word)
    except ValueError:
        return None
    return value if math.isfinite(value) else None
