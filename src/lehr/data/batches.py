"""The rows of a training step, and the fixed rows of an evaluation."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from lehr.config import Plan
from lehr.config.plan import Row
from lehr.data.batch import ALL_ROWS, Batch, DataRank
from lehr.data.packing import pack_in_order
from lehr.data.samples import Piece, Samples, SampleStream
from lehr.data.selection import Origin, Selection
from lehr.data.stream import Tokens, TokenSource, read_in_order
from lehr.values import IGNORED

NARROWEST_ROW = 256  # of a step that packs its own samples; powers of two from here keep the shapes few


@dataclass(frozen=True)
class GatheredRow(Row):
    """Of a step that is a number of samples."""

    pieces: tuple[Piece, ...]
    tokens: int  # without padding
    width: int


class Batches:
    """`batches[step]` follows from the plan alone. While a step trains, a thread fetches the next."""

    def __init__(
        self,
        plan: Plan,
        sources: Mapping[str, TokenSource],
        isolate: bool,
        seed: int = 0,
        share: DataRank = ALL_ROWS,
    ) -> None:
        self._share = share
        self._plan, self._sources, self._isolate, self._seed = plan, sources, isolate, seed
        self._pool = ThreadPoolExecutor(1, "lehr-batches")
        self._ahead: dict[int, Future[Batch]] = {}

    def __getitem__(self, step: int) -> Batch:
        batch = self._ahead[step].result() if step in self._ahead else self.fetch(step)
        self._ahead = {step + 1: self._pool.submit(self.fetch, step + 1)} if step < self._plan.steps else {}
        return batch

    def rows(self, step: int) -> list[Row]:
        """The plan's, without the empty ones that end a pass over samples."""
        planned, seq_len = self._plan.rows(step), self._plan.phase(step).seq_len

        def is_empty(row: Row) -> bool:
            source = self._sources[row.source]
            return isinstance(source, SampleStream) and not source.members(row.start, seq_len)

        planned = [row for row in planned if not is_empty(row)] or planned[:1]
        return self._gathered(planned, seq_len) if self._plan.phase(step).by_sample else planned

    def fetch(self, step: int) -> Batch:
        seq_len, planned = self._plan.phase(step).seq_len, self.rows(step)
        own = self._share.rows(len(planned))
        size = self._share.padded_size(len(planned))
        rows = [self._read(planned[index], seq_len) for index in own]
        nothing = np.zeros(
            (0, planned[0].width if isinstance(planned[0], GatheredRow) else seq_len), np.int64
        )
        batch = Batch.of(rows, self._isolate) if rows else Batch(nothing, nothing, None)
        keys = np.random.SeedSequence([self._seed, step]).generate_state(len(planned)).astype(np.int64)
        names = self._plan.phase(step).mix.names
        sources = np.eye(len(names), dtype=np.float32)[[names.index(planned[index].source) for index in own]]
        return replace(batch, keys=keys[own], sources=sources if len(names) > 1 else None).padded(size)

    def tokens(self, step: int) -> int:
        """The plan's or, where it counts samples, as many as they have."""
        if not (phase := self._plan.phase(step)).by_sample:
            return phase.tokens_per_step
        return sum(row.tokens if isinstance(row, GatheredRow) else phase.seq_len for row in self.rows(step))

    def origins(self, row: Row, seq_len: int) -> list[Origin]:
        source = self._sources[row.source]
        if isinstance(row, GatheredRow) and isinstance(source, SampleStream):
            return list(source.samples.origins([piece.sample for piece in row.pieces]))
        return source.origins(row.start, seq_len)

    def _read(self, row: Row, seq_len: int) -> Tokens:
        source = self._sources[row.source]
        if isinstance(row, GatheredRow) and isinstance(source, SampleStream):
            return source.samples.gathered(row.pieces, seq_len, row.width)
        return source.read(row.start, seq_len)

    def _gathered(self, planned: list[Row], seq_len: int) -> list[Row]:
        """Each source's samples, packed in their order into rows no wider than the longest needs."""
        by_source = {name: list(rows) for name, rows in groupby(planned, lambda row: row.source)}
        streams = {name: s for name in by_source if isinstance(s := self._sources[name], SampleStream)}
        pieces = {
            name: [
                piece
                for row in by_source[name]
                for sample in stream.members(row.start, seq_len)
                for piece in stream.samples.pieces(sample, seq_len)
            ]
            for name, stream in streams.items()
        }
        longest = max((length for found in pieces.values() for _, length in found), default=seq_len)
        is_free = len(streams) == len(by_source) and all(stream.samples.packs for stream in streams.values())
        width = min(seq_len, max(NARROWEST_ROW, 1 << (longest - 1).bit_length())) if is_free else seq_len
        rows: list[Row] = []
        for name, own in by_source.items():
            if not (found := pieces.get(name)):
                rows += own
                continue
            lengths = [length for _, length in found]
            for row in pack_in_order(lengths if streams[name].samples.packs else [width] * len(found), width):
                content = tuple(found[n][0] for n in row), sum(lengths[n] for n in row)
                rows.append(GatheredRow(name, own[0].start, *content, width))
        return rows


def evaluation_batches(
    selection: Selection | Samples, seq_len: int, tokens: int | None, rows_per_batch: int, isolate: bool
) -> Iterator[Batch]:
    """Every target once or, beyond `tokens`, evenly spaced rows of them."""
    targets = selection.tokens - 1

    def row(number: int) -> Tokens:
        if isinstance(selection, Samples):
            return selection.row(selection.table(seq_len).rows[number], seq_len)
        text = read_in_order(selection, number * seq_len, seq_len)
        exists = np.arange(seq_len) < targets - number * seq_len
        return text._replace(targets=np.where(exists, text.targets, IGNORED))

    available = (
        len(selection.table(seq_len).rows) if isinstance(selection, Samples) else -(-targets // seq_len)
    )
    wanted = available if tokens is None else min(available, -(-tokens // seq_len))
    for first in range(0, wanted, rows_per_batch):
        indices = range(first, min(wanted, first + rows_per_batch))
        yield Batch.of([row(index * available // wanted) for index in indices], isolate)
