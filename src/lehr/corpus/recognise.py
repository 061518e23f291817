"""Which kind of data a source has, by its keys, its files' names and its first records."""

import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lehr.config.refusals import about
from lehr.config.sources import ID_KEYS, PREFERENCE_FIELDS, Source
from lehr.corpus.given import GIVEN, given_records, shape_of
from lehr.corpus.on_disk import files_on_disk, report_left_out
from lehr.data.cache import key_of
from lehr.data.discover import DataFile, format_of, some_names
from lehr.data.first_records import check_first_records
from lehr.data.hub_layout import report_begun_files
from lehr.data.inputs import Input
from lehr.data.kinds.ids import ListedIds, ListedRandomIds
from lehr.data.kinds.preferences import ListedPreferences
from lehr.data.kinds.prepared_rows import ListedRows
from lehr.data.kinds.samples import ListedDocuments, ListedSamples
from lehr.data.kinds.tasks import ListedTasks
from lehr.data.kinds.text import ListedText
from lehr.data.prepare import Segment
from lehr.data.prepared_rows import Rows
from lehr.data.readers import APPROVED, kinds_in
from lehr.data.source import Listing, Lookup
from lehr.data.splits import Chosen, choose
from lehr.data.tokens.recognise import is_preset, open_files, token_paths
from lehr.data.tokens.sets import TokenSet
from lehr.data.tokens.unstored import GivenIds, RandomIds
from lehr.errors import Refusal

log = logging.getLogger(__name__)

PEEKED_FILES = 5

# What records can be read as.
RECORD_KINDS: dict[str, type[ListedText]] = {
    "text": ListedText,
    "documents": ListedDocuments,
    "samples": ListedSamples,
    "pairs": ListedPreferences,
    "labelled": ListedPreferences,
    "tasks": ListedTasks,
}


class Found(NamedTuple):
    source: Source  # with its kind
    segments: tuple[Segment, ...]
    unreachable: str | None = None
    validation: tuple[Path, ...] = ()


def list_source(key: str, source: Source, lookup: Lookup) -> Listing:
    with about(key):
        if source.python and shape_of(key, source, lookup.given) != "records":
            return _list_ids(key, source, Chosen([], []), lookup)
        chosen = _token_paths(key, source, lookup)
        if chosen.paths or source.has_tokens:
            return _list_ids(key, source, chosen, lookup)
    return list_records(key, source, lookup)


def list_records(key: str, source: Source, lookup: Lookup) -> ListedText:
    source.refuse_keys(ID_KEYS, "is for token files, and this source is text", key)
    with about(key):
        if source.python:
            found = _in_memory(key, source, lookup)
        elif source.hub:
            found = _on_hub(key, source, lookup)
        else:
            found = _on_disk(key, source, lookup)
    kind = "samples" if found.source.has_samples else "text"
    if found.source.kind in (*PREFERENCE_FIELDS, "tasks"):
        kind = found.source.kind
    if kind == "text" and lookup.counted_in_samples:
        kind = "documents"
    return RECORD_KINDS[kind](
        key=key,
        source=found.source,
        holdout_buckets=0 if found.validation else lookup.holdout_buckets,
        validation=found.validation,
        unreachable=found.unreachable,
        segments=found.segments,
        read_whole=lookup.read_whole,
    )


def _list_ids(key: str, source: Source, chosen: Chosen, lookup: Lookup) -> Listing:
    if source.kind != "tokens":
        source.refuse_keys(["kind"], "is for text, and this source has token ids", key)
    source = source.with_kind("tokens", key)
    validation = tuple(chosen.validation)
    buckets = 0 if validation else lookup.holdout_buckets
    if source.random:
        seed = lookup.seed if source.seed is None else source.seed
        ids = TokenSet([RandomIds(source.random, seed)], source)
        return ListedRandomIds(key=key, source=source, holdout_buckets=buckets, ids=ids, seed=seed)
    content = _given_ids(key, source, lookup) if source.python else _ids_in_files(source, chosen.paths)
    if isinstance(content, Rows):
        return ListedRows(
            key=key, source=source, holdout_buckets=buckets, validation=validation, rows=content
        )
    return ListedIds(key=key, source=source, holdout_buckets=buckets, validation=validation, ids=content)


def _given_ids(key: str, source: Source, lookup: Lookup) -> TokenSet | Rows:
    if shape_of(key, source, lookup.given) == "ids":
        return TokenSet([GivenIds(GIVEN, lookup.given)], source)
    return Rows({GIVEN: lookup.given})


def _ids_in_files(source: Source, paths: list[Path]) -> TokenSet | Rows:
    others = [path for path in paths if not is_preset(path, source)]
    if others == paths:
        return TokenSet(open_files(paths, source), source)
    if others:
        raise Refusal(f"{others[0]} is not a file of batches like the others. Give it a source of its own.")
    from lehr.formats.preset_batches import read_preset

    return Rows({str(path): read_preset(path) for path in paths})


def _token_paths(key: str, source: Source, lookup: Lookup) -> Chosen:
    found = token_paths(source, lookup.for_evaluation)
    paths = {pattern: each.paths for pattern, each in found.items() if each.paths}
    if passed_over := [path for each in found.values() for path in each.passed_over]:
        reason = "as meant for another use or a folder of its own" if paths else "as the source has text"
        way_out = "Name them to read them." if paths else "`kind: tokens` reads them in its place."
        log.warning(f"{key}: token files are passed over, {reason}: {some_names(passed_over)}. {way_out}")
    return choose(key, source, paths, lookup.for_evaluation, are_ids=True)


def _in_memory(key: str, source: Source, lookup: Lookup) -> Found:
    records = given_records(key, source, lookup.given)
    source = _with_kind(key, source, lookup, partial(kinds_in, records))
    return Found(source, (Segment(source, (Input.given(records),)),))


def _on_hub(key: str, source: Source, lookup: Lookup) -> Found:
    from lehr.data import hub

    try:
        split = hub.list_split(source, lookup.cache, lookup.patient)
    except hub.Unreachable as error:
        if lookup.patient:
            raise
        return Found(source, (), unreachable=str(error))
    source = replace(source, revision=split.commit)
    report_left_out(key, split.left_out)
    if source.rules == 1:
        begun = [file.name for file in split.files]
        report_begun_files(key, source, begun, partial(hub.names_if_reachable, cache=lookup.cache))
    segments = hub.segments_of(source, split, source.order_seed(lookup.seed) or 0, lookup.cache)
    first = segments[0].inputs[0]
    source = _with_kind(key, source, lookup, partial(_kinds_on_hub, first, lookup))
    if lookup.patient:  # a plan downloads nothing for this
        check_first_records(Segment(source, (first,)), lookup.cache)
    return Found(source, tuple(replace(segment, source=source) for segment in segments))


def _kinds_on_hub(first: Input, lookup: Lookup, source: Source) -> list[str]:
    """The answer is kept, as it takes a download."""
    reading = [source.rules, source.field, source.ignore_fields, asdict(first.options)]
    later = reading if source.rules > 1 else []
    renamed = [path for name, path in source.fields.items() if path != name]
    as_tasks = ["tasks"] if source.kind == "tasks" else []
    key = key_of(first.digest, source.format, source.encoding, *source.fields, *renamed, *later, *as_tasks)
    known = lookup.cache.note("kinds", key)
    if known is None and (lookup.patient or lookup.expects_samples):
        with first.fetch() as file:
            known = " ".join(kinds_in(file, source))
        lookup.cache.keep("kinds", key, known)
    return (known or "").split()


def _on_disk(key: str, source: Source, lookup: Lookup) -> Found:
    files, passed_over, validation = files_on_disk(key, source, lookup)
    with_records = [file for file in files if file.format != "text"]

    def peek(read_as: Source) -> list[str]:
        kinds = next(filter(None, (kinds_in(file, read_as) for file in with_records[:PEEKED_FILES])), [])
        if APPROVED in kinds and any("labelled" in kinds_in(file, read_as) for file in with_records[1:]):
            return ["labelled"]
        return kinds

    source = _with_kind(key, source, lookup, peek)
    if source.has_samples:
        if not with_records:
            raise Refusal("samples are records of JSON, CSV, Parquet or Arrow, not plain text. Set `format`.")
        passed_over += [file.path for file in files if file.format == "text"]
        files = with_records
        validation = [path for path in validation if DataFile.at(path, source).format != "text"]
    if passed_over:
        lines = [str(path) for path in passed_over[:20]]
        if len(passed_over) > len(lines):
            lines.append(f"and {len(passed_over) - len(lines):,} more")
        log.warning("\n  ".join([f"{key}: passed over, as hidden or of no format that lehr reads:", *lines]))
    segment = Segment(source, tuple(Input.local(file, lookup.cache) for file in files))
    check_first_records(segment, lookup.cache)
    guessed = [file for file in files if not source.format and not format_of(file.path)]
    if guessed:
        log.warning(f"{key}: {guessed[0].label} is read as one plain text. If it is not, set `format`.")
    if source.field != "text" and not with_records:
        log.warning(f"{key}.field has no effect on plain text. If the files have fields, set `format`.")
    return Found(source, (segment,), validation=tuple(validation))


def _with_kind(key: str, source: Source, lookup: Lookup, peek: Callable[[Source], list[str]]) -> Source:
    """`peek` tells what its first records can be read as. `kind` stays open for one that is plainly text."""
    if source.kind == "instructions":
        alpaca = replace(source, kind="samples", field="text", fields={"instruction": "instruction"})
        return alpaca if "samples" in peek(alpaca) else replace(source, kind="text")
    if source.kind or source.field != "text":
        return source
    kinds = [source.kind_by_fields] if source.kind_by_fields else peek(source)
    if lookup.may_be_tasks and not kinds and _has_tasks(source, peek):
        return source.with_kind("tasks", key)
    if lookup.expects_labels and APPROVED in kinds:
        return source.with_kind("labelled", key)
    for preferences in PREFERENCE_FIELDS:
        if preferences in kinds:
            return source.with_kind(preferences, key)
    has_samples = bool(source.fields) or (
        "samples" in kinds and (lookup.expects_samples or "text" not in kinds)
    )
    if has_samples and APPROVED in kinds:
        log.warning(
            f"{key}: no label marks an answer as bad, so all are imitated. "
            "For KTO, add a source of bad ones and set `objective: kto`."
        )
    if not source.fields and {"text", "samples"} <= set(kinds):
        kind, other = ("samples", "text") if has_samples else ("text", "samples")
        log.warning(f"{key} has both `text` and samples, and is read as {kind}. Or set {key}.kind={other}.")
    return source.with_kind("samples", key) if has_samples else source


def _has_tasks(source: Source, peek: Callable[[Source], list[str]]) -> bool:
    if source.rules == 1 or source.strip or source.shuffle_window or source.tokens_per_pass:
        return False
    return bool(peek(replace(source, kind="tasks")))
