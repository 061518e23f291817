"""The likelihoods of continuations. Those that differ only in their last token share a row."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lehr.data.batch import Batch
from lehr.engine.scorer import Scorer
from lehr.engine.stage import Rows
from lehr.objectives.head import Head
from lehr.values import IGNORED

POSITIONS_AT_ONCE = 256  # whose logits are held, to find their likeliest tokens


@dataclass(frozen=True)
class Continuation:
    ids: list[int]  # of the context too
    scored: int  # the last so many

    @classmethod
    def of(cls, context: list[int], ids: list[int], context_length: int) -> "Continuation":
        """What the model cannot read is lost from the start."""
        return cls((context + ids)[-context_length - 1 :], len(ids))


class Likelihoods(NamedTuple):
    logarithms: np.ndarray
    are_greedy: np.ndarray | None  # whether each of its tokens is the likeliest


def likelihoods(
    scorer: Scorer,
    continuations: Sequence[Continuation],
    before_micro_batch: Callable[[], None] = lambda: None,
    greedy_among: int | None = None,
) -> Likelihoods:
    """`greedy_among` is the tokenizer's size. It asks for `are_greedy`, which needs a whole model."""
    figures = np.zeros((len(continuations), 2))
    for rows in _micro_batches(scorer, continuations):
        before_micro_batch()
        batch = _batch([[continuations[index] for index in row] for row in rows])
        finish = partial(_losses_and_misses, greedy_among)
        found = scorer.row_values(batch, finish, (len(batch.given), 2)).cpu().numpy()
        for row, own in zip(rows, found, strict=True):
            figures[row] = own[: len(row)]
    return Likelihoods(-figures[:, 0], figures[:, 1] == 0 if greedy_among else None)


def _micro_batches(scorer: Scorer, continuations: Sequence[Continuation]) -> Iterator[list[list[int]]]:
    """Rows of similar lengths, each with the places of its continuations."""
    sharing = defaultdict(list)
    for index, continuation in enumerate(continuations):
        sharing[continuation.scored, *continuation.ids[:-1]].append(index)
    waiting = [sharing[inputs] for inputs in sorted(sharing, key=len)]
    while waiting:
        length = len(continuations[waiting[-1][0]].ids) - 1
        yield [waiting.pop() for _ in range(min(len(waiting), scorer.micro_batch_rows(length)))]


def _batch(rows: list[list[Continuation]]) -> Batch:
    """Padded on the right, where nothing that is scored sees it. `given` has each continuation's labels."""
    length = max(len(row[0].ids) for row in rows) - 1
    inputs = np.zeros((len(rows), length), np.int64)
    labels = np.full((max(map(len, rows)), len(rows), length), IGNORED)
    for number, row in enumerate(rows):
        end = len(row[0].ids) - 1
        inputs[number, :end] = row[0].ids[:-1]
        for place, each in enumerate(row):
            labels[place, number, end - each.scored : end] = each.ids[-each.scored :]
    return Batch(inputs, labels[0], None, given={str(place): own for place, own in enumerate(labels)})


def _losses_and_misses(greedy_among: int | None, hidden: Tensor, head: Head, rows: Rows) -> Tensor:
    """[rows, continuations, 2]"""
    is_target = rows.labels != IGNORED
    likeliest = rows.labels.clone()
    if greedy_among:
        parts = hidden[is_target].split(POSITIONS_AT_ONCE)
        likeliest[is_target] = torch.cat([head.logits(part)[:, :greedy_among].argmax(-1) for part in parts])
    figures = []
    for given in rows.given.values():
        labels = given.where(is_target, IGNORED)
        misses = (labels != likeliest).sum(1).float()
        figures.append(torch.stack([head.token_losses(hidden, labels).sum(1), misses], -1))
    return torch.stack(figures, 1)
