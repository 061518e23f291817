"""Strings, chats and records that a program holds in memory, as the records that a file would have."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from lehr.data.records import without_nulls
from lehr.errors import Refusal

TABLE_ROWS = 1024


class Content(NamedTuple):
    size: int  # in bytes, as JSON lines
    digest: str


@dataclass(frozen=True)
class GivenRecords:
    """Of anything with a length and an index. An item's number, from 1, stands in for a file's line."""

    label: str  # its name in messages
    items: Any
    field: str  # that a bare string is the text of

    def __iter__(self) -> Iterator[Any]:
        for number, item in enumerate(self._items(), 1):
            try:
                plain = _plain(item)
            except RecursionError:
                raise Refusal(f"{self.label}:{number}: the record holds itself. Pass plain values.") from None
            if isinstance(plain, str):
                yield {self.field: plain}
            elif isinstance(plain, list):
                yield {"messages": plain}
            else:
                yield plain

    def content(self) -> Content:
        digest = hashlib.sha256()
        size = 0
        for record in self:
            line = json.dumps(record, default=_as_text).encode() + b"\n"
            digest.update(line)
            size += len(line)
        return Content(size, digest.hexdigest())

    def _items(self) -> Iterator[Any]:
        # A table of `datasets` gives a slice, as columns, in about the time of one row.
        if not (hasattr(self.items, "column_names") and isinstance(self.items[:1], Mapping)):
            yield from (self.items[index] for index in range(len(self.items)))
            return
        for start in range(0, len(self.items), TABLE_ROWS):
            columns = self.items[start : start + TABLE_ROWS]
            for values in zip(*columns.values(), strict=True):
                yield dict(zip(columns, map(without_nulls, values), strict=True))


def _plain(value: Any) -> Any:
    """With lists for tuples and arrays, as JSON would have them."""
    if type(value) is str:
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _as_text(value: Any) -> str:
    """An object without a text of its own, like an image, is never read. Its `repr` may hold an address."""
    return type(value).__name__ if type(value).__str__ is object.__str__ else str(value)
