"""Records of instructions, completions and chats, each read as a list of messages."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from lehr.config.run import Source
from lehr.data.fields import (
    LONE_MESSAGE,
    SHAPES,
    Unreadable,
    UnusedFields,
    find_field,
    find_holder,
    is_filled,
    is_lone_message,
    kind_of,
    listed,
    other_fields,
    value_at,
)
from lehr.data.marks import Flags, each_flag, read_weight, record_marks, with_marked_columns
from lehr.data.messages import BARRED, Message, MessageReader, as_mapping, as_text, is_chat, masked
from lehr.data.records import LAYOUTS, BadRecord, Record, bucket_for, unencodable

MAX_SAMPLE_CHARS = 2**24
ANSWERS = {"instruction": "output", "prompt": "completion"}
OPTIONAL = ("input", "context", "history", "system", "tools", "chat_template_kwargs", "weight")
OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")  # lehr sets them for a template


@dataclass(frozen=True)
class Conversation(Record):
    """Its `blocks` are the messages' texts, which is what a tokenizer is trained on."""

    messages: list[Message]
    tools: list | None
    variables: dict[str, Any] = field(default_factory=dict)  # for the template
    # The numbers of the messages that the record marks as never to be learnt, whatever their role. An answer
    # among them has `weight: 0`, like one that is only a part of the prompt.
    barred: frozenset[int] = frozenset()


class Field(NamedTuple):
    value: Any
    name: str  # the record's own

    @classmethod
    def of(cls, value: Any, name: str) -> "Field":
        if isinstance(value, bytes):
            value = value.decode("utf-8", "surrogateescape")
        return cls(None if isinstance(value, float) and not is_filled(value) else value, name)


class SampleForm:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._unused = UnusedFields(of_text=False)
        self._shapes_of = lru_cache(LAYOUTS)(self._shapes_in)

    def columns(self, names: Iterable[str]) -> list[str]:
        names = list(names)
        needed = [holder for found in self._shapes_in(names) for holder in found.values()]
        return with_marked_columns(needed, names, self.source)

    def missing(self, names: Iterable[str]) -> str:
        shapes = ", ".join(" with ".join(f"`{name}`" for name in shape) for shape in SHAPES)
        if is_lone_message(names) and not self.source.fields:
            return LONE_MESSAGE
        if mapped := ", ".join(f"`{theirs}` as `{ours}`" for ours, theirs in self.source.fields.items()):
            return f"makes no sample with {mapped} (its fields: {listed(names)}). A sample has {shapes}."
        return f"has none of {shapes} (its fields: {listed(names)}). Map its own names with `fields`."

    def record(self, fields: Any, line: int) -> Record | BadRecord:
        if is_chat(fields):
            fields = {"messages": fields}
        if not isinstance(fields, Mapping):
            return BadRecord(line, f"is {kind_of(fields)}, not an object with a sample's fields.")
        found = self._holders_in(fields)
        try:
            return self._read(fields, found, line)
        except Unreadable as fault:
            return BadRecord(line, str(fault), has_fields=bool(found), is_preference=fault.is_preference)
        except RecursionError:
            return BadRecord(line, "is nested too deeply to read.", has_fields=True)

    def _holders_in(self, fields: Mapping[str, Any]) -> dict[str, str]:
        filled = tuple(name for name, value in fields.items() if is_filled(value))
        return next(iter(self._shapes_of(filled) or self._shapes_of(tuple(fields))), {})

    def _shapes_in(self, names: Collection[str]) -> list[dict[str, str]]:
        """For each shape that they make, lehr's name → the record's. A mapped field must be there."""
        mapped = self.source.fields
        holders = {name: find_holder(names, path) for name, path in mapped.items()}
        taken = {*holders.values(), *(find_field(names, name) for name in self.source.ignore_fields)}
        free = [name for name in names if name not in taken]
        holders.setdefault("tools", find_field(free, "tools") or find_field(free, "functions"))

        def find(wanted: Iterable[str]) -> dict[str, str]:
            pairs = ((name, holders[name] if name in holders else find_field(free, name)) for name in wanted)
            return {name: holder for name, holder in pairs if holder}

        shapes = (find((*shape, *OPTIONAL)) for shape in SHAPES if len(find(shape)) == len(shape))
        return [found for found in shapes if mapped.keys() <= found.keys()]

    def _read(self, fields: Mapping[str, Any], found: dict[str, str], line: int) -> Record:
        paths = {name: self.source.fields.get(name, holder) for name, holder in found.items()}
        values = {name: Field.of(value_at(fields, found[name], path), path) for name, path in paths.items()}
        used = zip(found.values(), paths.values(), strict=True)
        others = other_fields(fields, used, self.source.ignore_fields)
        given = {name: each for name, each in values.items() if is_filled(each.value)}
        marks = record_marks(fields, others, self.source, is_sample=bool(found))
        if not found:
            raise Unreadable(self.missing(fields))
        if weight := given.get("weight"):
            marks[weight.name] = read_weight(*weight)

        reader = MessageReader(self.source.ignore_fields)
        own = own_messages(values, reader)
        unused = {name: value for name, value in others.items() if name not in marks}
        messages = _marked(with_opening(own, values, reader), len(own), marks, reader)
        barred = frozenset(number for number, each in enumerate(messages) if each.pop(BARRED, False))
        tools = reader.tools(*given["tools"]) if "tools" in given else None
        return self._conversation(
            messages,
            tools or None,
            fields,
            line,
            variables=template_variables(*given["chat_template_kwargs"])
            if "chat_template_kwargs" in given
            else {},
            barred=barred,
            notes=(
                *self._unused.notes(unused | _without_place(given, own) | reader.unused),
                *dict.fromkeys(reader.notes),
            ),
        )

    def _conversation(
        self, messages: list[Message], tools: Any, fields: Mapping[str, Any], line: int, **rest: Any
    ) -> Conversation:
        text = json.dumps([messages, tools], ensure_ascii=False, sort_keys=True, default=str)
        if len(text) > MAX_SAMPLE_CHARS:
            raise Unreadable(f"is longer than a sample's limit of {MAX_SAMPLE_CHARS:,} characters.")
        try:
            encoded = text.encode()
        except UnicodeEncodeError:
            raise Unreadable(unencodable(text, self.source)) from None
        texts = [message["content"] + "\n" for message in messages]
        bucket = bucket_for(fields, encoded)
        return Conversation(line, texts, len(encoded), bucket, messages, tools or None, **rest)


def own_messages(values: dict[str, Field], reader: MessageReader) -> list[Message]:
    """Those of the shape, whose fields come first in `values`."""
    shape, first = next(iter(values.items()))
    if shape not in ANSWERS:
        messages = reader.chat(*first)
    else:
        prompt = reader.turns(*first, "user")
        prompt, answer = reader.without_overlap(prompt, reader.turns(*values[ANSWERS[shape]], "assistant"))
        # An answer within a prompt is context, which `weight: 0` says in OpenAI's format.
        messages = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
        if messages:
            messages[-1]["content"] = with_input(messages[-1]["content"], values)
        messages += answer
    if not messages:
        raise Unreadable(f"has no message in `{first.name}`.")
    return messages


def with_input(question: str, values: dict[str, Field]) -> str:
    parts = [question]
    if "input" in values and values["input"].value is not None:
        parts.append(as_text(*values["input"]))
    parts += [passage for passage in passages(values.get("context")) if passage not in question]
    return "\n".join(filter(None, parts))


def passages(context: Field | None) -> list[str]:
    """None of a context that is neither a text nor a list of texts."""
    value = context.value if context else None
    texts: list = value if isinstance(value, list) else [value]
    return ["\n".join(texts)] if all(isinstance(text, str) for text in texts) else []


def with_opening(messages: list[Message], values: dict[str, Field], reader: MessageReader) -> list[Message]:
    """After the system's text and the history."""
    given = {name: each for name, each in values.items() if each.value not in (None, "")}
    if "history" in given:
        messages = reader.history(*given["history"]) + messages
    if "system" in given and messages[0]["role"] != "system":
        return [reader.system(*given["system"]), *messages]
    return messages


def _without_place(given: dict[str, Field], own: list[Message]) -> dict[str, Any]:
    """The optional fields that this sample cannot take."""
    has_prompt = not ANSWERS.keys().isdisjoint(given) or not given.keys().isdisjoint(ANSWERS.values())
    system = given.get("system")
    fits = {
        "input": has_prompt,
        "context": has_prompt and passages(given.get("context")),
        "system": own[0]["role"] != "system" or (system and system.value == own[0]["content"]),
    }
    return {each.name: each.value for name, each in given.items() if not fits.get(name, True)}


def _marked(
    messages: list[Message], own: int, marks: dict[str, Flags], reader: MessageReader
) -> list[Message]:
    """A record's mark is for all of it, or has a flag for each message, or for each of the last `own`."""
    for name, flags in marks.items():
        each = each_flag({name: flags})
        if not any(each):
            reader.notes.append(f"`{name}` says not to learn the record, so it counts as without an answer.")
        if len(set(each)) == 1:
            each = each[:1] * len(messages)
        if len(each) not in (own, len(messages)):
            raise Unreadable(
                f"has {len(each):,} flags in `{name}` for {own:,} messages. "
                "Give one for each message, or list it in the source's `ignore_fields`."
            )
        opening = len(messages) - len(each)
        messages = messages[:opening] + list(map(masked, messages[opening:], each))
    return messages


def template_variables(value: Any, name: str) -> dict[str, Any]:
    variables = as_mapping(value, f"`{name}`")
    for own in OWN_VARIABLES:
        if own in variables:
            raise Unreadable(f"sets `{own}` in `{name}`, which lehr gives to the template. Remove it.")
    return variables
