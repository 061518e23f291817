"""Multiple-choice accuracy by likelihood, computed as lm-evaluation-harness computes it."""

import logging
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lehr.data.choices import Question
from lehr.data.tokenizer import Tokenizer
from lehr.engine.likelihoods import Continuation, likelihoods
from lehr.engine.scorer import Scorer
from lehr.errors import Refusal

log = logging.getLogger(__name__)


class Quiz:
    """Questions under a tokenizer."""

    def __init__(self, questions: Sequence[Question], tokenizer: Tokenizer, context_length: int) -> None:
        self._questions = questions
        self._options = []
        shortened = 0
        leading = tokenizer.leading_ids
        first = tokenizer.id_of("bos")
        for question in questions:
            texts = [
                question.context.rstrip(),
                *(f"{question.context} {choice}" for choice in question.choices),
            ]
            context, *wholes = (leading + encoding.ids for encoding in tokenizer.encode_all(texts))
            start = context or [tokenizer.eos_id if first is None else first]
            for whole in wholes:
                choice = whole[len(context) :]
                if not 0 < len(choice) <= context_length:
                    problem = (
                        f"a choice of {len(choice):,} tokens, and the model takes 1 to {context_length:,}"
                    )
                    raise Refusal(f"the question of line {question.line} has {problem}. Remove it.")
                self._options.append(Continuation.of(start, choice, context_length))
            if max(map(len, wholes)) > context_length + 1:
                shortened += 1
        if shortened:
            log.warning(
                f"{shortened:,} questions are longer than {context_length:,} tokens, and lose their start."
            )

    def score(self, scorer: Scorer, before_micro_batch: Callable[[], None] = lambda: None) -> dict[str, Any]:
        logarithms = likelihoods(scorer, self._options, before_micro_batch).logarithms
        ends = np.cumsum([len(question.choices) for question in self._questions])
        plain = []
        normalised = []
        for question, own in zip(self._questions, np.split(logarithms, ends[:-1]), strict=True):
            plain.append(float(own.argmax() == question.answer))
            normalised.append(float((own / list(map(len, question.choices))).argmax() == question.answer))
        return {
            "questions": len(plain),
            **_with_error("accuracy", plain),
            **_with_error("accuracy_norm", normalised),
        }


def _with_error(name: str, hits: list[float]) -> dict[str, float | None]:
    error = statistics.stdev(hits) / math.sqrt(len(hits)) if len(hits) > 1 else None
    return {name: statistics.fmean(hits), f"{name}_stderr": error}
