"""Rows of one prompt and one answer each, which any model can read: nothing is packed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lehr.data.batch import Batch
from lehr.values import IGNORED

NARROWEST_ROW = 16

Ids = Sequence[int] | np.ndarray


def step_width(longest: int, seq_len: int) -> int:
    """For a row of `longest` inputs. Powers of two keep a compiler's shapes few."""
    return min(seq_len, max(NARROWEST_ROW, 1 << (longest - 1).bit_length()))


def answer_rows(prompts: Sequence[Ids], answers: Sequence[Ids], width: int, padding: int) -> Batch:
    """A prompt has at least one token. An answer's last is only a target, so it takes no room."""
    inputs = np.full((len(prompts), width), padding, np.int64)
    labels = np.full(inputs.shape, IGNORED, np.int64)
    real = np.zeros(inputs.shape, bool)
    for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        length = len(prompt) + len(answer) - 1
        inputs[row, :length] = np.concatenate([prompt, answer])[:-1]
        labels[row, len(prompt) - 1 : length] = answer
        real[row, :length] = True
    return Batch(inputs, labels, None, real=real)


def prompts_and_answers(batch: Batch) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The inverse of `answer_rows`."""
    is_target = batch.labels != IGNORED
    prompts = [ids[: first + 1] for ids, first in zip(batch.input_ids, is_target.argmax(1), strict=True)]
    return prompts, [labels[targets] for labels, targets in zip(batch.labels, is_target, strict=True)]


def mismatched(batch: Batch, seq_len: int, padding: int) -> Batch:
    """Each row's prompt with the answer of the sample before, as far as that fits."""
    prompts, own = prompts_and_answers(batch)
    samples = batch.given["sample"]
    back = 2 if (samples[1:] == samples[:-1]).any() else 1  # the rows of a pair have one prompt
    answers = [
        own[(row - back) % len(own)][: seq_len + 1 - len(prompt)] for row, prompt in enumerate(prompts)
    ]
    longest = max(len(prompt) + len(answer) - 1 for prompt, answer in zip(prompts, answers, strict=True))
    return replace(
        answer_rows(prompts, answers, step_width(longest, seq_len), padding), given={"sample": samples}
    )
