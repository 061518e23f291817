"""A source of samples as the plan takes it. Its position is counted in the rows of a table.

An epoch takes the same rows in a new order. Where a step is a number of samples, each has a row of the table
to itself, and the step packs its own.
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from lehr.config.plan import Plan, PlannedPhase
from lehr.data.packing import pack_in_order
from lehr.data.permutation import Permutation
from lehr.data.samples import Piece, Samples
from lehr.data.stream import StepRow

NARROWEST_ROW = 256  # of a step that packs its own samples


def rows_per_epoch(rows: int, rows_per_step: int, is_only_source: bool) -> int:
    """Alone in its phase, a source's epoch is whole steps, of which the last is short."""
    return -(-rows // rows_per_step) * rows_per_step if is_only_source else rows


class Place(NamedTuple):
    epoch: int
    row: int


class SampleStream:
    def __init__(self, name: str, samples: Samples, plan: Plan) -> None:
        self._name = name
        self._samples = samples
        self._phases = plan.phases_of(name)
        self._beginnings: list[Place] = []
        reached: dict[tuple[int, bool], Place] = {}  # phases with the same table carry on each other's epoch
        for phase in self._phases:
            table = (phase.seq_len, phase.by_sample)
            place = reached.get(table, Place(0, 0))
            if place.row >= len(self._rows(phase)):  # an earlier phase has ended among the empty rows
                place = Place(place.epoch + 1, 0)
            self._beginnings.append(place)
            reached[table] = self._place_at(phase.taken_after[name], phase, place)

    def is_empty(self, start: int, seq_len: int) -> bool:
        return not self._members(start)

    def row(self, start: int, seq_len: int) -> StepRow:
        pieces = [Piece(sample) for sample in self._members(start)]
        return self._row(pieces, seq_len, width=seq_len, tokens=seq_len)

    def needed_width(self, starts: Sequence[int], seq_len: int) -> int:
        if not self._samples.packs:
            return seq_len
        return max(NARROWEST_ROW, *(length for _, length in self._pieces(starts, seq_len)))

    def packed(self, starts: Sequence[int], seq_len: int, width: int) -> list[StepRow]:
        pieces, lengths = zip(*self._pieces(starts, seq_len), strict=True)
        room = [length if self._samples.packs else width for length in lengths]
        return [
            self._row([pieces[n] for n in row], seq_len, width, tokens=sum(lengths[n] for n in row))
            for row in pack_in_order(room, width)
        ]

    def _row(self, pieces: list[Piece], seq_len: int, width: int, tokens: int) -> StepRow:
        return StepRow(
            self._name,
            width,
            tokens,
            read=lambda: self._samples.gathered(pieces, seq_len, width),
            origins=lambda: list(self._samples.origins([piece.sample for piece in pieces])),
        )

    def _pieces(self, starts: Sequence[int], seq_len: int) -> list[tuple[Piece, int]]:
        """With their lengths."""
        samples = (sample for start in starts for sample in self._members(start))
        return [piece for sample in samples for piece in self._samples.pieces(sample, seq_len)]

    def _members(self, start: int) -> list[int]:
        """The samples of the row at `start`."""
        index = bisect_right(self._phases, start, key=lambda phase: phase.taken_before[self._name]) - 1
        phase = self._phases[index]
        epoch, row = self._place_at(start, phase, self._beginnings[index])
        rows = self._rows(phase)
        if row >= len(rows):
            return []
        seed = self._samples.seed
        return rows[row if seed is None else Permutation(len(rows), seed, epoch)[row]]

    def _place_at(self, start: int, phase: PlannedPhase, beginning: Place) -> Place:
        taken = (start - phase.taken_before[self._name]) // phase.seq_len
        length = rows_per_epoch(len(self._rows(phase)), phase.rows_per_step, len(phase.mix.names) == 1)
        epochs, row = divmod(beginning.row + taken, length)
        return Place(beginning.epoch + epochs, row)

    def _rows(self, phase: PlannedPhase) -> list[list[int]]:
        return self._samples.table(phase.seq_len, phase.by_sample).rows
