"""Answers as they grow, a token at a time."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from lehr.generation.keyed import draw
from lehr.generation.sampling import NotFinite, Sampling


@dataclass
class Answer:
    """The last two have a value for each id, of the logits over the temperature (1 where that is 0)."""

    ids: list[int] = field(default_factory=list)  # with the stop token
    stopped: bool = False  # else it was cut off
    log_probabilities: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)


@dataclass
class Row:
    answer: Answer
    key: int
    limit: int  # of its answer's tokens

    @property
    def tokens_left(self) -> int:
        return 0 if self.answer.stopped else self.limit - len(self.answer.ids)


class Request(NamedTuple):
    """Rows that go on from the same ids, for equally many tokens at most."""

    ids: list[int]
    rows: list[Row]

    @property
    def length(self) -> int:
        """The most that a model reads of one row. An answer's last token is not read."""
        return len(self.ids) + self.rows[0].tokens_left - 1

    def in_parts(self, most_rows: int) -> list["Request"]:
        size = max(1, most_rows)
        return [
            Request(self.ids, self.rows[first : first + size]) for first in range(0, len(self.rows), size)
        ]


@dataclass(frozen=True)
class Writer:
    sampling: Sampling
    stop_ids: Collection[int]
    vocab_size: int
    is_finished: Callable[[list[int]], bool] | None

    def extend(self, rows: Sequence[Row], logits: Tensor) -> None:
        """Gives each row's answer one more token."""
        places = [len(row.answer.ids) for row in rows]
        drawn = draw(logits[:, : self.vocab_size], self.sampling, [row.key for row in rows], places)
        for row, token, log_probability, entropy in zip(rows, *(x.tolist() for x in drawn), strict=True):
            if math.isnan(log_probability):
                raise NotFinite
            answer = row.answer
            answer.ids.append(token)
            answer.log_probabilities.append(log_probability)
            answer.entropies.append(entropy)
            answer.stopped = token in self.stop_ids or bool(self.is_finished and self.is_finished(answer.ids))
