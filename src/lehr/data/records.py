"""What a reader yields: a document with its origin, or the reason why a record is none."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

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


def missing_field(names: Iterable[str], source: Source) -> str:
    listed = ", ".join(names)[:200] or "none"
    return f"has no field `{source.field}` (its fields: {listed}). Name the text's field with `field`."


def record_from(fields: Any, line: int, source: Source) -> Record | BadRecord:
    if not isinstance(fields, Mapping):
        return BadRecord(line, f"is {_kind(fields)}, not an object with the field `{source.field}`.")
    name = source.field if source.field in fields else find_field(fields, source.field)
    if name is None:
        return BadRecord(line, missing_field(fields, source))
    text = fields[name]
    if isinstance(text, bytes):
        text = text.decode("utf-8", "surrogateescape")
    if not isinstance(text, str):
        return BadRecord(line, f"field `{name}` is {_kind(text)}, not text.")
    if source.strip and not (text := text.strip()):
        return BadRecord(line, f"field `{name}` has no text.")
    try:
        encoded = text.encode()  # readers turn undecodable bytes into surrogates, which fail here
    except UnicodeEncodeError as error:
        if not "\udc80" <= (character := text[error.start]) <= "\udcff":
            return BadRecord(line, f"field `{name}` holds {character!a}, which is half of a character.")
        return BadRecord(line, f"field `{name}` {undecodable(source)}")
    identity = new_hash()
    given = (str(fields[key]) for key in ID_FIELDS if fields.get(key) not in (None, ""))
    identity.update(next(given, "").encode(errors="backslashreplace") or encoded)
    return Record(line, (text,), len(encoded), bucket_of(identity))


def _kind(value: Any) -> str:
    return "a number" if type(value) in (int, float) else _JSON_KINDS.get(type(value), type(value).__name__)
