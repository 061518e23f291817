"""Prompts to be answered: the lines of a text, or records in the shapes of tasks."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from lehr.config.sources import Source
from lehr.data.build import bad_record
from lehr.data.discover import DataFile, discover
from lehr.data.readers import read
from lehr.data.records import BadRecord, Record, TextForm
from lehr.data.tasks import Posed, TaskForm
from lehr.errors import Refusal

log = logging.getLogger(__name__)


class Prompt(NamedTuple):
    origin: str  # file:line
    posed: Posed


def read_prompts(source: Source) -> list[Prompt]:
    """In the order of the files."""
    prompts = []
    for file in discover(source)[0]:
        for record in _lines(file, source) if file.format == "text" else read(file, source, TaskForm(source)):
            if isinstance(record, Posed):
                prompts.append(Prompt(f"{file.label}:{record.line}", record))
            elif isinstance(record, BadRecord) and source.bad_records == "skip":
                log.warning(f"{file.label}:{record.line} is skipped: the record {record.problem}")
            else:
                assert isinstance(record, BadRecord)
                raise bad_record(file.label, record.line, record.problem)
    name = ", ".join(source.path or ())
    if not prompts:
        raise Refusal(f"{name} holds no prompt. Write one in each line or record.")
    for note, count in Counter(note for prompt in prompts for note in prompt.posed.notes).items():
        log.warning(f"{name}: in {count:,} of {len(prompts):,} records, {note}")
    return prompts


def _lines(file: DataFile, source: Source) -> Iterator[Record | BadRecord]:
    """Each is taken as it stands, even if it looks like JSON."""
    form = TaskForm(replace(source, fields={}))
    for document in read(file, source, TextForm(source)):
        if isinstance(document, BadRecord):
            yield document
            continue
        for number, line in enumerate("".join(document.blocks).split("\n"), 1):
            if line.strip():
                record = form.record({"messages": [{"role": "user", "content": line}]}, number)
                yield replace(record, is_chat=False) if isinstance(record, Posed) else record
