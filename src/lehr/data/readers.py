"""One reader per file format. Each streams, and says of every record at which line it began."""

import csv
import io
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import IO, Any

import pyarrow as pa

from lehr.config.run import Source
from lehr.data import json_records
from lehr.data.conversations import SampleForm
from lehr.data.discover import DataFile
from lehr.data.memory import GivenRecords
from lehr.data.records import (
    ID_FIELDS,
    MAX_RECORD_CHARS,
    BadRecord,
    Form,
    Record,
    TextForm,
    bucket_of,
    new_hash,
    undecodable,
    without_nulls,
)
from lehr.errors import Refusal

RecordFile = DataFile | GivenRecords
Records = Iterator[Record | BadRecord]

BLOCK_CHARS = 2**18
TABLE_ROWS = 256
PEEKED_RECORDS = 20


def read(file: RecordFile, source: Source, form: Form | None = None) -> Records:
    """A bad record is yielded; a fault that leaves the rest of the file unreadable is refused."""
    if form is None:
        form = SampleForm(source) if source.has_samples else TextForm(source)
    if isinstance(file, GivenRecords):
        yield from (form.record(fields, number) for number, fields in enumerate(file, 1))
        return
    try:
        yield from _READERS[file.format](file, form)
    except UnicodeError:
        raise Refusal(f"{file.label} {undecodable(source)}") from None
    except (OSError, pa.ArrowException) as error:
        kind = " ".join(filter(None, (file.compression, file.format)))
        raise Refusal(
            f"Cannot read {file.label} as {kind}: {error}. "
            "Restore the file if it is damaged, or correct its suffix or the source's `format`."
        ) from None


def kinds_in(file: RecordFile, source: Source) -> list[str]:
    """What its first records can be read as: "text", "samples", both or neither."""

    def fits(form: Form) -> bool:
        try:
            first = islice(read(file, source, form), PEEKED_RECORDS)
            return any(isinstance(record, Record) or record.has_fields for record in first)
        except Refusal:  # which reading it in earnest will show
            return False

    if isinstance(file, DataFile) and file.format == "text":
        return ["text"]
    forms: dict[str, Form] = {"text": TextForm(source), "samples": SampleForm(source)}
    return [kind for kind, form in forms.items() if fits(form)]


@contextmanager
def _open_text(file: DataFile, source: Source) -> Iterator[IO[str]]:
    with file.path.open("rb") as raw:
        stream: Any = pa.CompressedInputStream(raw, file.compression) if file.compression else raw
        encoding = "utf-8-sig" if source.encoding.lower() in ("utf-8", "utf8") else source.encoding
        with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
            yield text


@contextmanager
def _open_seekable(file: DataFile) -> Iterator[IO[bytes]]:
    with file.path.open("rb") as raw:
        if not file.compression:
            yield raw
            return
        with tempfile.TemporaryFile() as plain:
            shutil.copyfileobj(pa.CompressedInputStream(raw, file.compression), plain)
            plain.seek(0)
            yield plain


def _text_blocks(file: DataFile, source: Source) -> Iterator[str]:
    with _open_text(file, source) as text:
        blocks: Iterator[str] = iter(partial(text.read, BLOCK_CHARS), "")
        yield from _stripped(blocks) if source.strip else blocks


def _stripped(blocks: Iterator[str]) -> Iterator[str]:
    held = ""
    begun = False
    for block in blocks:
        text = held + block if begun else block.lstrip()
        if body := text.rstrip():
            begun = True
            yield body
        held = text[len(body) :]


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
    """Either suffix is found on arrays and on lines, so the first character decides."""
    source = form.source
    with _open_text(file, source) as text:
        is_array = json_records.opens_array(text)
    with _open_text(file, source) as text:
        if is_array:
            yield from json_records.array_records(text, file.label, source, form)
        else:
            yield from json_records.line_records(text, file.label, source, form)


def _read_csv(file: DataFile, form: Form) -> Records:
    source = form.source
    csv.field_size_limit(MAX_RECORD_CHARS)
    with _open_text(file, source) as text:
        lines = json_records.bounded_lines(text, file.label)
        top = [next(lines, "")]
        while top[-1].isspace() or re.fullmatch(r'"?sep=."?\s*', top[-1]):  # Excel's line, and blank ones
            top[-1:] = ["\n", next(lines, "")]
        if not top[-1]:
            return
        delimiter = _delimiter(top[-1], f"{file.label}:{len(top)}", form)
        quoting: Any = csv.QUOTE_NONE if file.format == "tsv" else csv.QUOTE_MINIMAL
        rows = csv.reader(chain(top, lines), delimiter=delimiter, quoting=quoting, strict=True)
        header: list[str] = []
        while True:
            line = rows.line_num + 1
            try:
                row = next(rows)
            except StopIteration:
                return
            except csv.Error as error:
                problem = f'is not valid CSV ({error}). Inside quotes, write " as "".'
                if delimiter == "\t":
                    problem += " If quotes are plain text in this file, set `format: tsv`."
                if rows.line_num > line:  # it has swallowed other rows, which could not be counted
                    raise Refusal(
                        f"{file.label}:{line}: a quote opens here, and the record {problem}"
                    ) from None
                yield BadRecord(line, problem)
                continue
            if not any(cell.strip() for cell in row):
                continue
            if not header:
                header = [name.strip() for name in row]
            elif any(row[len(header) :]):
                problem = f"has {len(row)} fields under a header of {len(header)}."
                yield BadRecord(line, f"{problem} Put double quotes around text that holds `{delimiter}`.")
            else:
                yield form.record(dict(zip(header, row, strict=False)), line)


def _delimiter(header: str, place: str, form: Form) -> str:
    """The one under which the header names the fields that are needed."""
    source = form.source
    if not header.isprintable() and any(c == "\0" or "\udc80" <= c <= "\udcff" for c in header):
        raise Refusal(f"{place}: the header {undecodable(source)}")
    candidates = {delimiter: next(csv.reader([header], delimiter=delimiter)) for delimiter in ",\t;|"}
    if ".tsv" in place.lower() or source.format == "tsv":
        candidates = {"\t": candidates["\t"]} | candidates
    for delimiter, names in candidates.items():
        if form.columns(names):
            return delimiter
    names = max(candidates.values(), key=len)
    raise Refusal(f"{place}: the header {form.missing(names)}")


def _read_parquet(file: DataFile, form: Form) -> Records:
    import pyarrow.parquet as pq

    with _open_seekable(file) as stream:
        table = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        columns = _columns(table.schema_arrow, file, form)
        yield from _table_records(table.iter_batches(TABLE_ROWS, columns=columns), form)


def _read_arrow(file: DataFile, form: Form) -> Records:
    with _open_seekable(file) as stream:
        is_file_format = stream.read(6) == b"ARROW1"  # `datasets` writes the stream format
        stream.seek(0)
        table = pa.ipc.open_file(stream) if is_file_format else pa.ipc.open_stream(stream)
        batches = map(table.get_batch, range(table.num_record_batches)) if is_file_format else table
        columns = _columns(table.schema, file, form)
        yield from _table_records((batch.select(columns) for batch in batches), form)


def _columns(schema: pa.Schema, file: DataFile, form: Form) -> list[str]:
    """Besides those that the form reads, only the ones that identify a document."""
    if not (needed := list(dict.fromkeys(form.columns(schema.names)))):
        raise Refusal(f"{file.label} {form.missing(schema.names)}")
    ids = (name for name in ID_FIELDS if name in schema.names and name not in needed)
    return [*needed, *(name for name in ids if not pa.types.is_temporal(schema.field(name).type))]


def _table_records(batches: Iterator[pa.RecordBatch], form: Form) -> Records:
    row = 0
    is_text = isinstance(form, TextForm)
    for batch in batches:
        if is_text and batch.schema.types[0] in (pa.string(), pa.large_string()):
            # As bytes, so that one undecodable value is one bad record.
            batch = batch.set_column(0, batch.schema.names[0], batch.column(0).cast(pa.large_binary()))
        for start in range(0, len(batch), TABLE_ROWS):
            for fields in batch.slice(start, TABLE_ROWS).to_pylist():
                row += 1
                yield form.record(
                    fields if is_text else {k: without_nulls(v) for k, v in fields.items()}, row
                )


_READERS: dict[str, Callable[[DataFile, Form], Records]] = {
    "text": _read_text,
    "jsonl": _read_json,
    "json": _read_json,
    "csv": _read_csv,
    "tsv": _read_csv,
    "parquet": _read_parquet,
    "arrow": _read_arrow,
}
