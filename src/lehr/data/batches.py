"""The rows of a training step, and the fixed rows of an evaluation."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby

import numpy as np

from lehr.config.plan import Plan, Row
from lehr.data.answer_rows import step_width
from lehr.data.batch import ALL_ROWS, Batch, DataRank
from lehr.data.stream import Portion, StepRow, Stream


class Batches:
    """`batches[step]` follows from the plan alone. While a step trains, a thread fetches the next."""

    def __init__(
        self,
        plan: Plan,
        streams: Mapping[str, Stream],
        isolate: bool,
        seed: int = 0,
        data_rank: DataRank = ALL_ROWS,
    ) -> None:
        self._plan = plan
        self._streams = streams
        self._isolate = isolate
        self._seed = seed
        self._data_rank = data_rank
        self._pool = ThreadPoolExecutor(1, "lehr-batches")
        self._ahead: dict[int, Future[Batch]] = {}

    def __getitem__(self, step: int) -> Batch:
        batch = self._ahead[step].result() if step in self._ahead else self.fetch(step)
        self._ahead = {step + 1: self._pool.submit(self.fetch, step + 1)} if step < self._plan.steps else {}
        return batch

    def rows(self, step: int) -> list[StepRow]:
        """The plan's, without the empty ones that end an epoch of samples."""
        phase = self._plan.phase(step)
        planned = self._plan.rows(step)
        filled = [row for row in planned if not self._streams[row.source].is_empty(row.start, phase.seq_len)]
        if phase.by_sample and filled:
            return self._packed(filled, phase.seq_len)
        return [self._streams[row.source].row(row.start, phase.seq_len) for row in filled or planned[:1]]

    def fetch(self, step: int) -> Batch:
        rows = self.rows(step)
        own = self._data_rank.rows(len(rows))
        if own:
            batch = Batch.of([rows[index].read() for index in own], self._isolate and not rows[0].given)
        else:
            nothing = np.zeros((0, rows[0].width), np.int64)
            batch = Batch(nothing, nothing, None)
        keys = np.random.SeedSequence([self._seed, step]).generate_state(len(rows)).astype(np.int64)
        names = self._plan.phase(step).mix.names
        sources = np.eye(len(names), dtype=np.float32)[[names.index(rows[index].source) for index in own]]
        batch = replace(batch, keys=keys[own], sources=sources if len(names) > 1 else None)
        batch = replace(batch, given=self._given(rows, own))
        return batch.padded(self._data_rank.padded_size(len(rows)))

    def tokens(self, step: int) -> int:
        """The plan's or, where it counts samples, as many as they have."""
        phase = self._plan.phase(step)
        return sum(row.tokens for row in self.rows(step)) if phase.by_sample else phase.tokens_per_step

    def _given(self, rows: list[StepRow], own: list[int]) -> dict[str, np.ndarray]:
        if not rows[0].given:
            return {}
        places = {name: place for place, name in enumerate(self._streams)}
        given = {name: [rows[index].given[name] for index in own] for name in rows[0].given}
        given["source"] = [places[rows[index].source] for index in own]
        return {name: np.array(values, np.int64) for name, values in given.items()}

    def _packed(self, planned: list[Row], seq_len: int) -> list[StepRow]:
        """Each source's samples, packed in their order into rows no wider than the longest needs."""
        by_source = groupby(planned, lambda row: row.source)
        starts = {name: [row.start for row in rows] for name, rows in by_source}
        needed = max(self._streams[name].needed_width(starts[name], seq_len) for name in starts)
        width = step_width(needed, seq_len)
        return [row for name in starts for row in self._streams[name].packed(starts[name], seq_len, width)]


def evaluation_batches(
    portion: Portion, seq_len: int, tokens: int | None, rows_per_batch: int, isolate: bool
) -> Iterator[Batch]:
    """Every target once or, beyond `tokens`, evenly spaced rows of them."""
    available = portion.row_count(seq_len)
    wanted = available if tokens is None else min(available, -(-tokens // seq_len))
    for first in range(0, wanted, rows_per_batch):
        indices = range(first, min(wanted, first + rows_per_batch))
        yield Batch.of([portion.row_at(index * available // wanted, seq_len) for index in indices], isolate)
