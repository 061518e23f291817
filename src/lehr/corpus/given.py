"""The data that a Python program passes: what it holds, and how it takes the place of a run's source."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from lehr.config import Run
from lehr.config.schema import locate
from lehr.config.sources import Source
from lehr.data.fields import is_lone_message
from lehr.data.memory import GivenRecords
from lehr.errors import Refusal, suggest

GIVEN = "the program's data"

# The keys of a source that still mean something when a program's data replaces its files.
_ORDER_KEYS = ("shuffle", "repeat", "shuffle_window", "tokens_per_pass")
_ID_KEYS = ("eos_id", "ignore_id", "predict_starts", "max_tokens")
_RECORD_KEYS = ("field", "fields", "ignore_fields", "kind", "strip", "bad_records", "first", "rules")


def shape_of(key: str, source: Source, given: Any) -> Literal["ids", "rows", "records"]:
    """By its first item: one id, a row of ids, or else what a tokenizer has yet to read."""
    first = _first_item(key, given)
    if isinstance(first, str) or first is None:
        return "records"
    if isinstance(first, int | np.integer) or getattr(first, "ndim", None) == 0:
        return "ids"
    if isinstance(first, Mapping):
        names_its_fields = source.kind == "text" or source.has_samples or source.field != "text"
        has_ids = "input_ids" in first and not (source.python and names_its_fields)
        return "rows" if has_ids else "records"
    is_chat = isinstance(first, list | tuple) and any(isinstance(item, Mapping) for item in first)
    return "records" if is_chat else "rows"


def given_records(key: str, source: Source, given: Any) -> GivenRecords:
    first = given[0]
    is_message = isinstance(first, Mapping) and is_lone_message(map(str, first))
    if is_message and first.keys().isdisjoint(source.text_fields) and not source.fields:
        given = [[given[index] for index in range(len(given))]]  # all of it is one chat
    return GivenRecords(f"{_name(key)} (from Python)", given, source.string_field)


def with_own_sources(run: Run, given: Mapping[str, Any]) -> Run:
    """Each takes the place of the run's source of that name, in its order."""
    sources = dict(run.sources)
    held_out = dict(run.eval.sources)
    answers = dict(run.eval.answers)
    sections = {"sources": sources, "eval.sources": held_out, "eval.answers": answers}
    has_records = False
    for name, items in given.items():
        place = next((place for place, section in sections.items() if name in section), None)
        if place is None:
            known = suggest(name, [*sources, *held_out, *answers])
            raise Refusal(
                f"The run has no source `{name}`. {known} Or add `{name}: {{python: true}}` to `sources`."
            )
        section = sections[place]
        key = f"{place}.{name}"
        try:
            are_records = shape_of(key, section[name], items) == "records"
        except Refusal as refusal:
            raise locate(Refusal(str(refusal), key), run.document) from None
        section[name] = _from_python(section[name], are_records)
        has_records = has_records or are_records
    has_files = any(source.path or source.hub or source.dataset for source in sources.values())
    if given and not (has_records or has_files):
        run = replace(run, chat=None)  # it was for the samples that are gone
    return replace(run, sources=sources, eval=replace(run.eval, sources=held_out, answers=answers))


def _from_python(source: Source, are_records: bool) -> Source:
    if source.python and not source.has_tokens:
        return source
    kept = list(_ORDER_KEYS)
    if not are_records:
        kept += _ID_KEYS
    elif not source.has_tokens:
        kept += _RECORD_KEYS
    seed = source.seed if source.shuffle else None
    return Source(python=True, seed=seed, **{name: getattr(source, name) for name in kept})


def _first_item(key: str, given: Any) -> Any:
    if given is None:
        raise Refusal(
            f"comes from a Python program. Start it with lehr.Trainer(run, sources={{{_name(key)!r}: ...}})."
        )
    if isinstance(given, str | bytes):
        raise Refusal("is one string. Pass a list of them, like [text], or name a file with `path`.")
    if isinstance(given, Mapping) and 0 not in given:
        raise Refusal("is a mapping. Pass a list of records, or one split of a data set, like data['train'].")
    try:
        if not len(given):
            raise Refusal("holds neither ids nor samples. Check what the program passes.")
        return given[0]
    except (TypeError, LookupError):
        raise Refusal(
            "must have a length and take an index, so that any step can be read. Pass a list."
        ) from None


def _name(key: str) -> str:
    return key.removeprefix("eval.").partition(".")[2]
