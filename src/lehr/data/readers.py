"""One reader per file format. Each streams, and says of every record at which line it began."""

import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import IO

from lehr.config.run import Source
from lehr.data import json_records
from lehr.data.conversations import SampleForm
from lehr.data.csv_records import csv_records
from lehr.data.discover import DataFile
from lehr.data.first_rules import FirstSampleForm
from lehr.data.memory import GivenRecords
from lehr.data.preference_records import FORMS, Judged, LabelledForm, PairForm
from lehr.data.records import BadRecord, Form, Record, Records, TextForm, bucket_of, new_hash, undecodable
from lehr.data.table_records import arrow_records, parquet_records
from lehr.data.tasks import TaskForm
from lehr.data.unpacking import BLOCK_BYTES, DAMAGE, check_unpacked, foreign_kind, open_unpacked
from lehr.data.wrappers import find_wrapper
from lehr.errors import Refusal

RecordFile = DataFile | GivenRecords

BLOCK_CHARS = 2**18
PEEKED_RECORDS = 20
APPROVED = "approved"  # stands among the kinds of samples whose labels all say that they are good


class PreferenceRefusal(Refusal):
    """Whichever kind the source is taken for."""


def read(file: RecordFile, source: Source, form: Form | None = None) -> Records:
    """A bad record is yielded; a fault that leaves the rest of the file unreadable is refused."""
    if form is None:
        form = sample_form(source) if source.has_samples else TextForm(source)
    for record in _given(file, form) if isinstance(file, GivenRecords) else _stored(file, form):
        if isinstance(record, BadRecord) and record.is_preference:
            raise PreferenceRefusal(f"{file.label}:{record.line}: the record {record.problem}")
        yield record


def sample_form(source: Source) -> Form:
    if source.kind == "tasks":
        return TaskForm(source)
    if source.kind in FORMS:
        return FORMS[source.kind](source)
    return SampleForm(source) if source.rules > 1 else FirstSampleForm(source)


def kinds_in(file: RecordFile, source: Source) -> list[str]:
    """What its first records can be read as: "text", "samples", both or neither, or a kind of preferences."""

    def fits(form: Form) -> bool:
        try:
            first = islice(read(file, source, form), PEEKED_RECORDS)
            return any(isinstance(record, Record) or record.has_fields for record in first)
        except PreferenceRefusal:
            raise
        except Refusal:  # which reading it in earnest will show
            return False

    if isinstance(file, DataFile) and file.format == "text":
        return ["text"]
    forms: dict[str, Form] = {"text": TextForm(source), "samples": sample_form(source)}
    if source.fields:  # which a text has none of, and which may have turned preferences into samples
        del forms["text"]
    try:
        kinds = [kind for kind, form in forms.items() if fits(form)]
    except PreferenceRefusal:
        if kind := next((kind for kind, form in FORMS.items() if fits(form(source))), None):
            return [kind]
        raise
    if not kinds and source.rules > 1 and source.kind is None and fits(PairForm(source)):
        return ["pairs"]  # whose first `rejected` are all empty
    labels = _labels_in(file, source) if "samples" in kinds and source.rules > 1 else set()
    if False in labels:
        return ["labelled"]
    return [*kinds, APPROVED] if labels else kinds


def _labels_in(file: RecordFile, source: Source) -> set[bool]:
    """Up to the first that is bad, if the first records have labels. A file may be sorted by them."""
    labels: set[bool] = set()
    with suppress(Refusal):  # which reading it in earnest will show
        for number, record in enumerate(read(file, source, LabelledForm(source)), 1):
            if isinstance(record, Judged):
                labels.update(record.desirable)
            if False in labels or (number >= PEEKED_RECORDS and not labels):
                break
    return labels


def _given(records: GivenRecords, form: Form) -> Records:
    return (form.record(fields, number) for number, fields in enumerate(records, 1))


def _stored(file: DataFile, form: Form) -> Records:
    source = form.source
    try:
        foreign = foreign_kind(file) if source.rules > 1 else None
        if not foreign:
            yield from _READERS[file.format](file, form)
        elif source.bad_records == "skip" and file.format == "text":  # the file is one record
            yield BadRecord(1, f"is {foreign}")
        else:
            raise Refusal(f"{file.label} is {foreign}")
    except UnicodeError:
        raise Refusal(f"{file.label} {undecodable(source)}") from None
    except DAMAGE as error:
        kind = " ".join(filter(None, (file.compression, file.format)))
        raise Refusal(
            f"Cannot read {file.label} as {kind}: {error}. "
            "Restore the file if it is damaged, or correct its suffix or the source's `format`."
        ) from None


@contextmanager
def _open_text(file: DataFile, source: Source) -> Iterator[IO[str]]:
    with open_unpacked(file) as stream:
        encoding = "utf-8-sig" if source.encoding.lower() in ("utf-8", "utf8") else source.encoding
        with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
            yield text


@contextmanager
def _open_seekable(file: DataFile) -> Iterator[IO[bytes]]:
    with open_unpacked(file) as stream:
        if not file.compression:
            yield stream
            return
        with tempfile.TemporaryFile() as plain:
            packed = file.path.stat().st_size
            while block := stream.read(BLOCK_BYTES):
                check_unpacked(plain.tell() + len(block), packed, file.label, "Unpack it first.")
                plain.write(block)
            plain.seek(0)
            yield plain


def _text_blocks(file: DataFile, source: Source) -> Iterator[str]:
    with _open_text(file, source) as text:
        blocks: Iterator[str] = iter(partial(text.read, BLOCK_CHARS), "")
        yield from _stripped(blocks) if source.strip else blocks


def _stripped(blocks: Iterator[str]) -> Iterator[str]:
    held: list[str] = []  # white space, which counts only if more text follows
    for block in blocks:
        text = block if held else block.lstrip()
        if body := text.rstrip():
            yield from filter(None, held)
            yield body
            held = [text[len(body) :]]
        elif held:
            held.append(text)


def _read_text(file: DataFile, form: Form) -> Records:
    """The file is one document. It is checked whole first, so that a bad one is never half stored."""
    source = form.source
    identity = new_hash()
    size = 0
    line = 1
    for block in _text_blocks(file, source):
        try:
            encoded = block.encode()
            fault = block.find("\0")  # UTF-16 without a mark, or no text at all
        except UnicodeEncodeError as error:
            fault = error.start
        if fault >= 0:
            yield BadRecord(line + block.count("\n", 0, fault), undecodable(source))
            return
        identity.update(encoded)
        size = size + len(encoded)
        line = line + block.count("\n")
    if source.strip and not size:
        yield BadRecord(1, "has no text.")
    else:
        yield Record(1, _text_blocks(file, source), size, bucket_of(identity))


def _read_json(file: DataFile, form: Form) -> Records:
    """Either suffix is found on arrays, on objects around one and on lines, so the content decides."""
    source = form.source
    key = file.options.json_field
    notes: tuple[str, ...] = ()
    if not key and source.rules > 1:
        with _open_text(file, source) as text:
            key, notes = find_wrapper(json_records.outline(text, file.label, source), file.label, form)
    if key:
        with _open_text(file, source) as text:
            for record in json_records.wrapped_records(text, file.label, key, form):
                yield replace(record, notes=record.notes + notes) if isinstance(record, Record) else record
        return
    with _open_text(file, source) as text:
        is_array = json_records.opens_array(text)
    with _open_text(file, source) as text:
        if is_array:
            yield from json_records.array_records(text, file.label, form)
        else:
            yield from json_records.line_records(text, file.label, form)


def _read_csv(file: DataFile, form: Form) -> Records:
    with _open_text(file, form.source) as text:
        yield from csv_records(text, file, form)


def _read_table(records: Callable[[IO[bytes], str, Form], Records], file: DataFile, form: Form) -> Records:
    with _open_seekable(file) as stream:
        yield from records(stream, file.label, form)


_READERS: dict[str, Callable[[DataFile, Form], Records]] = {
    "text": _read_text,
    "jsonl": _read_json,
    "json": _read_json,
    "csv": _read_csv,
    "tsv": _read_csv,
    "parquet": partial(_read_table, parquet_records),
    "arrow": partial(_read_table, arrow_records),
}
