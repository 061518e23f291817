"""One call of a user's reward, and what can come of it."""

import math
import numbers
import traceback
from collections.abc import Callable, Generator, Sequence
from copy import deepcopy
from decimal import Decimal
from typing import Any, NamedTuple, Protocol

Function = Callable[[str, str, dict[str, Any]], Any]
Outcome = float | str  # its value, or what the reward did instead, like "raised KeyError: 'a'"
Outcomes = Generator[Outcome, None, None]


class Call(NamedTuple):
    prompt: str
    answer: str
    record: dict[str, Any]


class Caller(Protocol):
    def outcomes(self, calls: Sequence[Call]) -> Outcomes:
        """In their order. Whoever has seen enough may close it."""

    def close(self) -> None: ...


def outcome_of(function: Function, call: Call) -> Outcome:
    """The function gets a copy of the record, so that it cannot alter what later calls get."""
    try:
        return _as_number(function(call.prompt, call.answer, deepcopy(call.record)))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        place = place_in([(frame.filename, frame.lineno or 0) for frame in frames])
        return f"raised {type(error).__name__}{place}: {error!s:.500}"


def hung(seconds: float, place: str = "") -> str:
    return f"timed out after {seconds:g} s{place}"


def place_in(frames: Sequence[tuple[str, int]]) -> str:
    """The innermost line in the reward's own file. `frames` begin with the reward's."""
    own = [line for file, line in frames if file == frames[0][0]]
    return f" at {frames[0][0]}:{own[-1]}" if own else ""


def _as_number(value: Any) -> Outcome:
    if getattr(value, "ndim", None) == 0:  # of NumPy or torch
        value = value.item()
    if not isinstance(value, numbers.Real | Decimal):
        return f"gave {value!r:.80}, which is no number"
    number = float(value)
    if math.isnan(number):
        return "gave NaN"
    # Training holds a reward, and sums of a step's, in 32 bits.
    return number if abs(number) < 1e30 else f"gave {number}, which is infinite or too large to train on"
