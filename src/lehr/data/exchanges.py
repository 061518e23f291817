"""A preference record's prompt and answers, however it spreads them over its fields.

The prompt is all that the answers' conversations have in common, so it may be given, repeated or left out.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from lehr.data.cells import parsed
from lehr.data.conversations import Field, passages, with_input, with_opening
from lehr.data.fields import Unreadable
from lehr.data.messages import Message, MessageReader, is_chat

# Anthropic's transcripts.
HUMAN = "\n\nHuman:"
ASSISTANT = "\n\nAssistant:"
_OPENS_TRANSCRIPT = re.compile(r"\s*Human:")
_LAST_WORD = re.compile(r"(?<=\S)\s{1,8}\S{0,32}\Z")


class Texts(NamedTuple):
    """Of a record that has plain strings, as it has them."""

    prompt: str
    answers: list[str]
    is_running_text: bool = False  # its prompt is only how both texts begin, and no user's turn


@dataclass(frozen=True)
class Exchange:
    prompt: list[Message]
    answers: list[list[Message]]  # the chosen first
    texts: Texts | None = None
    unused: tuple[str, ...] = ()  # lehr's names of the fields that found no place

    @cached_property
    def _known(self) -> set[str]:
        texts = [turn["content"] for turns in (self.prompt, *self.answers) for turn in turns]
        as_written = (self.texts.prompt, *self.texts.answers) if self.texts else ()
        return {text.strip() for text in (*texts, *as_written)}

    def holds(self, value: Any) -> bool:
        """Whether a text or a chat only repeats a part of it."""
        known = self._known
        if isinstance(value, str) and value.strip() in known:
            return True
        try:
            turns = MessageReader().chat(value, "") if is_chat(parsed(value)) else []
        except Unreadable:
            return False
        return bool(turns) and all(turn["content"].strip() in known for turn in turns)


def exchange_of(values: dict[str, Field], reader: MessageReader) -> Exchange:
    """`values` has `chosen` and `rejected`, or `completion`, unless the first is the end of the `prompt`."""
    fields = [values[name] for name in ("chosen", "completion", "rejected") if name in values]
    answers = [reader.turns(*field, "assistant") for field in fields]
    asked = values.get("prompt")
    prompt = reader.turns(*asked, "user") if asked and asked.value not in (None, "") else []
    if asked and values.keys().isdisjoint(("chosen", "completion")):
        fields.insert(0, asked)
        answers.insert(0, prompt[-1:])
        prompt = prompt[:-1]
    for field, answer in zip(fields, answers, strict=True):
        if not answer:
            raise Unreadable(f"has no message in `{field.name}`.")
    names = " and ".join(f"`{field.name}`" for field in fields)

    texts = _texts_of(asked, prompt, fields, answers)
    if texts and not asked and len(answers) == 2:
        texts = _parted(texts.answers)
        prompt = [{"role": "user", "content": texts.prompt}] if texts.prompt.strip() else []
        answers = [[{"role": "assistant", "content": text}] for text in texts.answers]
    if texts and _OPENS_TRANSCRIPT.match(texts.prompt) and texts.prompt.rstrip(" ").endswith(ASSISTANT):
        prompt = _transcript(texts.prompt)
        answers = [[{"role": "assistant", "content": text.strip()}] for text in texts.answers]

    prompt = _without_answer(prompt, answers)
    exchange = _shared_out(prompt, answers, names)
    exchange = _with_input(replace(exchange, texts=texts), values, is_own_prompt=bool(prompt))
    _note_oddities(exchange, fields, reader)
    return _with_opening(exchange, values, reader)


def _texts_of(
    asked: Field | None, prompt: list[Message], fields: list[Field], answers: list[list[Message]]
) -> Texts | None:
    """A CSV cell may hold messages, and then is no plain string."""
    parts = [*zip(fields, answers, strict=True), *([(asked, prompt)] if asked else [])]
    if all(len(turns) == 1 and turns[0]["content"] == field.value for field, turns in parts):
        return Texts(asked.value if asked else "", [field.value for field in fields])
    return None


def _parted(wholes: list[str]) -> Texts:
    """At the last answer of a transcript, or else before the word in which the two first differ."""
    shared = commonprefix(wholes)  # noqa: RUF071, of texts
    is_transcript = all(_OPENS_TRANSCRIPT.match(whole) and ASSISTANT in whole for whole in wholes)
    if is_transcript:
        cut = shared.find(ASSISTANT, max(0, shared.rfind(HUMAN))) + len(ASSISTANT)
        if cut < len(ASSISTANT):
            raise Unreadable("has transcripts that differ in a human's turn, so their prompts differ.")
    else:
        word = _LAST_WORD.search(shared, max(0, len(shared) - 40))
        cut = word.start() if word else len(shared)
    return Texts(shared[:cut], [whole[cut:] for whole in wholes], is_running_text=not is_transcript)


def _transcript(prompt: str) -> list[Message]:
    """Speakers take turns, so a marker of the one who is speaking is a part of the text."""
    rest = prompt.partition("Human:")[2].rstrip(" ").removesuffix(ASSISTANT)
    turns: list[Message] = []
    while True:
        role, marker = ("assistant", HUMAN) if len(turns) % 2 else ("user", ASSISTANT)
        content, found, rest = rest.partition(marker)
        turns.append({"role": role, "content": content.strip()})
        if not found:
            return turns


def _without_answer(prompt: list[Message], answers: list[list[Message]]) -> list[Message]:
    """A `messages` beside the answers may end with one of them."""
    return next((prompt[: -len(answer)] for answer in answers if prompt[-len(answer) :] == answer), prompt)


def _whole(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """An answer that is a whole chat has the last word on its prompt."""
    opening = answer[0]
    if opening["role"] == "system" or answer[: len(prompt)] == prompt:
        return answer
    is_open = bool(prompt) and prompt[-1]["role"] != "user" and opening not in prompt
    if opening["role"] == "assistant" or is_open:
        return prompt + answer
    return [turn for turn in prompt[:1] if turn["role"] == "system"] + answer


def _shared_out(prompt: list[Message], answers: list[list[Message]], names: str) -> Exchange:
    """A pair's answers begin where its chats part. Of a whole chat with a label, the last turn is judged."""
    wholes = [_whole(prompt, answer) for answer in answers]
    if any(whole[-1]["role"] != "assistant" for whole in wholes):
        raise Unreadable(f"has a chat in {names} that does not end with an answer.")
    start = min(map(len, wholes)) - 1
    if len(wholes) == 2:
        start = next((place for place in range(start) if wholes[0][place] != wholes[1][place]), start)
    elif prompt and wholes[0] == prompt + answers[0] and answers[0][0]["role"] == "assistant":
        start = len(prompt)
    if any(whole[start]["role"] != "assistant" for whole in wholes):
        raise Unreadable(f"has chats in {names} that differ before their answers, so their prompts differ.")
    if not start:
        raise Unreadable(f"has no prompt for {names}. If it is in another field, name that in `fields`.")
    exchange = Exchange(wholes[0][:start], [whole[start:] for whole in wholes])
    return (
        exchange
        if all(exchange.holds(turn["content"]) for turn in prompt)
        else replace(exchange, unused=("prompt",))
    )


def _with_input(exchange: Exchange, values: Mapping[str, Field], is_own_prompt: bool) -> Exchange:
    """An `input` or a `context` goes behind the last question, as in a sample."""
    *earlier, question = exchange.prompt
    has_place = is_own_prompt and question["role"] == "user" and "prompt" in values
    given = {name: values[name] for name in ("input", "context") if name in values}
    extras = {name: field for name, field in given.items() if not exchange.holds(field.value)}
    unused = [name for name in extras if not has_place or (name == "context" and not passages(extras[name]))]
    content = with_input(question["content"], extras) if has_place else question["content"]
    return replace(
        exchange,
        prompt=[*earlier, question | {"content": content}],
        texts=exchange.texts if content == question["content"] else None,
        unused=(*exchange.unused, *unused),
    )


def _with_opening(exchange: Exchange, values: dict[str, Field], reader: MessageReader) -> Exchange:
    """After the `system` and the `history`. A chat's own system message goes first."""
    prompt = with_opening(exchange.prompt, values, reader)
    has_other_system = "system" in values and exchange.prompt[0]["role"] == "system"
    if has_other_system and not exchange.holds(values["system"].value):
        exchange = replace(exchange, unused=(*exchange.unused, "system"))
    return exchange if prompt == exchange.prompt else replace(exchange, prompt=prompt, texts=None)


def _note_oddities(exchange: Exchange, fields: list[Field], reader: MessageReader) -> None:
    if exchange.prompt[-1]["role"] == "assistant":
        reader.notes.append(
            "the prompt ends with a turn of the assistant, which the answer follows as another."
        )
    for field, answer in zip(fields, exchange.answers, strict=True):
        if not any(turn["content"].strip() or turn.get("tool_calls") for turn in answer):
            reader.notes.append(f"the answer in `{field.name}` is empty, so it is only its end token.")
        if any(turn["role"] != "assistant" or HUMAN in turn["content"] for turn in answer):
            reader.notes.append(
                f"the answer in `{field.name}` has turns of others too, and all of it counts."
            )
