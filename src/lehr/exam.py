"""A model's greedy answers to tasks, and what a reward makes of them, in a run and in `lehr eval`."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lehr.data.fields import Unreadable
from lehr.data.prompts import answer_text
from lehr.data.tasks import Task
from lehr.data.tokenizer import Tokenizer
from lehr.generation import Sampling, generate_batch
from lehr.model.network import Network
from lehr.rewards.built_in import Exact
from lehr.rewards.reward import Rewarder

TASKS_AT_ONCE = 64  # on one device, between two chances to stop


@dataclass(frozen=True)
class Graded:
    origin: str
    answer: str
    tokens: int
    stopped: bool  # else it was cut off
    reward: float
    exact_match: bool | None  # None if the record has no answer to compare with


def grade(
    model: Network, tokenizer: Tokenizer, tasks: Sequence[Task], rewarder: Rewarder, max_tokens: int
) -> list[Graded]:
    if not tasks:
        return []
    groups = generate_batch(
        model,
        [task.ids for task in tasks],
        Sampling(max_tokens, temperature=0),
        stop_ids=tokenizer.stop_ids,
        vocab_size=tokenizer.size,
    )
    answers = [answer for (answer,) in groups]
    texts = [answer_text(tokenizer, answer.ids) for answer in answers]
    rewards = rewarder.score(tasks, texts)
    return [
        Graded(task.origin, text, len(answer.ids), answer.stopped, reward, _is_exact(task, text))
        for task, answer, text, reward in zip(tasks, answers, texts, rewards, strict=True)
    ]


def figures(graded: Sequence[Graded]) -> dict[str, Any]:
    """Means over the tasks."""
    return {
        "task_count": len(graded),
        "reward": _mean(each.reward for each in graded),
        "exact_match": _mean(each.exact_match for each in graded if each.exact_match is not None),
        "answer_tokens": _mean(each.tokens for each in graded),
        "cut_off": _mean(not each.stopped for each in graded),
    }


def _is_exact(task: Task, answer: str) -> bool | None:
    exact = Exact()
    with suppress(Unreadable):
        return exact.accepts(answer, exact.needs(task.record))
    return None


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return math.fsum(listed) / len(listed) if listed else None
