"""Megatron's blends, in which weights and paths alternate: `30 data/web 70 data/code`."""

import math
import re
from collections.abc import Container, Sequence
from itertools import count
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
        weights[words[index + 1]] = weights.get(words[index + 1], 0.0) + weight
    return weights


def source_name(path: str, taken: Container[str]) -> str:
    """`books` for books.jsonl.zst, books/ and books/*.txt alike, and then `books-2`."""
    names = (part.split(".")[0] for part in reversed(PurePath(path).parts) if not re.search(r"[*?]", part))
    stem = next(filter(None, (re.sub(r"[^\w-]+", "-", name).strip("-") for name in names)), "data")
    return next(name for name in (f"{stem}-{n}" if n > 1 else stem for n in count(1)) if name not in taken)


def _number(word: str) -> float | None:
    try:
        return value if math.isfinite(value := float(word)) else None
    except ValueError:
        return None
