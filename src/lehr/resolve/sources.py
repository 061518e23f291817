"""One source of a run: its segments, how many of them are stored, and what is known of its size."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from lehr.config.run import Chat, Source
from lehr.data.cache import Cache, key_of
from lehr.data.discover import discover, format_of
from lehr.data.hub_layout import local_files
from lehr.data.prepare import Input, Preparer, Segment
from lehr.data.readers import kinds_in
from lehr.data.samples import Documents, Samples, SampleSplit, split_samples
from lehr.data.selection import Split, split
from lehr.data.store import Store
from lehr.data.stream import Stream, pass_length
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal

log = logging.getLogger(__name__)

BYTES_PER_TOKEN = 4.2  # for estimates
LISTED_FILES = 20
PEEKED_FILES = 5
SAMPLE_TOKENS = 100_000


@dataclass
class SourceData:
    key: str  # in the run file
    source: Source
    segments: list[Segment]  # none if the hub could not be reached
    holdout_buckets: int
    splits: list[Split] = field(default_factory=list)  # of the first segments, as far as they are stored
    unreachable: str | None = None
    samples: SampleSplit | None = None  # once a source of samples is stored
    by_sample: bool = False  # its steps are counted in samples, so each document of a text is one

    def __post_init__(self) -> None:
        first = [str(self.source.first)] if self.source.first else []
        self._fingerprint = key_of([segment.fingerprint for segment in self.segments], *first)

    @classmethod
    def find(
        cls,
        key: str,
        source: Source,
        buckets: int,
        seed: int,
        cache: Cache,
        patient: bool,
        is_tuning: bool = False,
    ) -> "SourceData":
        """Lists the files. Unless `patient`, a hub that does not answer is noted and not refused.

        `is_tuning` says that the run starts from trained weights, where samples are to be expected.
        """
        with about(key):
            if not source.hub:
                segment = _local_segment(key, source, cache, is_tuning)
                return cls(key, segment.source, [segment], buckets)
            from lehr.data import hub

            try:
                commit, segments = hub.list_segments(source, source.order_seed(seed) or 0, cache, patient)
            except hub.Unreachable as error:
                if patient:
                    raise
                return cls(key, source, [], buckets, unreachable=str(error))
            source = replace(source, revision=commit)
            peek = partial(_hub_kinds, segments[0].inputs[0], cache, patient or is_tuning)
            source = _with_kind(key, source, is_tuning, peek)
            return cls(key, source, [replace(segment, source=source) for segment in segments], buckets)

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    @property
    def is_stored_whole(self) -> bool:
        """Else only as far as the plan reads it."""
        return bool(self.source.has_samples or self.by_sample or self.source.first or not self.source.hub)

    @property
    def counts(self) -> dict[str, int | None]:
        """Once it is stored. `tokens` are without the separators that lehr adds."""
        manifests = [store.manifest for store in self.stores]
        separators = sum(manifest.documents * manifest.separators for manifest in manifests)
        return {
            "documents": sum(manifest.documents for manifest in manifests),
            "tokens": sum(manifest.tokens for manifest in manifests) - separators,
            "separator_tokens": separators,
            "skipped_records": sum(manifest.bad_records for manifest in manifests),
        }

    @property
    def is_exact(self) -> bool:
        return 0 < len(self.splits) == len(self.segments)

    @property
    def stores(self) -> list[Store]:
        return [part.training.store for part in self.splits]

    @property
    def estimated_tokens(self) -> int:
        """From the files' sizes alone, so it does not depend on what the cache happens to hold."""
        segments = self.segments[:1] if self.source.first and self.source.first.steps else self.segments
        return int(sum(segment.estimated_text_bytes for segment in segments) / BYTES_PER_TOKEN)

    @property
    def size(self) -> int:
        """Training tokens, for choices. A hub source's stays an estimate, or they would follow the cache."""
        if self.samples:
            return self.samples.training.tokens
        exact = self.is_exact and self.is_stored_whole
        return sum(part.training.tokens for part in self.splits) if exact else max(1, self.estimated_tokens)

    def pass_tokens(self, chunk_length: int) -> int:
        """Tokens in one pass, estimated for the segments that are not stored."""
        rest = sum(segment.estimated_text_bytes for segment in self.segments[len(self.splits) :])
        whole = self.stored_tokens(chunk_length) + int(rest / BYTES_PER_TOKEN)
        return min(whole, self.source.tokens_per_pass or whole)

    def stored_tokens(self, chunk_length: int) -> int:
        return sum(pass_length(part.training.tokens, chunk_length) for part in self.splits)

    def open_stored(self, preparer: Preparer) -> None:
        """Takes up what the cache already holds."""
        with about(self.key):
            while not self.is_exact and self.segments and (store := preparer.stored(self._next)):
                self._add(store, preparer.tokenizer)

    def store(self, preparer: Preparer, tokens: int | None = None, chunk_length: int = 1) -> None:
        """Stores segments, at least one, until there are `tokens` to train on or none is left."""
        with about(self.key):
            while not self.is_exact and (
                tokens is None or not self.splits or self.stored_tokens(chunk_length) < tokens
            ):
                segment = self._next
                self._add(preparer.store(segment), preparer.tokenizer)
                if self.source.hub:
                    from lehr.data.hub import discard_downloads

                    discard_downloads(segment, preparer.cache)

    def pack(self, chat: Chat, tokenizer: Tokenizer, seed: int) -> None:
        """For a source of samples that is stored whole."""
        if not any(store.manifest.tokens for store in self.stores):
            raise Refusal("holds no sample. Check the path and `fields`.", self.key)
        rest = tokenizer.id_of("pad") or tokenizer.eos_id, self.source.order_seed(seed)
        training, held_out = (
            Samples(self.stores, index, chat, *rest)
            if self.source.has_samples
            else Documents(self.stores, index, *rest)
            for index in split_samples(self.stores, self.holdout_buckets)
        )
        if not training:
            raise Refusal(
                "no sample has an answer, so there is nothing to learn. Check the fields and roles.", self.key
            )
        if answerless := training.answerless + held_out.answerless:
            lacking = "samples without an answer" if self.source.has_samples else "empty documents"
            log.warning(f"{self.key}: {lacking} are left out: {answerless:,}.")
        self.samples = SampleSplit(training, held_out)

    def stream(self, chunk_length: int, seed: int) -> Stream:
        source, segments = self.source, [part.training for part in self.splits]
        order = source.order_seed(seed), source.shuffle_window, source.tokens_per_pass
        return Stream(segments, chunk_length, *order)

    @property
    def _next(self) -> Segment:
        return self.segments[len(self.splits)]

    def _add(self, store: Store, tokenizer: Tokenizer) -> None:
        stores, first = [*self.stores, store], self.source.first
        documents = sum(each.manifest.documents for each in stores)
        if not first or (len(stores) < len(self.segments) and not 0 < first.steps <= documents):
            self._take(store, tokenizer)
            return
        left, kept = first.steps or max(1, int(documents * first.share)), []
        for each in stores:
            kept += [each.leading(left)] if left > 0 else []
            left -= each.manifest.documents
        self.segments, self.splits = self.segments[: len(kept)], []
        for each in kept:
            self._take(each, tokenizer)

    def _take(self, store: Store, tokenizer: Tokenizer) -> None:
        manifest = store.manifest
        if manifest.bad_records:
            number, line, problem = manifest.first_bad_record
            log.warning(
                f"{self.key}: skipped {manifest.bad_records:,} bad record{'s' * (manifest.bad_records > 1)}. "
                f"The first, {store.file_labels[number]}:{line}, {problem}"
            )
        if manifest.partial_samples:
            log.warning(
                f"{self.key}: the chat template leaves out a part of {manifest.partial_samples:,} samples, "
                "such as earlier reasoning. `lehr batch` shows what is trained on."
            )
        # Evaluation reads the first segment only, so that storing more never changes it.
        buckets = (
            0 if manifest.has_answers or self.by_sample else self.holdout_buckets
        )  # `pack` holds samples out
        self.splits.append(split(store, buckets, allow_ranges=not self.splits))
        is_empty = self.is_exact and not any(store.manifest.text_bytes for store in self.stores)
        if is_empty and not manifest.has_answers:
            raise Refusal(f"{manifest.description} holds no text. Check the path and `field`.")
        if manifest.tokens and tokenizer.misses_text(
            store.map()[0][:SAMPLE_TOKENS], manifest.text_bytes / manifest.tokens
        ):
            log.warning(f"{self.key}: the tokenizer has no tokens for much of this text. Choose another.")
        if not self.splits[-1].by_document:
            log.warning(
                f"{self.key}: too few documents ({manifest.documents:,}) to hold some out, so "
                f"{self.splits[-1].held_out.tokens:,} tokens from inside them are held out for evaluation."
            )


@contextmanager
def about(key: str) -> Iterator[None]:
    """Puts a refusal under a key of the run file."""
    try:
        yield
    except Refusal as refusal:
        raise Refusal(str(refusal), refusal.key or key) from None


def _with_kind(key: str, source: Source, is_tuning: bool, peek: Callable[[Source], list[str]]) -> Source:
    """`kind` stays open for a source that is plainly text."""
    if source.kind == "instructions":
        alpaca = replace(source, kind="samples", field="text", fields={"instruction": "instruction"})
        return alpaca if "samples" in peek(alpaca) else replace(source, kind="text")
    kinds = [] if source.kind or source.fields or source.field != "text" else peek(source)
    has_samples = source.has_samples or ("samples" in kinds and (is_tuning or "text" not in kinds))
    if len(kinds) > 1:
        taken, other = ("samples", "text") if has_samples else ("text", "samples")
        log.warning(f"{key} has both `text` and samples, and is read as {taken}. Or set {key}.kind={other}.")
    return source.with_kind("samples", key) if has_samples else source


def _hub_kinds(first: Input, cache: Cache, may_peek: bool, source: Source) -> list[str]:
    key = key_of(first.digest, source.format, source.encoding, *source.fields)
    if (known := cache.note("kinds", key)) is None and may_peek:
        with first.fetch() as file:
            known = " ".join(kinds_in(file, source))
        cache.keep("kinds", key, known)
    return (known or "").split()


def _local_segment(key: str, source: Source, cache: Cache, is_tuning: bool = False) -> Segment:
    named = [str(path) for path in local_files(source)] if source.dataset else source.path
    files, passed_over = discover(Source(tuple(named or ()), format=source.format))
    with_records = [file for file in files if file.format != "text"]

    def peek(read_as: Source) -> list[str]:
        return next(filter(None, (kinds_in(file, read_as) for file in with_records[:PEEKED_FILES])), [])

    source = _with_kind(key, source, is_tuning, peek)
    if source.has_samples:
        passed_over += [file.path for file in files if file.format == "text"]
        if not (files := with_records):
            raise Refusal("samples are records of JSON, CSV, Parquet or Arrow, not plain text. Set `format`.")
    if passed_over:
        more = len(passed_over) - LISTED_FILES
        listed = [*map(str, passed_over[:LISTED_FILES]), *([f"and {more:,} more"] if more > 0 else [])]
        log.warning("\n  ".join([f"{key}: passed over, as hidden or of no format that lehr reads:", *listed]))
    guessed = [file for file in files if not source.format and not format_of(file.path)]
    if guessed:
        log.warning(f"{key}: {guessed[0].label} is read as one plain text. If it is not, set `format`.")
    if source.field != "text" and all(file.format == "text" for file in files):
        log.warning(f"{key}.field has no effect on plain text. If the files have fields, set `format`.")
    return Segment(source, tuple(Input.local(file, cache) for file in files))
