"""Multiple-choice questions, worded as lm-evaluation-harness words them."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from lehr.config.run import Source
from lehr.data import mmlu
from lehr.data.discover import DataFile, ReadOptions, discover
from lehr.data.fields import Unreadable, find_field, is_metadata, kind_of, listed, other_fields
from lehr.data.readers import read
from lehr.data.records import BadRecord, Record, Records, unencodable
from lehr.data.splits import splits_of
from lehr.errors import Refusal

log = logging.getLogger(__name__)

SHAPES = {
    "HellaSwag": ("activity_label", "ctx_a", "ctx_b", "endings", "label"),
    "ARC": ("question", "choices", "answerKey"),
    "plain": ("context", "choices", "answer"),
}
# HellaSwag's `ctx` is `ctx_a` and `ctx_b` together.
_DESCRIPTIONS = ("ctx", "ind", "split", "subject")
_ORIGINAL_MMLU_FILE = re.compile(r"(\w+)_(dev|val|test)\..*", re.IGNORECASE)  # named after its subject


@dataclass(frozen=True)
class Question(Record):
    context: str
    choices: list[str]  # each follows the context after a space
    answer: int


def read_questions(source: Source) -> list[Question]:
    questions = []
    files, _ = discover(source)
    if splits_of([file.path for file in files]):
        log.warning(f"{', '.join(source.path or ())}: all splits are scored together. Name the files of one.")
    for file in files:
        if file.format == "text":
            raise Refusal(
                f"{file.label} is plain text. Questions are records of JSON, CSV, Parquet or Arrow."
            )
        for record in _records(file, source):
            if isinstance(record, BadRecord):
                raise Refusal(f"{file.label}:{record.line}: the record {record.problem}")
            assert isinstance(record, Question)
            questions.append(record)
    if not questions:
        raise Refusal(f"{', '.join(source.path or ())} holds no question. Check the path.")
    for note, count in Counter(note for question in questions for note in question.notes).items():
        log.warning(f"{', '.join(source.path or ())}: in {count:,} of {len(questions):,} questions, {note}")
    return questions


def _records(file: DataFile, source: Source) -> Records:
    """A table whose first row names no question's fields may be one of MMLU's own, which have no header."""
    form = _QuestionForm(source)
    if file.format in ("csv", "tsv") and _first_record(file, form) is None:
        for delimiter in ",\t;":
            bare = replace(file, options=ReadOptions(column_names=mmlu.ORIGINAL_COLUMNS, delimiter=delimiter))
            if isinstance(_first_record(bare, form), Question):
                named = _ORIGINAL_MMLU_FILE.fullmatch(file.path.name)
                return read(bare, source, _QuestionForm(source, named[1].lower() if named else ""))
    return read(file, source, form)


def _first_record(file: DataFile, form: "_QuestionForm") -> Record | BadRecord | None:
    with suppress(Refusal):  # which reading it in earnest will show
        return next(read(file, form.source, form), BadRecord(1, "is a header alone."))
    return None


class _QuestionForm:
    def __init__(self, source: Source, subject: str = "") -> None:
        self.source = source
        self._subject = subject

    def columns(self, names: Iterable[str]) -> list[str]:
        names = list(names)
        layout = mmlu.layout_of(names)
        return _shape(names)[1] or (layout.names if layout else [])

    def missing(self, names: Iterable[str]) -> str:
        shapes = "; ".join(f"{name}: {', '.join(fields)}" for name, fields in SHAPES.items())
        return f"lacks a question's fields ({shapes}; {mmlu.SHAPES}). It has: {listed(names)}."

    def record(self, fields: Any, line: int) -> Record | BadRecord:
        if not isinstance(fields, Mapping):
            return BadRecord(line, f"is {kind_of(fields)}, not an object with a question's fields.")
        shape, names = _shape(list(fields))
        try:
            if names:
                context, choices, place = _worded(shape, [fields[name] for name in names])
            elif layout := mmlu.layout_of(fields):
                context, choices, place = mmlu.worded(fields, layout, self._subject)
                names = [*layout.names, "cot_content"]  # MMLU-Pro's worked answer
            else:
                return BadRecord(line, self.missing(fields))
        except Unreadable as fault:
            return BadRecord(line, str(fault))
        if problem := unencodable("".join([context, *choices]), self.source):
            return BadRecord(line, problem)
        others = other_fields(fields, (), [*names, *_DESCRIPTIONS, *self.source.ignore_fields])
        unused = [name for name in others if not is_metadata(name)]
        notes = (f"these fields are not used: {listed(unused)}.",) if unused else ()
        return Question(line, (), 0, 0, context, choices, place, notes=notes)


def _worded(shape: str, values: list[Any]) -> tuple[str, list[str], int]:
    """The context, the choices, and the right one's place."""
    try:
        context, choices, labels, answer = _WORDINGS[shape](*values)
        if not isinstance(choices, list) or not all(isinstance(text, str) for text in (context, *choices)):
            raise TypeError
    except (TypeError, AttributeError, KeyError, ValueError, RecursionError):
        raise Unreadable(f"has {shape} fields, but not text and a list of texts in them.") from None
    if len(choices) < 2 or not all(choices):
        raise Unreadable("needs two choices or more, none of them empty.")
    place = next((known.index(answer) for known in labels if answer in known), len(choices))
    if place >= len(choices):
        raise Unreadable(f"has the answer `{answer:.40}`, which is none of its {len(choices)} choices.")
    return context, choices, place


def _shape(names: list[str]) -> tuple[str, list[str]]:
    for shape, wanted in SHAPES.items():
        found = [name for name in (find_field(names, name) for name in wanted) if name]
        if len(found) == len(wanted):
            return shape, found
    return "", []


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value  # as a CSV cell holds a list


def _numbers(choices: list) -> list[str]:
    return [str(number) for number in range(len(choices))]


# Each gives the context, the choices, the ways to name them in order of preference, and the answer's name.
Wording = tuple[str, list[str], list[list[str]], str]


def _hellaswag(activity: str, first: str, second: str, endings: Any, label: Any) -> Wording:
    def clean(text: str) -> str:  # of WikiHow's markup
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    choices = [clean(ending) for ending in _parsed(endings)]
    return (
        clean(activity + ": " + first + " " + second.capitalize()),
        choices,
        [_numbers(choices)],
        str(label),
    )


def _arc(question: str, choices: Any, key: Any) -> Wording:
    choices = _parsed(choices)
    return (
        "Question: " + question + "\nAnswer:",
        choices["text"],
        [list(map(str, choices["label"]))],
        str(key),
    )


def _plain(context: str, choices: Any, answer: Any) -> Wording:
    is_cell = isinstance(choices, str)
    choices = _parsed(choices)
    numbers = _numbers(choices)
    letters = list("ABCDEFGHIJKLMNOPQRSTUVWXYZ")
    if isinstance(answer, str) and answer in choices:
        if is_cell and answer in numbers and choices.index(answer) != int(answer):
            raise Unreadable(
                f"has the answer `{answer}`, which is both a choice and an index. Give its letter."
            )
        return context, choices, [choices], answer
    return context, choices, [numbers, letters], str(answer).strip().removesuffix(".0")


_WORDINGS: dict[str, Any] = {"HellaSwag": _hellaswag, "ARC": _arc, "plain": _plain}
