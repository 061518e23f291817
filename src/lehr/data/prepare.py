"""From a group of files to its token store, and from several groups to a trained tokenizer.

Both are keyed by content. Moving a file or changing a weight rebuilds nothing.
"""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path, PurePath

from lehr.config.sources import RULES, Source
from lehr.data.build import bad_record, build
from lehr.data.cache import Cache, key_of
from lehr.data.chat import ChatEncoder
from lehr.data.discover import ReadOptions, format_in
from lehr.data.inputs import Input
from lehr.data.manifest import FORMAT, FORMAT_WITHOUT_CHECKSUMS, Manifest
from lehr.data.pieces import pieces
from lehr.data.readers import RecordFile, read
from lehr.data.records import Record
from lehr.data.slot import Slot
from lehr.data.store import Store
from lehr.data.tokenizer import SPECIAL_TOKENS, Tokenizer, trained_definition

log = logging.getLogger(__name__)

TOKENIZER_SAMPLE_CHARS = 2**28
MEASURED_BYTES = 2**22  # of a packed file, for an estimate of its size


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
        names = source.fields if source.has_samples else source.field
        later = [source.rules] if source.has_samples and source.rules > 1 else []
        options = [asdict(file.options) for file in self.inputs if file.options != ReadOptions()]
        ignored = [source.ignore_fields] if source.ignore_fields else []
        kind = [source.kind] if source.has_preferences or source.kind == "tasks" else []
        return key_of(files, names, source.encoding, source.strip, *later, *options, *ignored, *kind)

    @cached_property
    def estimated_text_bytes(self) -> int:
        """By the usual ratios of packing, unless the largest file shows them to be far too low."""
        usual = sum(file.estimated_text_bytes for file in self.inputs)
        largest = max(self.inputs, key=lambda file: file.size)
        factor = largest.unpacked_size(MEASURED_BYTES) / max(1, largest.estimated_text_bytes)
        return int(usual * factor) if factor > 2 else usual


@dataclass(frozen=True)
class Preparer:
    cache: Cache
    tokenizer: Tokenizer
    bos: list[int]  # put before each document; the end token always follows it

    @cached_property
    def chats(self) -> dict[int, ChatEncoder]:
        """By a source's rules. Samples get their separators from the tokenizer's template."""
        return {rules: ChatEncoder(self.tokenizer, rules) for rules in range(1, RULES + 1)}

    def stored(self, segment: Segment) -> Store | None:
        slot = self._slot_in_use(segment)
        if (manifest := slot.ready()) is None:
            return None
        labels = [file.label for file in segment.inputs]
        if manifest.bad_records and segment.source.bad_records == "refuse":
            number, line, problem = manifest.first_bad_record
            raise bad_record(labels[number], line, problem)
        return Store(slot.folder, manifest, labels, slot)

    def store(self, segment: Segment) -> Store:
        while (ready := self.stored(segment)) is None:
            slot = self._slot_in_use(segment)
            earlier = self._slot(segment, FORMAT_WITHOUT_CHECKSUMS)
            if slot.key != earlier.key and _is_reusable(Manifest.read(earlier.folder), segment):
                slot.take_over(earlier)
            slot.fill()
        return ready

    def _slot_in_use(self, segment: Segment) -> Slot:
        """That of an earlier lehr, if only it has a complete store."""
        slot = self._slot(segment, FORMAT)
        if slot.folder.exists():
            return slot
        earlier = self._slot(segment, FORMAT_WITHOUT_CHECKSUMS)
        manifest = Manifest.read(earlier.folder)
        return earlier if manifest and manifest.complete and _is_reusable(manifest, segment) else slot

    def _slot(self, segment: Segment, store_format: int) -> Slot:
        source = segment.source
        chat = self.chats[source.rules] if source.has_samples else None
        separators = chat.fingerprint if chat else self.bos
        ingredients = [store_format, segment.fingerprint, self.tokenizer.fingerprint, separators]
        if store_format != FORMAT_WITHOUT_CHECKSUMS:
            ingredients.append(source.rules)
        others = len(segment.inputs) - 1
        empty = Manifest(
            dtype="<u2" if self.tokenizer.size <= 2**16 else "<u4",
            separators=0 if chat else 1 + len(self.bos),
            has_answers=chat is not None,
            description=segment.inputs[0].label + (f" and {others:,} more" if others else ""),
        )

        def carry_on(folder: Path, manifest: Manifest) -> Manifest:
            return build(folder, manifest, segment.inputs, source, self.tokenizer, self.bos, chat)

        return Slot(self.cache, key_of(*ingredients), empty, carry_on)


def _is_reusable(earlier: Manifest | None, segment: Segment) -> bool:
    """A store that was built by the first rules. Later ones may read a record that those could not."""
    return earlier is not None and (segment.source.rules == 1 or not earlier.bad_records)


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
