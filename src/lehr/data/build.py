"""Builds a token store in bounded memory: read a batch while the library tokenizes the ones before it."""

import logging
import os
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lehr.config.run import Source
from lehr.data.chat import ChatEncoder
from lehr.data.conversations import Conversation
from lehr.data.pieces import encode_pieces, pieces
from lehr.data.readers import RecordFile, read
from lehr.data.records import BadRecord
from lehr.data.store import DOCUMENT, Manifest
from lehr.data.templates import Rendered, Span
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal

log = logging.getLogger(__name__)

BATCH_CHARS = 2**17 * max(2, min(32, os.cpu_count() or 1))
BATCH_PIECES = 4096
COMMIT_SECONDS = 5.0

# Has a file at hand for the time of a `with`; a hub's file is downloaded on entry and removed on exit.
Fetch = Callable[[], AbstractContextManager[RecordFile]]
Encoded = Sequence[tuple[list[int], np.ndarray | None]]  # ids, and for a sample which are in an answer


@dataclass
class _Batch:
    texts: list[tuple[str, str]] = field(default_factory=list)
    # For each piece: whether it opens its document, and the document's entry if it closes it.
    marks: list[tuple[bool, tuple[int, int, int] | None]] = field(default_factory=list)
    answers: list[list[Span]] = field(default_factory=list)  # for each text, in a store of samples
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
    files: list[Fetch],
    source: Source,
    tokenizer: Tokenizer,
    bos: list[int],
    chat: ChatEncoder | None = None,
) -> Manifest:
    """Carries on from `manifest` to the end of the files. With `chat`, they hold samples."""
    for path, size in manifest.file_sizes(folder).items():
        path.touch()
        os.truncate(path, size)
    manifest.write(folder)

    def encode(batch: _Batch) -> Encoded:
        if chat:
            return chat.encode(
                [(text, spans) for (_, text), spans in zip(batch.texts, batch.answers, strict=True)]
            )
        return [(ids, None) for ids in encode_pieces(tokenizer, batch.texts)]

    with ExitStack() as held, ThreadPoolExecutor(2) as pool:
        outputs = [held.enter_context(path.open("ab")) for path in manifest.file_sizes(folder)]
        writer = _Writer(folder, manifest, outputs, *(([], []) if chat else (bos, [tokenizer.eos_id])))
        in_flight: deque[tuple[_Batch, Future[Encoded]]] = deque()
        for batch in _batches(files, source, replace(manifest), chat):
            in_flight.append((batch, pool.submit(encode, batch)))
            if len(in_flight) > 2:
                writer.append(*in_flight.popleft())
        while in_flight:
            writer.append(*in_flight.popleft())
    return writer.committed


def _batches(
    files: list[Fetch], source: Source, reached: Manifest, chat: ChatEncoder | None
) -> Iterator[_Batch]:
    batch = _Batch()
    for number in range(reached.files_done, len(files)):
        with files[number]() as file:
            for record in islice(read(file, source), reached.records_done, None):
                reached.records_done += 1
                if chat and isinstance(record, Conversation):
                    record = chat.template.apply(record)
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
                parts = pieces(record.blocks)
                if isinstance(record, Rendered):
                    parts = (("", text, True) for text in record.blocks)
                    batch.answers.append(record.answers)
                    reached.partial_samples += record.is_partial
                for index, (context, piece, last) in enumerate(parts):
                    batch.texts.append((context, piece))
                    batch.marks.append((index == 0, (record.line, number, record.bucket) if last else None))
                    batch.chars += len(piece)
                    full = batch.chars >= BATCH_CHARS or len(batch.texts) >= BATCH_PIECES
                    if full or (last and index):  # else a run of long documents might never be committed
                        batch.reached = replace(reached) if last else None
                        yield batch
                        batch = _Batch()
        reached.files_done = number + 1
        reached.records_done = 0
    batch.reached = replace(reached, complete=True)
    yield batch


class _Writer:
    def __init__(
        self, folder: Path, start: Manifest, files: Sequence[BinaryIO], bos: list[int], eos: list[int]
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
        for (piece, answers), (opens, entry) in zip(encoded.result(), batch.marks, strict=True):
            ids.fromlist(self._bos + piece if opens and self._bos else piece)
            if answers is not None:
                self._files[2].write(answers.tobytes())
            if entry:
                ids.fromlist(self._eos)
                entries.append((self._tokens + len(ids), *entry))
        values = np.frombuffer(ids, np.uintc)
        self._files[0].write(values.astype(self.committed.dtype).tobytes())
        self._files[1].write(np.array(entries, DOCUMENT).tobytes())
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
        for file in self._files:
            file.flush()
            os.fsync(file.fileno())
        self.committed = replace(
            reached, tokens=self._tokens, documents=self._documents, largest_id=self._largest_id
        )
        self.committed.write(self._folder)
        self._committed_at = time.monotonic()
