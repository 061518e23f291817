"""The number that a text gives as its result."""

import re
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction

MOST_DIGITS = 1000

_DECIMAL = r"(?:\d{1,3}(?:,\d{3})++(?!\d)|\d++)(?:\.\d++)?|(?<![\d.])\.\d++"
# A hyphen behind a word or a number, as in `COVID-19` or `3-4`, is no sign.
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)\]}}])-[$€£¥]?)?(?P<value>(?:{_DECIMAL})(?:e[+-]?\d{{1,3}}(?!\d))?)"
    r"(?:/(?P<divisor>\d++)(?![/.]\d))?",
    re.IGNORECASE,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\s*+\{\s*+(-?\d++)\s*+\}\s*+\{\s*+(\d++)\s*+\}")
_SPELLINGS = {"\u2212": "-", "{,}": ",", ",\\!": ",", "\\,": "", "\\$": "$"}


def final_number(text: str) -> Fraction | None:
    """The first after the last `####`, or else the last in the last `\\boxed{}`, or else the last of all."""
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    text = _LATEX_FRACTION.sub(r"\1/\2", text)
    _, mark, after = text.rpartition("####")
    if mark and _is_result(after) and (match := _NUMBER.search(after)):
        return _value(match)
    matches = list(_NUMBER.finditer(_boxed(text) or text))
    return _value(matches[-1]) if matches else None


def has_unclear_digits(text: str) -> bool:
    """As `12,5` and `1 000` have, of which only the last part would be read."""
    return bool(re.fullmatch(r"[-+\d\s.,']*+", text)) and len(_NUMBER.findall(text)) > 1


def _is_result(after_mark: str) -> bool:
    """As opposed to a heading of Markdown, which has words before any number or a text below it."""
    first_line, _, rest = after_mark.strip().partition("\n")
    return bool(_NUMBER.fullmatch(first_line.strip().lstrip("$").rstrip("."))) or not rest


def _boxed(text: str) -> str:
    _, mark, after = text.rpartition("\\boxed{")
    if not mark:
        return ""
    depth = 1
    for brace in re.finditer("[{}]", after):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return after[: brace.start()]
    return after


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) <= MOST_DIGITS:
        with suppress(ZeroDivisionError):
            value = Fraction(Decimal(match["value"].replace(",", ""))) / int(match["divisor"] or 1)
            return -value if match["sign"] else value
    return None
