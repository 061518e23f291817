"""Builds a token store in bounded memory: read a batch while the library tokenizes the ones before it."""

import logging
import os
import time
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np

from lehr.config.run import Source
from lehr.data.chat import ChatEncoder
from lehr.data.checksums import Appender
from lehr.data.conversations import Conversation
from lehr.data.inputs import Input
from lehr.data.manifest import ANSWERS, DOCUMENT, DOCUMENTS, TOKENS, Manifest
from lehr.data.pieces import encode_pieces, pieces
from lehr.data.preference_ids import RenderedAnswers, encode_answers, render_answers
from lehr.data.preference_records import Judged
from lehr.data.readers import read
from lehr.data.records import BadRecord
from lehr.data.templates import Rendered, Span
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal

log = logging.getLogger(__name__)

BATCH_CHARS = 2**17 * max(2, min(32, os.cpu_count() or 1))
BATCH_PIECES = 4096
COMMIT_SECONDS = 5.0
MOST_NOTES = 50  # distinct ones; records may each have a field of their own
OTHER_NOTES = "there is more of this kind, which is not listed."

Encoded = Sequence[tuple[list[int], np.ndarray | None]]  # ids, and for a sample which are in an answer


@dataclass
class _Batch:
    texts: list[tuple[str, str]] = field(default_factory=list)
    # For each piece: whether it opens its document, and the document's entry if it closes it.
    marks: list[tuple[bool, tuple[int, int, int] | None]] = field(default_factory=list)
    answers: list[list[Span]] = field(default_factory=list)  # for each text, in a store of samples
    preferences: list[RenderedAnswers] = field(default_factory=list)  # or in one of preferences
    chars: int = 0
    reached: Manifest | None = None  # the reader's part of the manifest, if the batch ends a document


def bad_record(label: str, line: int, problem: str) -> Refusal:
    return Refusal(
        f"{label}:{line}: the record {problem} "
        "To skip and count such records, set the source's `bad_records: skip`."
    )


def build(
    folder: Path,
    manifest: Manifest,
    files: Sequence[Input],
    source: Source,
    tokenizer: Tokenizer,
    bos: list[int],
    chat: ChatEncoder | None = None,
) -> Manifest:
    """Carries on from `manifest` to the end of the files. With `chat`, they hold samples."""

    def encode(batch: _Batch) -> Encoded:
        if chat and source.has_preferences:
            return encode_answers(chat, batch.preferences)
        if chat:
            return chat.encode(
                [(text, spans) for (_, text), spans in zip(batch.texts, batch.answers, strict=True)]
            )
        return [(ids, None) for ids in encode_pieces(tokenizer, batch.texts)]

    with ExitStack() as held, ThreadPoolExecutor(2) as pool:
        outputs = {
            name: held.enter_context(closing(Appender(folder / name, size)))
            for name, size in manifest.sizes.items()
        }
        manifest.write(folder)
        writer = _Writer(folder, manifest, outputs, *(([], []) if chat else (bos, [tokenizer.eos_id])))
        in_flight: deque[tuple[_Batch, Future[Encoded]]] = deque()
        for batch in _batches(files, source, deepcopy(manifest), chat):
            in_flight.append((batch, pool.submit(encode, batch)))
            if len(in_flight) > 2:
                writer.append(*in_flight.popleft())
        while in_flight:
            writer.append(*in_flight.popleft())
    return writer.committed


def _batches(
    files: Sequence[Input], source: Source, reached: Manifest, chat: ChatEncoder | None
) -> Iterator[_Batch]:
    batch = _Batch()
    for number in range(reached.files_done, len(files)):
        with files[number].fetch() as file:
            for record in islice(read(file, source), reached.records_done, None):
                reached.records_done += 1
                if chat and isinstance(record, Conversation):
                    record = chat.template.apply(record)
                elif chat and isinstance(record, Judged):
                    record = render_answers(chat, record)
                if isinstance(record, BadRecord):
                    if source.bad_records == "refuse":
                        raise bad_record(file.label, record.line, record.problem)
                    reached.bad_records += 1
                    reached.first_bad_record = reached.first_bad_record or [
                        number,
                        record.line,
                        record.problem,
                    ]
                    continue
                reached.text_bytes += record.size
                if record.notes:
                    _count(record.notes, reached.notes)
                parts = pieces(record.blocks)
                if isinstance(record, Rendered):
                    parts = (("", text, True) for text in record.blocks)
                    batch.answers.append(record.answers)
                    reached.partial_samples += record.is_partial
                elif isinstance(record, RenderedAnswers):
                    parts = iter([("", "".join(record.blocks), True)])
                    batch.preferences.append(record)
                    reached.partial_samples += record.is_partial
                for index, (context, piece, last) in enumerate(parts):
                    batch.texts.append((context, piece))
                    batch.marks.append((index == 0, (record.line, number, record.bucket) if last else None))
                    batch.chars += len(piece)
                    full = batch.chars >= BATCH_CHARS or len(batch.texts) >= BATCH_PIECES
                    if full or (last and index):  # else a run of long documents might never be committed
                        files[number].check()
                        batch.reached = deepcopy(reached) if last else None
                        yield batch
                        batch = _Batch()
        reached.files_done = number + 1
        reached.records_done = 0
    batch.reached = replace(reached, complete=True)
    yield batch


def _count(notes: Sequence[str], counts: dict[str, int]) -> None:
    for note in dict.fromkeys(notes):
        if note not in counts and len(counts) >= MOST_NOTES:
            counts[OTHER_NOTES] = counts.get(OTHER_NOTES, 0) + 1
            return
        counts[note] = counts.get(note, 0) + 1


class _Writer:
    def __init__(
        self, folder: Path, start: Manifest, files: dict[str, Appender], bos: list[int], eos: list[int]
    ) -> None:
        self.committed = start
        self._folder = folder
        self._files = files
        self._bos = bos
        self._eos = eos
        self._tokens = start.tokens
        self._documents = start.documents
        self._largest_id = start.largest_id
        self._committed_at = self._reported_at = time.monotonic()

    def append(self, batch: _Batch, encoded: Future[Encoded]) -> None:
        ids = array("I")
        entries = []
        masks = []
        for (piece, answers), (opens, entry) in zip(encoded.result(), batch.marks, strict=True):
            ids.fromlist(self._bos + piece if opens and self._bos else piece)
            if answers is not None:
                masks.append(answers.tobytes())
            if entry:
                ids.fromlist(self._eos)
                entries.append((self._tokens + len(ids), *entry))
        values = np.frombuffer(ids, np.uintc)
        self._files[TOKENS].write(values.astype(self.committed.dtype).tobytes())
        self._files[DOCUMENTS].write(np.array(entries, DOCUMENT).tobytes())
        if masks:
            self._files[ANSWERS].write(b"".join(masks))
        self._tokens = self._tokens + len(ids)
        self._documents = self._documents + len(entries)
        self._largest_id = int(values.max(initial=self._largest_id))

        now = time.monotonic()
        if batch.reached and (batch.reached.complete or now - self._committed_at >= COMMIT_SECONDS):
            self._commit(batch.reached)
        if now - self._reported_at > 15:
            log.info(f"  {self._documents:,} documents and {self._tokens:,} tokens so far")
            self._reported_at = now

    def _commit(self, reached: Manifest) -> None:
        self.committed = replace(
            reached,
            tokens=self._tokens,
            documents=self._documents,
            largest_id=self._largest_id,
            tail_checksums={name: file.sync() for name, file in self._files.items()},
        )
        self.committed.write(self._folder)
        self._committed_at = time.monotonic()
