"""A prompt with its answers → one document of a store: the prompt's ids once, then those of each answer.

As in TRL, the prompt is tokenized alone and with each answer, and an answer is all from where the ids part.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lehr.data.answers import Span
from lehr.data.chat import ChatEncoder
from lehr.data.exchanges import Texts
from lehr.data.preference_records import Judged
from lehr.data.records import BadRecord, Record
from lehr.data.store import ANSWER, UNDESIRABLE
from lehr.data.templates import Rendered

_FORMATTED = "the prompt is in the chat template's form already, so it is taken as it is."
_RUNNING = "there is no prompt, so the two texts continue their common beginning, without the chat template."


@dataclass(frozen=True)
class RenderedAnswers(Record):
    """Its `blocks` are the prompt's text, and that of the prompt with each answer."""

    desirable: tuple[bool, ...]  # none if it is left out
    is_partial: bool  # the template has left some of the messages' text out


class _Rendering(NamedTuple):
    prompt: str
    wholes: list[str]
    notes: tuple[str, ...] = ()
    is_partial: bool = False


def render_answers(chat: ChatEncoder, record: Judged) -> RenderedAnswers | BadRecord:
    texts = record.exchange.texts
    opening = chat.template.answer_opening.strip()
    if texts and (texts.is_running_text or texts.prompt.rstrip().endswith(opening)):
        rendering = _as_written(chat, texts)
    elif isinstance(templated := _templated(chat, record), BadRecord):
        return templated
    else:
        rendering = templated
    wholes = [] if record.is_left_out else rendering.wholes
    notes = (*record.notes, *rendering.notes)
    desirable = record.desirable[: len(wholes)]
    blocks = (rendering.prompt, *wholes)
    return RenderedAnswers(
        record.line, blocks, record.size, record.bucket, desirable, rendering.is_partial, notes=notes
    )


def encode_answers(chat: ChatEncoder, records: list[RenderedAnswers]) -> list[tuple[list[int], np.ndarray]]:
    """Each record's ids, with a mark for each: 0 in the prompt, and else its answer's verdict."""
    samples: list[tuple[str, list[Span]]] = []
    for record in records:
        prompt, *wholes = record.blocks
        samples.append((prompt, []))
        samples += [(whole, [Span(min(len(prompt), len(whole)), len(whole))]) for whole in wholes]
    encoded = (ids for ids, _ in chat.encode(samples))
    return [
        _document(next(encoded), [next(encoded) for _ in record.desirable], record.desirable)
        for record in records
    ]


def _document(
    prompt: list[int], wholes: list[list[int]], desirable: tuple[bool, ...]
) -> tuple[list[int], np.ndarray]:
    shared = min((_shared_length(prompt, whole) for whole in wholes), default=len(prompt))
    ids = prompt[:shared]
    marks = [0] * shared
    for whole, is_desirable in zip(wholes, desirable, strict=True):
        ids += whole[shared:]
        marks += [ANSWER if is_desirable else UNDESIRABLE] * (len(whole) - shared)
    return ids, np.array(marks, np.uint8)


def _shared_length(prompt: list[int], whole: list[int]) -> int:
    length = min(len(prompt), len(whole))
    if prompt[:length] == whole[:length]:
        return length
    return next(place for place in range(length) if prompt[place] != whole[place])


def _templated(chat: ChatEncoder, record: Judged) -> _Rendering | BadRecord:
    wholes = []
    for conversation in record.conversations:
        whole = chat.template.apply(conversation)
        if isinstance(whole, BadRecord):
            return whole
        assert isinstance(whole, Rendered)
        wholes.append(whole)
    prompt = chat.template.prompt_of(record.conversations[0], len(record.exchange.prompt))
    if isinstance(prompt, BadRecord):
        return prompt
    return _Rendering(
        prompt,
        [text for whole in wholes for text in whole.blocks],
        notes=tuple(note for whole in wholes for note in whole.notes),
        is_partial=any(whole.is_partial for whole in wholes),
    )


def _as_written(chat: ChatEncoder, texts: Texts) -> _Rendering:
    """With the tokenizer's start token and an end token, unless the texts have them."""
    tokenizer = chat.tokenizer
    template = chat.template
    start = tokenizer.decode(tokenizer.leading_ids)
    prompt = texts.prompt if texts.prompt.startswith(start) else start + texts.prompt
    end = tokenizer.decode([tokenizer.eos_id]) if texts.is_running_text else template.terminator
    wholes = [
        prompt + answer + ("" if answer.rstrip().endswith(tuple(template.stops)) else end)
        for answer in texts.answers
    ]
    if texts.is_running_text:
        return _Rendering(prompt, wholes, (_RUNNING,))
    return _Rendering(prompt, wholes, (_FORMATTED,) if template.answer_opening.strip() else ())
