"""Which kind of data a source has, by its keys, its files' names and its first records."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lehr.config.refusals import about
from lehr.config.sources import ID_KEYS, Source
from lehr.corpus.given import GIVEN, given_records, shape_of
from lehr.data.cache import key_of
from lehr.data.discover import discover, format_of
from lehr.data.hub_layout import local_files
from lehr.data.kinds.ids import ListedIds, ListedRandomIds
from lehr.data.kinds.prepared_rows import ListedRows
from lehr.data.kinds.samples import ListedDocuments, ListedSamples
from lehr.data.kinds.text import ListedText
from lehr.data.prepare import Input, Segment
from lehr.data.prepared_rows import Rows
from lehr.data.readers import kinds_in
from lehr.data.source import Listing, Lookup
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
}


class Found(NamedTuple):
    source: Source  # with its kind
    segments: tuple[Segment, ...]
    unreachable: str | None = None


def list_source(key: str, source: Source, lookup: Lookup) -> Listing:
    with about(key):
        if source.python and shape_of(key, source, lookup.given) != "records":
            return _list_ids(key, source, [], lookup)
        paths = _token_paths(key, source, lookup) if source.path else []
        if paths or source.has_tokens:
            return _list_ids(key, source, paths, lookup)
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
    if kind == "text" and lookup.counted_in_samples:
        kind = "documents"
    return RECORD_KINDS[kind](
        key=key,
        source=found.source,
        holdout_buckets=lookup.holdout_buckets,
        unreachable=found.unreachable,
        segments=found.segments,
        read_whole=lookup.read_whole,
    )


def _list_ids(key: str, source: Source, paths: list[Path], lookup: Lookup) -> Listing:
    if source.kind != "tokens":
        source.refuse_keys(["kind"], "is for text, and this source has token ids", key)
    source = source.with_kind("tokens", key)
    buckets = lookup.holdout_buckets
    if source.random:
        seed = lookup.seed if source.seed is None else source.seed
        ids = TokenSet([RandomIds(source.random, seed)], source)
        return ListedRandomIds(key=key, source=source, holdout_buckets=buckets, ids=ids, seed=seed)
    content = _given_ids(key, source, lookup) if source.python else _ids_in_files(source, paths)
    if isinstance(content, Rows):
        return ListedRows(key=key, source=source, holdout_buckets=buckets, rows=content)
    return ListedIds(key=key, source=source, holdout_buckets=buckets, ids=content)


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


def _token_paths(key: str, source: Source, lookup: Lookup) -> list[Path]:
    paths, passed_over = token_paths(source, lookup.for_evaluation)
    if passed_over:
        names = ", ".join(map(str, passed_over[:5]))
        if len(passed_over) > 5:
            names += f" and {len(passed_over) - 5:,} more"
        reason = "as meant for another use or a folder of its own" if paths else "as the source has text"
        way_out = "Name them to read them." if paths else "`kind: tokens` reads them in its place."
        log.warning(f"{key}: token files are passed over, {reason}: {names}. {way_out}")
    return paths


def _in_memory(key: str, source: Source, lookup: Lookup) -> Found:
    records = given_records(key, source, lookup.given)
    source = _with_kind(key, source, lookup, partial(kinds_in, records))
    return Found(source, (Segment(source, (Input.given(records),)),))


def _on_hub(key: str, source: Source, lookup: Lookup) -> Found:
    from lehr.data import hub

    seed = source.order_seed(lookup.seed) or 0
    try:
        commit, segments = hub.list_segments(source, seed, lookup.cache, lookup.patient)
    except hub.Unreachable as error:
        if lookup.patient:
            raise
        return Found(source, (), unreachable=str(error))
    peek = partial(_kinds_on_hub, segments[0].inputs[0], lookup)
    source = _with_kind(key, replace(source, revision=commit), lookup, peek)
    return Found(source, tuple(replace(segment, source=source) for segment in segments))


def _kinds_on_hub(first: Input, lookup: Lookup, source: Source) -> list[str]:
    """The answer is kept, as it takes a download."""
    key = key_of(first.digest, source.format, source.encoding, *source.fields)
    known = lookup.cache.note("kinds", key)
    if known is None and (lookup.patient or lookup.expects_samples):
        with first.fetch() as file:
            known = " ".join(kinds_in(file, source))
        lookup.cache.keep("kinds", key, known)
    return (known or "").split()


def _on_disk(key: str, source: Source, lookup: Lookup) -> Found:
    named = [str(path) for path in local_files(source)] if source.dataset else source.path
    files, passed_over = discover(Source(tuple(named or ()), format=source.format))
    with_records = [file for file in files if file.format != "text"]

    def peek(read_as: Source) -> list[str]:
        return next(filter(None, (kinds_in(file, read_as) for file in with_records[:PEEKED_FILES])), [])

    source = _with_kind(key, source, lookup, peek)
    if source.has_samples:
        if not with_records:
            raise Refusal("samples are records of JSON, CSV, Parquet or Arrow, not plain text. Set `format`.")
        passed_over += [file.path for file in files if file.format == "text"]
        files = with_records
    if passed_over:
        lines = [str(path) for path in passed_over[:20]]
        if len(passed_over) > len(lines):
            lines.append(f"and {len(passed_over) - len(lines):,} more")
        log.warning("\n  ".join([f"{key}: passed over, as hidden or of no format that lehr reads:", *lines]))
    guessed = [file for file in files if not source.format and not format_of(file.path)]
    if guessed:
        log.warning(f"{key}: {guessed[0].label} is read as one plain text. If it is not, set `format`.")
    if source.field != "text" and not with_records:
        log.warning(f"{key}.field has no effect on plain text. If the files have fields, set `format`.")
    return Found(source, (Segment(source, tuple(Input.local(file, lookup.cache) for file in files)),))


def _with_kind(key: str, source: Source, lookup: Lookup, peek: Callable[[Source], list[str]]) -> Source:
    """`peek` tells what its first records can be read as. `kind` stays open for one that is plainly text."""
    if source.kind == "instructions":
        alpaca = replace(source, kind="samples", field="text", fields={"instruction": "instruction"})
        return alpaca if "samples" in peek(alpaca) else replace(source, kind="text")
    if source.fields:
        return source.with_kind("samples", key)
    if source.kind or source.field != "text":
        return source
    kinds = peek(source)
    kind = "samples" if "samples" in kinds and (lookup.expects_samples or "text" not in kinds) else "text"
    for other in set(kinds) - {kind}:
        log.warning(f"{key} has both `text` and samples, and is read as {kind}. Or set {key}.kind={other}.")
    return source.with_kind("samples", key) if kind == "samples" else source
