"""Tasks: prompts for a model to answer, each with the whole record by which a reward judges the answer."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lehr.data.conversations import (
    Conversation,
    Field,
    SampleForm,
    own_messages,
    template_variables,
    with_opening,
)
from lehr.data.fields import Unreadable, find_field, find_holder, is_filled, listed, value_at
from lehr.data.messages import BARRED, Message, MessageReader, is_chat
from lehr.data.records import Record

# The first that a record has counts.
CHAT_NAMES = ("messages", "conversations", "conversation")
PROMPT_NAMES = ("prompt", "question", "problem", "instruction", "query", *CHAT_NAMES, "input")
ANSWER_NAMES = ("answer", "ground_truth", "target", "solution", "completion", "output")
_IMITATED_NAMES = ("completion", "output", *ANSWER_NAMES)
_PARTS_OF_PROMPT = ("input", "context", "history", "system", "tools", "chat_template_kwargs")


@dataclass(frozen=True)
class Task:
    prompt: str  # the text of the user's last turn, without the template
    ids: list[int]  # what the model continues
    record: dict[str, Any]
    origin: str  # file:line
    source: str = ""  # its name in the run, for a step's task


@dataclass(frozen=True)
class Posed(Record):
    """A task without a tokenizer. Its `blocks`, on which one may be trained, have the record's answer too."""

    prompt: Conversation
    is_chat: bool  # it is more than a text, so it takes a template
    fields: dict[str, Any]

    @property
    def text(self) -> str:
        turns = [turn for turn in self.prompt.messages if turn["role"] == "user"] or self.prompt.messages
        return turns[-1]["content"]


def expected_answer(record: Mapping[str, Any]) -> Any:
    """None if the record has none."""
    return _first_filled(record, ANSWER_NAMES)


class TaskForm(SampleForm):
    """No field is unused, and none is a mark: they are all for the reward."""

    def columns(self, names: Iterable[str]) -> list[str]:
        names = list(names)
        return names if self._shapes_in(names) else []

    def missing(self, names: Iterable[str]) -> str:
        names = list(names)
        for ours, theirs in self.source.fields.items():
            if not find_holder(names, theirs):
                return f"has no `{theirs}` to read as `{ours}` (its fields: {listed(names)})."
        return (
            f"has no `prompt`, `question` or `messages` (its fields: {listed(names)}). "
            "Name the task's own with `fields`, like `fields: {prompt: text, answer: result}`."
        )

    def _shapes_in(self, names: Collection[str]) -> list[dict[str, str]]:
        """At most one, with the prompt's name first."""
        mapped = {name: find_holder(names, path) or "" for name, path in self.source.fields.items()}
        if not all(mapped.values()):
            return []
        taken = {*mapped.values(), *(find_field(names, name) for name in self.source.ignore_fields)}
        free = [name for name in names if name not in taken]
        own = {name: find_field(free, name) or "" for name in (*PROMPT_NAMES, *_PARTS_OF_PROMPT)}
        prompts = [name for found in (mapped, own) for name in PROMPT_NAMES if found.get(name)]
        if not prompts:
            return []
        holder = (own | mapped)[prompts[0]]
        parts = {name: own[name] for name in _PARTS_OF_PROMPT if own[name]} | mapped
        return [{prompts[0]: holder} | parts]

    def _read(self, fields: Mapping[str, Any], found: dict[str, str], line: int) -> Posed:
        if not found:
            raise Unreadable(self.missing(fields))
        paths = {name: self.source.fields.get(name, holder) for name, holder in found.items()}
        values = {name: Field.of(value_at(fields, found[name], path), path) for name, path in paths.items()}
        record = _with_usual_names(fields, values, self.source.fields)
        shape = next(iter(values))
        first = values.pop(shape)
        if not is_filled(first.value):
            raise Unreadable(f"has no prompt in `{first.name}`.")

        reader = MessageReader(self.source.ignore_fields)
        if shape in CHAT_NAMES:
            own = reader.chat(*first)
        else:
            parts = {name: values[name] for name in ("input", "context") if name in values}
            own = own_messages({"prompt": first, "completion": Field([], "")} | parts, reader)
        messages = [_without_mark(each) for each in with_opening(own, values, reader)] if own else []
        answers: list[Message] = []
        while messages and messages[-1]["role"] == "assistant":
            answers.insert(0, messages.pop())
        if not messages:
            raise Unreadable(f"has no turn to answer in `{first.name}`.")
        notes = tuple(dict.fromkeys(reader.notes))
        if answers:
            notes += ("the assistant's last turn is not a part of the prompt, and counts as its answer.",)
            if expected_answer(record) is None:
                record["answer"] = answers[-1]["content"]

        given = {name: each for name, each in values.items() if is_filled(each.value)}
        tools = reader.tools(*given["tools"]) if "tools" in given else None
        variables = (
            template_variables(*given["chat_template_kwargs"]) if "chat_template_kwargs" in given else {}
        )
        # As the sample that would imitate it, so that both are held out or neither is.
        sample = messages + (answers or _imitated(record))
        whole = self._conversation(sample, tools or None, fields, line, variables=variables)
        opens_as_given = messages[0]["content"].startswith(str(first.value))  # unlike messages in JSON
        is_text = len(messages) == 1 and opens_as_given and not tools
        return Posed(
            line=line,
            blocks=whole.blocks,
            size=len(str(record)),
            bucket=whole.bucket,
            prompt=replace(whole, blocks=(), messages=messages),
            is_chat=not is_text,
            fields=record,
            notes=notes,
        )


def _with_usual_names(fields: Mapping[str, Any], values: dict[str, Field], mapped: dict[str, str]) -> dict:
    """The record, in which what `fields` maps or is written in another case also has lehr's name."""
    record = dict(fields)
    for name in ("prompt", "answer"):
        if holder := find_field(fields, name):
            record[name] = fields[holder]
    return record | {name: each.value for name, each in values.items() if name in mapped}


def _without_mark(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != BARRED}


def _imitated(record: Mapping[str, Any]) -> list[Message]:
    answer = _first_filled(record, _IMITATED_NAMES)
    if is_chat(answer):
        return MessageReader().chat(answer, "completion")
    return [{"role": "assistant", "content": str(answer)}] if type(answer) in (str, int, float) else []


def _first_filled(record: Mapping[str, Any], names: Iterable[str]) -> Any:
    values = (record[holder] for name in names if (holder := find_field(record, name)))
    return next(filter(is_filled, values), None)
