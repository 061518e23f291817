"""lehr's own rewards. Each reads what it needs from a record, and gives an answer 1 or 0."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache
from typing import Any

import regex

from lehr.config.reward import Reward
from lehr.data.fields import Unreadable, find_field, is_filled, kind_of, listed
from lehr.data.tasks import expected_answer
from lehr.errors import Refusal
from lehr.rewards.final_number import final_number, has_unclear_digits

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class Check(ABC):
    @abstractmethod
    def needs(self, record: Mapping[str, Any]) -> Any:
        """What `accepts` takes of the record. Raises Unreadable if that is not there."""

    @abstractmethod
    def accepts(self, answer: str, needed: Any) -> bool: ...


class Exact(Check):
    def needs(self, record: Mapping[str, Any]) -> list[str]:
        return [_as_written(each).strip() for each in _right_answers(record)]

    def accepts(self, answer: str, needed: list[str]) -> bool:
        return answer.strip() in needed


class Number(Check):
    def needs(self, record: Mapping[str, Any]) -> list[Fraction | None]:
        texts = [_as_written(each) for each in _right_answers(record)]
        numbers = [final_number(text) for text in texts]
        if None in numbers:
            raise Unreadable(f"has no number in its answer, {texts[numbers.index(None)]!r:.80}.")
        if unclear := next(filter(has_unclear_digits, texts), None):
            raise Unreadable(
                f"has {unclear!r:.80} as its answer, which is not one number. Write it like 1234.5."
            )
        return numbers

    def accepts(self, answer: str, needed: list[Fraction | None]) -> bool:
        return final_number(answer) in needed


class Pattern(Check):
    """By `regex`, which unlike `re` can give up after a time, in any thread and on any platform."""

    def __init__(self, pattern: str | None, seconds: float) -> None:
        """Without a `pattern`, each record has its own."""
        self._pattern = pattern
        self._seconds = seconds
        try:
            _compiled(pattern or "")
        except Unreadable as fault:
            raise Refusal(f"the reward {fault}", "pattern") from None

    def needs(self, record: Mapping[str, Any]) -> Any:
        if self._pattern:
            return _compiled(self._pattern)
        own = record.get(find_field(record, "pattern") or "pattern")
        text = own if is_filled(own) else expected_answer(record)
        if type(text) not in (str, int):
            raise Unreadable(
                f"has no text in `pattern` or `answer` (its fields: {listed(record)}). "
                "Add it, or set the reward's `pattern` for all records."
            )
        return _compiled(str(text))

    def accepts(self, answer: str, needed: Any) -> bool:
        return bool(needed.search(answer.strip(), timeout=self._seconds))


class Json(Check):
    def needs(self, record: Mapping[str, Any]) -> None:
        return None

    def accepts(self, answer: str, needed: None) -> bool:
        fenced = _FENCED.fullmatch(answer.strip())
        try:
            json.loads(fenced[1] if fenced else answer, parse_constant=_no_json, parse_int=str)
        except (ValueError, RecursionError):
            return False
        return True


def checks(settings: Reward, seconds: float) -> dict[str, Check]:
    return {
        "exact": Exact(),
        "number": Number(),
        "pattern": Pattern(settings.pattern, seconds),
        "json": Json(),
    }


def _right_answers(record: Mapping[str, Any]) -> list[Any]:
    """Of a list, each is right."""
    expected = expected_answer(record)
    if expected is None:
        filled = listed(name for name, value in record.items() if is_filled(value))
        raise Unreadable(
            f"has no `answer` (its filled fields: {filled}). "
            "Add it, or name the record's own with `fields`, like `fields: {answer: result}`."
        )
    return expected if isinstance(expected, list) else [expected]


def _as_written(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():  # as a table stores whole numbers beside others
        return str(int(value))
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, Mapping | list) or value is None:
        raise Unreadable(
            f"has {kind_of(value)} as an answer, not a text or a number. "
            "Name a part of it with `fields`, like `fields: {answer: answer.text}`."
        )
    return str(value)


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> Any:
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError) as error:
        raise Unreadable(f"has a pattern that is no regular expression ({error}). Correct it.") from None


def _no_json(constant: str) -> None:
    raise ValueError(f"JSON has no {constant}")
