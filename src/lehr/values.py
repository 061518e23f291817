"""The kinds of value in a run file, each parsed from the text that the user typed.

A parser raises ValueError with what it expected; the schema adds the key and the line.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, TypeVar

T = TypeVar("T")

IGNORED = -100  # the label of a position that the loss does not count
MAX_DEVICES = 2**17

_NUMBER = re.compile(r"([+-]?(?:\d[\d_]{0,40}\.?\d{0,40}|\.\d{1,40})(?:e[+-]?\d{1,2})?)\s*(.*)", re.I)
CODE_NAME = re.compile(r"[^\W\d][\w-]{0,99}")
_MAGNITUDES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_SHARES = {"": 1, "%": Fraction(1, 100)}
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400}


def _quantity(text: str, units: dict, expected: str) -> Fraction:
    """Exact, so that 1% of 700 steps is 7 and not 7.000000000000001."""
    match = _NUMBER.fullmatch(text.strip())
    if not match or match[2].lower() not in units:
        raise ValueError(expected)
    return Fraction(Decimal(match[1].replace("_", ""))) * units[match[2].lower()]


def whole_number(lowest: int, highest: int = 2**63 - 1) -> Callable[[str], int]:
    bounds = f"of {lowest} or more" if highest == 2**63 - 1 else f"from {lowest} to {highest:,}"
    expected = f"a whole number {bounds} (written like 300, 131_072, 2M or 1e4)"

    def parse(text: str) -> int:
        value = _quantity(text, _MAGNITUDES, expected)
        if value.denominator != 1 or not lowest <= value <= highest:
            raise ValueError(expected)
        return int(value)

    return parse


def number(expected: str, allowed: Callable[[Fraction], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        value = _quantity(text, _SHARES, expected)
        if not allowed(value):
            raise ValueError(expected)
        return float(value)

    return parse


def decided(value: T | None) -> T:
    """A key of a run that is resolved. Only the constructors of types without open fields need this."""
    if value is None:
        raise ValueError("the run is not resolved")
    return value


def exact(value: float) -> Fraction:
    """The decimal that the user wrote, not its binary neighbour."""
    return Fraction(repr(value))


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "false", "no", "off"):
        raise ValueError("true or false")
    return text.lower() in ("true", "yes", "on")


@dataclass(frozen=True)
class CodeName:
    """Parses a name of lehr's own or of a plugin. Whether anything has it is known only with the plugins."""

    built_in: tuple[str, ...] = ()

    def __call__(self, text: str) -> str:
        if not CODE_NAME.fullmatch(text):
            raise ValueError(", ".join([*self.built_in, "or a plugin's name"]).removeprefix("or "))
        return text.lower()


def option(text: str) -> bool | int | float | str:
    """An argument for a user's code, which declares no type."""
    if not text:
        raise ValueError("a number, true, false, text, or a list of those")
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def folder_name(text: str) -> str:
    if not re.fullmatch(r"\w([\w .+-]{0,98}[\w+-])?", text):
        raise ValueError("a name of letters, digits, spaces, dots and dashes, which can name a folder")
    return text


@dataclass(frozen=True)
class Span:
    """A number of steps, or a share of some whole."""

    steps: int = 0
    share: float = 0.0

    @classmethod
    def parse(cls, text: str) -> "Span":
        expected = "a number of steps (100) or a share (1%)"
        if not text.endswith("%") and not re.fullmatch(r"1\.0*", text):  # 1.0 is all, and 1 is one step
            value = _quantity(text, _MAGNITUDES, expected)
            if value >= 0 and value.denominator == 1:
                return cls(steps=int(value))
        value = _quantity(text, _SHARES, expected)
        if not 0 <= value <= 1:
            raise ValueError(expected)
        return cls(share=float(value))

    def of(self, whole: int) -> int:
        return self.steps + math.ceil(exact(self.share) * whole)

    def __str__(self) -> str:
        return f"{(Decimal(repr(self.share)) * 100).normalize():f}%" if self.share else str(self.steps)


@dataclass(frozen=True)
class Duration:
    seconds: float

    @classmethod
    def parse(cls, text: str) -> "Duration":
        expected = "a time with its unit (90s, 30min, 12h or 2d)"
        seconds = _quantity(text, _SECONDS, expected)
        if seconds <= 0:
            raise ValueError(expected)
        return cls(float(seconds))

    def __str__(self) -> str:
        unit = next((unit for unit in ("d", "h", "min") if self.seconds % _SECONDS[unit] == 0), "s")
        return f"{self.seconds / _SECONDS[unit]:.15g}{unit}"


def interval(text: str) -> int | Duration:
    try:
        if text[-1:].lower() == "m":
            raise ValueError  # 30m is meant as minutes, but would read as millions of steps
        return Duration.parse(text) if text.lower().endswith(tuple(_SECONDS)) else whole_number(1)(text)
    except ValueError:
        raise ValueError("a number of steps (1000) or a time (90s, 30min, 2h)") from None


@dataclass(frozen=True)
class Steps:
    """Steps `first` to `last`, both included."""

    first: int
    last: int

    @classmethod
    def parse(cls, text: str) -> "Steps":
        match = re.fullmatch(r"(\d[\d_]{0,18})(?:\s*-\s*(\d[\d_]{0,18}))?", text)
        if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
            raise ValueError("a step (1200) or a range of steps (1200-1250)")
        return cls(int(match[1]), int(match[2] or match[1]))

    def __str__(self) -> str:
        return f"{self.first}-{self.last}"


@dataclass(frozen=True)
class TokenCount:
    tokens: int

    @classmethod
    def parse(cls, text: str) -> "TokenCount":
        return cls(whole_number(1)(text.removesuffix("tokens")))

    def __str__(self) -> str:
        return f"{self.tokens} tokens"


def micro_batch(text: str) -> int | TokenCount:
    try:
        return TokenCount.parse(text) if text.endswith("tokens") else whole_number(1)(text)
    except ValueError:
        raise ValueError("auto, a number of rows (8) or of tokens (`16384 tokens`)") from None


def micro_batch_rows(size: int | TokenCount, seq_len: int) -> int:
    return size if isinstance(size, int) else max(1, size.tokens // seq_len)


# Markers for text that names something on disk, relative to the file in which it stands.
PATH = "path"
PATH_OR_NAME = "path, preset or hub id"

Count = Annotated[int, whole_number(1)]
Natural = Annotated[int, whole_number(0)]
Positive = Annotated[float, number("a number above 0", lambda value: value > 0)]
NonNegative = Annotated[float, number("a number of 0 or more", lambda value: value >= 0)]
Share = Annotated[float, number("a share from 0 to 1 (0.1 or 10%)", lambda value: 0 <= value <= 1)]
BelowOne = Annotated[float, number("a number from 0 to below 1 (0.01 or 1%)", lambda value: 0 <= value < 1)]
Factor = Annotated[float, number("a number", lambda value: True)]
Option = Annotated[Any, option]
Name = Annotated[str, folder_name]
Interval = Annotated[int | Duration, interval]
MicroBatch = Annotated[int | TokenCount, micro_batch]
FilePath = Annotated[str, PATH]
Reference = Annotated[str, PATH_OR_NAME]
