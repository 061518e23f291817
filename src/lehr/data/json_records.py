"""Records from JSON lines and JSON arrays, one at a time and with their line numbers."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from lehr.config.run import Source
from lehr.data.records import MAX_RECORD_CHARS, BadRecord, Form, Record, TextForm, undecodable
from lehr.errors import Refusal

READ_CHARS = 2**18

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")


def opens_array(text: IO[str]) -> bool:
    """Whether the file is one array, as opposed to lines, of which the first may be a stray list."""
    head = text.read(READ_CHARS).lstrip()
    first, _, rest = head.partition("\n")
    return head.startswith("[") and not (first.rstrip().endswith("]") and rest.lstrip().startswith("{"))


def bounded_lines(text: IO[str], label: str) -> Iterator[str]:
    number = 0
    while line := text.readline(MAX_RECORD_CHARS + 1):
        number += 1
        if len(line) > MAX_RECORD_CHARS:
            raise _too_long(label, number)
        yield line


def line_records(
    text: IO[str], label: str, source: Source, form: Form | None = None
) -> Iterator[Record | BadRecord]:
    form = form or TextForm(source)
    first = True
    for number, line in enumerate(bounded_lines(text, label), 1):
        if line.isspace():
            continue
        if first and line.strip() == "{":
            raise Refusal(
                f"{label}:{number}: an object spread over several lines. "
                "Write one object a line, or put the objects in an array: [{...}, {...}]."
            )
        first = False
        try:
            fields = _DECODER.decode(line.removeprefix("\ufeff"))  # joined files keep their marks
        except (ValueError, RecursionError) as error:
            yield BadRecord(number, _problem(error, line, source))
        else:
            yield form.record(fields, number)


def array_records(
    text: IO[str], label: str, source: Source, form: Form | None = None
) -> Iterator[Record | BadRecord]:
    form = form or TextForm(source)
    scanner = _Scanner(text, label, source)
    scanner.expect("[")
    more = scanner.peek() != "]"
    while more:
        scanner.peek()
        line = scanner.line
        value = scanner.value()
        yield form.record({source.field: value} if isinstance(value, str) else value, line)
        if more := scanner.peek() != "]":
            scanner.expect(",")
    scanner.expect("]")
    scanner.expect("")


class _Scanner:
    """A window over a file, from which the standard decoder takes one value at a time."""

    def __init__(self, text: IO[str], label: str, source: Source) -> None:
        self.line = 1
        self._text = text
        self._label = label
        self._source = source
        self._window = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = _SPACE.match(self._window, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._window) or not self._read_more():
                return self._window[self._at : self._at + 1]

    def expect(self, character: str) -> None:
        if (found := self.peek()) != character:
            wanted, seen = (f"`{text}`" if text else "the end of the file" for text in (character, found))
            raise Refusal(f"{self._label}:{self.line}: expected {wanted}, found {seen}. Repair the JSON.")
        self._advance(self._at + len(character))

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._at)
            except (ValueError, RecursionError) as error:
                if not self._may_be_cut_short(error) or not self._read_more():
                    fault = getattr(error, "pos", self._at)
                    line = self.line + self._window.count("\n", self._at, fault)
                    problem = _problem(error, self._window[fault : fault + 1], self._source)
                    raise Refusal(f"{self._label}:{line}: {problem} Repair the JSON.") from None
            else:
                # A number at the window's edge may go on beyond it.
                if isinstance(value, dict | str) or end + 3 < len(self._window) or not self._read_more():
                    self._advance(end)
                    return value

    def _may_be_cut_short(self, error: Exception) -> bool:
        return isinstance(error, json.JSONDecodeError) and (
            error.msg.startswith("Unterminated string") or error.pos > len(self._window) - 16
        )

    def _advance(self, to: int) -> None:
        self.line += self._window.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        pending = len(self._window) - self._at
        if pending >= MAX_RECORD_CHARS:
            raise _too_long(self._label, self.line)
        if more := self._text.read(max(READ_CHARS, pending)):
            self._window = self._window[self._at :] + more
            self._at = 0
        return bool(more)


def _problem(error: Exception, text: str, source: Source) -> str:
    if isinstance(error, RecursionError):
        return "is nested too deeply to read."
    if re.search("[\0\udc80-\udcff]", text):
        return undecodable(source)
    return f"is not valid JSON ({getattr(error, 'msg', error)})."


def _too_long(label: str, line: int) -> Refusal:
    return Refusal(
        f"{label}:{line}: a record is longer than the limit of {MAX_RECORD_CHARS:,} characters. "
        "Split it, or save it as a plain text file, which may have any length."
    )
