"""From overrides with several values each to every combination of them."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import yaml

from lehr.errors import Refusal

MAX_RUNS = 256

_OPENERS = ("{", "[", '"', "'")  # with which an override's value is YAML
_CLOSERS = ("}", "]", '"', "'")
_COMMA = re.compile(",")
_BEFORE_KEY = re.compile(r"\s+(?=[\w.-]+=)")
_ONE_NUMBER = re.compile(r"\d+,0\d+(e-?\d+)?[a-z%]?", re.I)  # 4,096 or 0,001


@dataclass(frozen=True)
class Combination:
    overrides: tuple[str, ...]  # all that `lehr train` would be given
    values: dict[str, str]  # those that set it apart, by key
    alternative: str | None = None  # the `--try` that it comes from

    @property
    def label(self) -> str:
        return label_of(self.values)


@dataclass(frozen=True)
class Grid:
    combinations: list[Combination]
    output: str | None  # the override that names the sweep's folder


def label_of(values: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items()) or "as written"


def read_grid(words: Sequence[str], alternatives: Sequence[str] = ()) -> Grid:
    """Each alternative has overrides of its own, which follow the `words`. The last key varies fastest."""
    shared = _axes(words)
    outputs = shared.pop("output", [])
    if len(outputs) > 1:
        raise Refusal("names the sweep's one folder. Put quotes around a path with a comma.", "output")
    if not (shared or alternatives):
        raise Refusal("There is nothing to compare. Give a key several values, like lr=1e-3,2e-3,4e-3.")
    own_axes = [_axes(split_words(text)) for text in alternatives]
    if any("output" in own for own in own_axes):
        raise Refusal("the sweep gives each run its folder. Take it out of --try.", "output")
    total = _size(shared) * (sum(map(_size, own_axes)) or 1)
    if total > MAX_RUNS:
        raise Refusal(
            f"These are {total:,} combinations, and a sweep takes up to {MAX_RUNS}. "
            "Give fewer values, or sweep some of the keys afterwards."
        )
    swept = [key for key, values in shared.items() if len(values) > 1]
    if not alternatives:
        named = swept or list(shared)
        combinations = [
            Combination(_overrides(chosen), {key: chosen[key] for key in named})
            for chosen in _product(shared)
        ]
    else:
        combinations = [
            Combination(
                (*_overrides(chosen), *_overrides(tried)), tried | _left(chosen, swept, tried), text.strip()
            )
            for text, own in zip(alternatives, own_axes, strict=True)
            for tried in _product(own)
            for chosen in _product(shared)
        ]
    return Grid(_told_apart(combinations), f"output={outputs[0]}" if outputs else None)


def split_words(text: str) -> list[str]:
    """Overrides that are parted by spaces. A value may have spaces of its own."""

    def is_whole(word: str) -> bool:
        return _is_whole(split_values(word.partition("=")[2])[-1])

    return _split(text.strip(), _BEFORE_KEY, is_whole) if text.strip() else []


def split_values(text: str) -> list[str]:
    """At each comma that is in no YAML list, mapping or quoted string."""
    return _split(text, _COMMA, _is_whole)


def _split(text: str, separator: re.Pattern[str], is_whole: Callable[[str], bool]) -> list[str]:
    pieces = []
    start = 0
    for match in separator.finditer(text):
        if is_whole(piece := text[start : match.start()].strip()):
            pieces.append(piece)
            start = match.end()
    return [*pieces, text[start:].strip()]


def _is_whole(value: str) -> bool:
    if not value.startswith(_OPENERS):
        return True
    if not value.endswith(_CLOSERS):
        return False
    try:
        return bool(list(yaml.parse(value, yaml.SafeLoader)))
    except yaml.YAMLError:
        return False


def _axes(words: Sequence[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for word in words:
        key, equals, text = (part.strip() for part in word.partition("="))
        if not (key and equals):
            raise Refusal(f"`{word}` is no override. Write key=A,B,C, with commas and without spaces.")
        if key in axes:
            raise Refusal(f"is given twice. Name it once with all its values, like {key}=A,B.", key)
        if undone := [known for known in axes if axes[known][1:] and _replaces(key, known)]:
            raise Refusal(f"would replace each value of `{undone[0]}`. Put it before that.", key)
        axes[key] = split_values(text)
        if len(axes[key]) > 1 and not all(axes[key]):
            raise Refusal(
                f"`{text}` has an empty value. Put no space after a comma, and `auto` for lehr's choice.",
                key,
            )
        for pair in map(",".join, itertools.pairwise(axes[key])):
            if _ONE_NUMBER.fullmatch(pair):
                raise Refusal(
                    f"`{pair}` looks like one number, but a comma parts two. Write it like 4096 or 0.001.",
                    key,
                )
    return axes


def _told_apart(combinations: list[Combination]) -> list[Combination]:
    """Without the values that all alternatives have, unless there are no others."""
    first = combinations[0].values
    if all(each.values == first for each in combinations):
        return combinations
    common = {key for key in first if all(each.values.get(key) == first[key] for each in combinations)}
    return [
        replace(each, values={key: value for key, value in each.values.items() if key not in common})
        for each in combinations
    ]


def _size(axes: dict[str, list[str]]) -> int:
    return math.prod(map(len, axes.values()))


def _product(axes: dict[str, list[str]]) -> list[dict[str, str]]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _overrides(chosen: dict[str, str]) -> tuple[str, ...]:
    return tuple(f"{key}={value}" for key, value in chosen.items())


def _left(chosen: dict[str, str], swept: list[str], tried: dict[str, str]) -> dict[str, str]:
    """The swept values that an alternative does not replace."""
    return {key: chosen[key] for key in swept if not any(_replaces(later, key) for later in tried)}


def _replaces(later: str, key: str) -> bool:
    return f"{key}.".startswith(f"{later}.")
