"""What a reader yields: a document with its origin, or the reason why a record is none."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from lehr.config.run import HOLDOUT_BUCKETS, Source

ID_FIELDS = ("id", "document_id", "doc_id", "url")
MAX_RECORD_CHARS = 2**28  # plain text files are streamed and have no limit

_JSON_KINDS = {type(None): "null", bool: "true or false", list: "a list", dict: "an object", str: "a string"}


@dataclass(frozen=True)
class Record:
    line: int  # or row, in Parquet and Arrow
    blocks: Iterable[str]  # the text, in parts where it is too long to hold
    size: int  # in UTF-8 bytes
    bucket: int  # decides whether it is held out


@dataclass(frozen=True)
class BadRecord:
    line: int
    problem: str
    has_fields: bool = False  # it is a sample, though a faulty one


class Form(Protocol):
    """What a reader makes of a record's fields."""

    source: Source

    def columns(self, names: Iterable[str]) -> list[str]:
        """Those that it reads, or none if what it needs is not among them."""

    def missing(self, names: Iterable[str]) -> str: ...

    def record(self, fields: Any, line: int) -> Record | BadRecord: ...


class TextForm:
    def __init__(self, source: Source) -> None:
        self.source = source

    def columns(self, names: Iterable[str]) -> list[str]:
        return [name] if (name := find_field(names, self.source.field)) else []

    def missing(self, names: Iterable[str]) -> str:
        return missing_field(names, self.source)

    def record(self, fields: Any, line: int) -> Record | BadRecord:
        return record_from(fields, line, self.source)


def new_hash() -> "hashlib.blake2b":
    return hashlib.blake2b(digest_size=8)


def bucket_of(identity: "hashlib.blake2b") -> int:
    return int.from_bytes(identity.digest(), "big") % HOLDOUT_BUCKETS


def undecodable(source: Source) -> str:
    return (
        f"holds bytes that are not {source.encoding} text. Save the file as UTF-8, "
        "or set the source's `encoding` (utf-16, cp1252)."
    )


def find_field(names: Iterable[str], wanted: str) -> str | None:
    """The field of that name, or else the only one that differs from it just in case or padding."""
    alike = [name for name in names if name.strip().lower() == wanted.lower()]
    return wanted if wanted in alike else alike[0] if len(alike) == 1 else None


def listed(names: Iterable[str]) -> str:
    return ", ".join(names)[:200] or "none"


def missing_field(names: Iterable[str], source: Source) -> str:
    return (
        f"has no field `{source.field}` (its fields: {listed(names)}). "
        "Name the text's field with `field`, or a sample's with `fields`."
    )


def record_from(fields: Any, line: int, source: Source) -> Record | BadRecord:
    if not isinstance(fields, Mapping):
        return BadRecord(line, f"is {kind_of(fields)}, not an object with the field `{source.field}`.")
    name = source.field if source.field in fields else find_field(fields, source.field)
    if name is None:
        return BadRecord(line, missing_field(fields, source))
    text = fields[name]
    if isinstance(text, bytes):
        text = text.decode("utf-8", "surrogateescape")
    if not isinstance(text, str):
        return BadRecord(line, f"field `{name}` is {kind_of(text)}, not text.")
    if source.strip and not (text := text.strip()):
        return BadRecord(line, f"field `{name}` has no text.")
    try:
        encoded = text.encode()
    except UnicodeEncodeError:
        return BadRecord(line, f"field `{name}` {unencodable(text, source)}")
    return Record(line, (text,), len(encoded), bucket_for(fields, encoded))


def unencodable(text: str, source: Source) -> str | None:
    """Readers turn undecodable bytes into surrogates."""
    if not (match := re.search("[\ud800-\udfff]", text)):
        return None
    is_byte = "\udc80" <= match[0] <= "\udcff"
    return undecodable(source) if is_byte else f"holds {match[0]!a}, which is half of a character."


def bucket_for(fields: Mapping[str, Any], content: bytes) -> int:
    identity = new_hash()
    given = (str(fields[key]) for key in ID_FIELDS if fields.get(key) not in (None, ""))
    identity.update(next(given, "").encode(errors="backslashreplace") or content)
    return bucket_of(identity)


def without_nulls(value: Any) -> Any:
    """A table gives each object the keys of all others in its column."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def kind_of(value: Any) -> str:
    return "a number" if type(value) in (int, float) else _JSON_KINDS.get(type(value), type(value).__name__)
