"""What a reader yields: a document with its origin, or the reason why a record is none."""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from lehr.config.run import HOLDOUT_BUCKETS, Source
from lehr.data.fields import (
    LONE_MESSAGE,
    UNREAD,
    Unreadable,
    UnusedFields,
    find_holder,
    is_filled,
    is_lone_message,
    is_metadata,
    kind_of,
    listed,
    other_fields,
    value_at,
)
from lehr.data.marks import each_flag, may_be_mark, record_marks, with_marked_columns

ID_FIELDS = ("id", "document_id", "doc_id", "url")
LAYOUTS = 64  # sets of fields for which a form remembers where to look. Most files have one.
MAX_RECORD_CHARS = 2**28  # plain text files are streamed and have no limit


@dataclass(frozen=True)
class Record:
    line: int  # or row, in Parquet and Arrow
    blocks: Iterable[str]  # the text, in parts where it is too long to hold
    size: int  # in UTF-8 bytes
    bucket: int  # decides whether it is held out
    # What the user should hear of, such as an unused field. Each is said once, with its count of records.
    notes: tuple[str, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class BadRecord:
    line: int
    problem: str
    has_fields: bool = False  # it is a sample, though a faulty one
    is_preference: bool = False  # the whole source is at fault, so it cannot be skipped


Records = Iterator[Record | BadRecord]


class Form(Protocol):
    """What a reader makes of a record's fields."""

    source: Source

    def columns(self, names: Iterable[str]) -> list[str]:
        """Those that it reads, or none if what it needs is not among them."""

    def missing(self, names: Iterable[str]) -> str: ...

    def record(self, fields: Any, line: int) -> Record | BadRecord: ...


class _Layout(NamedTuple):
    texts: list[tuple[str, str]]  # the fields that may hold the text, each with the source's name for it
    # The names of all else that is not metadata, if there is one text, whole in its field, and no mark.
    unused: list[str] | None


class TextForm:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._paths = source.text_fields
        self._unused = UnusedFields(of_text=True)
        self._layout_of = lru_cache(LAYOUTS)(self._layout)

    def columns(self, names: Iterable[str]) -> list[str]:
        names = list(names)
        needed = [holder for holder, _ in self._layout(names).texts]
        return with_marked_columns(needed, names, self.source) if self.source.rules > 1 else needed

    def missing(self, names: Iterable[str]) -> str:
        if is_lone_message(names):
            return f"{LONE_MESSAGE} Or name its text with `field`."
        names = list(names)
        wanted = " or ".join(f"`{path}`" for path in self._paths)
        may_be_task = {"prompt", "question", "problem"} & {name.lower() for name in names}
        as_tasks = " To learn from rewards for its answers, set `objective: grpo`." if may_be_task else ""
        return (
            f"has no field {wanted} (its fields: {listed(names)}). Name the text's field with `field`, "
            "or several like `field: [text, body]`, or a sample's with `fields`, "
            f"like `fields: {{prompt: question, completion: answer}}`.{as_tasks}"
        )

    def record(self, fields: Any, line: int) -> Record | BadRecord:
        if not isinstance(fields, Mapping):
            return BadRecord(line, f"is {kind_of(fields)}, not an object with the field `{self._paths[0]}`.")
        try:
            return self._read(fields, line)
        except Unreadable as fault:
            return BadRecord(line, str(fault), is_preference=fault.is_preference)

    def _layout(self, names: Collection[str]) -> _Layout:
        texts = [(holder, path) for path in self._paths if (holder := find_holder(names, path))]
        others = other_fields(dict.fromkeys(names, UNREAD), texts, self.source.ignore_fields)
        if len(texts) != 1 or "." in texts[0][1] or any(map(may_be_mark, others)):
            return _Layout(texts, None)
        return _Layout(texts, [name for name in others if not is_metadata(name, of_text=True)])

    def _read(self, fields: Mapping[str, Any], line: int) -> Record:
        found, unused = self._layout_of(tuple(fields))
        if len(found) > 1:
            found = ([each for each in found if is_filled(fields[each[0]])] or found)[:1]
        if unused == [] or self.source.rules == 1:
            notes: tuple[str, ...] = ()
        elif unused:
            notes = self._unused.notes({name: fields[name] for name in unused if is_filled(fields[name])})
        else:
            notes = self._check_others(fields, found)
        if not found:
            raise Unreadable(self.missing(fields))
        holder, name = found[0]
        text = value_at(fields, holder, name)
        if isinstance(text, bytes):
            text = text.decode("utf-8", "surrogateescape")
        if not isinstance(text, str):
            raise Unreadable(f"has {kind_of(text)} in the field `{name}`, not text.")
        if self.source.strip and not (text := text.strip()):
            raise Unreadable(f"has no text in the field `{name}`.")
        try:
            encoded = text.encode()
        except UnicodeEncodeError:
            raise Unreadable(f"has a field `{name}` that {unencodable(text, self.source)}") from None
        return Record(line, (text,), len(encoded), bucket_for(fields, encoded), notes=notes)

    def _check_others(self, fields: Mapping[str, Any], used: list[tuple[str, str]]) -> tuple[str, ...]:
        """Refuses a text that is marked as not to be learnt, and gives the notes on unused fields."""
        others = other_fields(fields, used, self.source.ignore_fields)
        marks = record_marks(fields, others, self.source, is_sample=False)
        for name, flags in marks.items():
            if used and not all(each_flag({name: flags})):
                raise Unreadable(
                    f"is marked by `{name}` as not to be learnt. "
                    "If that is no such mark, list it in the source's `ignore_fields`."
                )
        return self._unused.notes({name: value for name, value in others.items() if name not in marks})


def new_hash() -> "hashlib.blake2b":
    return hashlib.blake2b(digest_size=8)


def bucket_of(identity: "hashlib.blake2b") -> int:
    return int.from_bytes(identity.digest(), "big") % HOLDOUT_BUCKETS


def undecodable(source: Source) -> str:
    return (
        f"holds bytes that are not {source.encoding} text. Save the file as UTF-8, "
        "or set the source's `encoding` (utf-16, cp1252)."
    )


def unencodable(text: str, source: Source) -> str | None:
    """Readers turn undecodable bytes into surrogates."""
    if not (match := re.search("[\ud800-\udfff]", text)):
        return None
    is_byte = "\udc80" <= match[0] <= "\udcff"
    return undecodable(source) if is_byte else f"holds {match[0]!a}, which is half of a character."


def bucket_for(fields: Mapping[str, Any], content: bytes) -> int:
    identity = new_hash()
    for key in ID_FIELDS:
        if fields.get(key) not in (None, ""):
            content = str(fields[key]).encode(errors="backslashreplace")
            break
    identity.update(content)
    return bucket_of(identity)


def without_nulls(value: Any) -> Any:
    """A table gives each object the keys of all others in its column."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
