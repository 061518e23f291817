"""How a step's rows are cut into micro-batches. Rows of answers are sized by their tokens, not their padding.

The cut follows from the rows and the execution alone, so a step repeats bit for bit.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lehr.data.batch import Batch
from lehr.engine.setup import Execution
from lehr.values import TokenCount, micro_batch_rows

WIDTH_MULTIPLE = 32  # a CPU's library keeps a kernel for each shape
ALIKE = 2 / 3  # of the longest sample's length; shorter ones get narrower rows
MOST_SPREAD = 8  # times a micro-batch's tokens: the positions into which a tree's hidden states are spread


class Part(NamedTuple):
    """Some rows of a step, of one width."""

    rows: list[int]
    batch: Batch  # those, and perhaps empty ones after them
    micro_batch_rows: int


def parts_of(batch: Batch, execution: Execution, together: int) -> list[Part]:
    """`together` neighbouring rows stay so. Ranks and a compiler need the step's own shape."""
    count, width = batch.input_ids.shape
    whole = Part(list(range(count)), batch, _rows_at_once(execution.micro_batch, width, together))
    if execution.compile and execution.kernels.shapes == "bucketed" and not batch.given:
        rows = _bucketed(count, whole.micro_batch_rows, together)
        return [whole._replace(batch=batch.padded(rows))]
    has_answer_rows = batch.given and batch.starts is None and batch.real is not None
    if not has_answer_rows or execution.compile or execution.mesh.size > 1 or count % together:
        return [whole]
    lengths = (batch.counted * np.arange(1, width + 1)).max(1)
    if execution.kernels.prefixes != "shared":
        return _by_length(batch, lengths, execution.micro_batch, together)
    if isinstance(execution.micro_batch, int):
        return [whole]
    size = _rows_in_tree(batch.input_ids, lengths, execution.micro_batch.tokens, together)
    return [whole._replace(micro_batch_rows=size)]


def _rows_at_once(micro_batch: int | TokenCount, width: int, together: int) -> int:
    return max(1, micro_batch_rows(micro_batch, width) // together) * together


def _bucketed(count: int, at_once: int, together: int) -> int:
    """The last micro-batch grows to 1, 2, 3, 4, 6, 8, 12, ... rows, so less than a third of it is empty."""
    left = -(-(count % at_once) // together)
    step = 2 ** max(0, (left - 1).bit_length() - 2)
    return count - count % at_once + min(at_once, -(-left // step) * step * together)


def _by_length(batch: Batch, lengths: np.ndarray, micro_batch: int | TokenCount, together: int) -> list[Part]:
    of_samples = lengths.reshape(-1, together).max(1).repeat(together)
    needed = np.minimum(-(-of_samples.clip(min=1) // WIDTH_MULTIPLE) * WIDTH_MULTIPLE, batch.labels.shape[1])
    parts = []
    while width := int(needed.max(initial=0)):
        rows = np.flatnonzero(needed > ALIKE * width).tolist()
        needed[rows] = 0
        parts.append(
            Part(rows, _narrowed(batch.rows(rows), width), _rows_at_once(micro_batch, width, together))
        )
    return parts


def _narrowed(batch: Batch, width: int) -> Batch:
    def cut(array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array[:, :width]) if array.ndim > 1 else array

    given = {name: cut(array) for name, array in batch.given.items()}
    return replace(
        batch, input_ids=cut(batch.input_ids), labels=cut(batch.labels), real=cut(batch.counted), given=given
    )


def _rows_in_tree(ids: np.ndarray, lengths: np.ndarray, tokens: int, together: int) -> int:
    """For the fewest micro-batches, of nearly equal rows, whose trees each have at most `tokens`."""
    count, width = ids.shape
    alike = np.logical_and.accumulate(ids[1:] == ids[:-1], 1).sum(1)
    shared = np.r_[0, np.minimum(alike, np.minimum(lengths[1:], lengths[:-1]))]  # with the row before
    for number in range(1, count // together):
        size = -(-count // (number * together)) * together
        firsts = np.arange(0, count, size)
        trees = np.add.reduceat(lengths - shared, firsts) + shared[firsts]
        if trees.max() <= tokens and size * width <= MOST_SPREAD * tokens:
            return size
    return together
