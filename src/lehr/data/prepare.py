"""From a group of files to its token store, and from several groups to a trained tokenizer.

Both are keyed by content. Moving a file or changing a weight rebuilds nothing.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

from lehr.config.run import Source
from lehr.data import store
from lehr.data.build import Fetch, bad_record, build
from lehr.data.cache import Cache, key_of
from lehr.data.chat import ChatEncoder
from lehr.data.discover import COMPRESSIONS, DataFile, format_in, format_of
from lehr.data.memory import GivenRecords
from lehr.data.pieces import pieces
from lehr.data.readers import RecordFile, read
from lehr.data.records import Record
from lehr.data.store import Manifest, Store
from lehr.data.tokenizer import SPECIAL_TOKENS, Tokenizer, trained_definition

log = logging.getLogger(__name__)

TOKENIZER_SAMPLE_CHARS = 2**28


@dataclass(frozen=True)
class Input:
    """A file, local or remote, or a program's records, as far as it is known without reading its records."""

    label: str
    size: int  # in bytes
    digest: str
    fetch: Fetch

    @classmethod
    def local(cls, file: DataFile, cache: Cache) -> "Input":
        return cls(file.label, file.path.stat().st_size, cache.digest(file.path), lambda: nullcontext(file))

    @classmethod
    def given(cls, records: GivenRecords) -> "Input":
        content = records.content()
        return cls(records.label, content.size, content.digest, lambda: nullcontext(records))

    @property
    def estimated_text_bytes(self) -> int:
        name = PurePath(self.label)
        packing = 3.3 if name.suffix.lower() in COMPRESSIONS else 1.6 if format_of(name) == "parquet" else 1
        return int(self.size * packing)


@dataclass(frozen=True)
class Segment:
    """Files that make one store: all of a local source, or a few of a hub source."""

    source: Source
    inputs: tuple[Input, ...]

    @property
    def fingerprint(self) -> str:
        """Of all that decides the documents."""
        source = self.source
        files = [(file.digest, format_in(source, PurePath(file.label))) for file in self.inputs]
        return key_of(
            files, source.fields if source.has_samples else source.field, source.encoding, source.strip
        )

    @property
    def estimated_text_bytes(self) -> int:
        return sum(file.estimated_text_bytes for file in self.inputs)


@dataclass(frozen=True)
class Preparer:
    cache: Cache
    tokenizer: Tokenizer
    bos: list[int]  # put before each document; the end token always follows it

    @cached_property
    def chat(self) -> ChatEncoder:
        """Samples get their separators from the tokenizer's template."""
        return ChatEncoder(self.tokenizer)

    def stored(self, segment: Segment) -> Store | None:
        folder = self.cache.store_folder(self._key(segment))
        manifest = Manifest.read(folder)
        if manifest is None or not manifest.complete:
            return None
        labels = [file.label for file in segment.inputs]
        if manifest.bad_records and segment.source.bad_records == "refuse":
            number, line, problem = manifest.first_bad_record
            raise bad_record(labels[number], line, problem)
        return Store(folder, manifest, labels)

    def store(self, segment: Segment) -> Store:
        while (ready := self.stored(segment)) is None:
            with self.cache.writing("stores", self._key(segment)) as folder:
                folder.mkdir(exist_ok=True)
                manifest = Manifest.read(folder) or self._new_manifest(segment)
                if not manifest.complete:
                    verb = "Carrying on with" if manifest.tokens else "Tokenizing"
                    log.info(f"{verb} {manifest.description}")
                    started = time.monotonic()
                    fetches = [file.fetch for file in segment.inputs]
                    chat = self._chat_for(segment)
                    manifest = build(
                        folder, manifest, fetches, segment.source, self.tokenizer, self.bos, chat
                    )
                    log.info(f"  {manifest.tokens:,} tokens in {time.monotonic() - started:.1f} s")
        return ready

    def _chat_for(self, segment: Segment) -> ChatEncoder | None:
        return self.chat if segment.source.has_samples else None

    def _key(self, segment: Segment) -> str:
        chat = self._chat_for(segment)
        separators = chat.fingerprint if chat else self.bos
        return key_of(store.FORMAT, segment.fingerprint, self.tokenizer.fingerprint, separators)

    def _new_manifest(self, segment: Segment) -> Manifest:
        chat = self._chat_for(segment)
        others = len(segment.inputs) - 1
        return Manifest(
            dtype="<u2" if self.tokenizer.size <= 2**16 else "<u4",
            separators=0 if chat else 1 + len(self.bos),
            has_answers=chat is not None,
            description=segment.inputs[0].label + (f" and {others:,} more" if others else ""),
        )


def trained_tokenizer(segments: list[Segment], vocab_size: int, cache: Cache, train: bool) -> str | None:
    """The definition of a BPE for these segments; None if it is not in the cache and `train` is off."""
    distinct = dict(sorted({segment.fingerprint: segment for segment in segments}.items()))
    key = key_of(list(distinct), vocab_size, SPECIAL_TOKENS, TOKENIZER_SAMPLE_CHARS)
    definition = cache.note("tokenizers", key)
    if definition is None and train:
        log.info(f"Training a tokenizer of {vocab_size:,} tokens")
        budget = TOKENIZER_SAMPLE_CHARS // len(distinct)
        texts = (text for segment in distinct.values() for text in _sample(segment, budget))
        definition = trained_definition(texts, vocab_size)
        cache.keep("tokenizers", key, definition)
    return definition


def _sample(segment: Segment, budget: int) -> Iterator[str]:
    """The head of each file, in proportion to the file's size."""
    total = sum(file.size for file in segment.inputs) or 1
    for file in segment.inputs:
        left = budget * file.size // total
        with file.fetch() as opened:
            for piece in _file_pieces(opened, segment.source):
                yield piece
                if (left := left - len(piece)) <= 0:
                    break


def _file_pieces(file: RecordFile, source: Source) -> Iterator[str]:
    for record in read(file, source):
        if isinstance(record, Record):
            yield from (piece for _, piece, _ in pieces(record.blocks))
        elif source.bad_records == "refuse":
            raise bad_record(file.label, record.line, record.problem)
