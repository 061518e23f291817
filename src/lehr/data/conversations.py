"""Records of instructions, completions and chats, each read as a list of messages."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lehr.config.run import Source
from lehr.data.records import BadRecord, Record, bucket_for, find_field, kind_of, listed, unencodable

MAX_SAMPLE_CHARS = 2**24

# The fields that make a record one of each shape. The first shape that fits counts.
SHAPES = (
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("instruction", "output"),
    ("prompt", "completion"),
)
OPTIONAL = ("input", "history", "system", "tools")
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")

_MESSAGES_AS_JSON = re.compile(r'\[\s*\{\s*"(role|content)"\s*:.*\}\s*\]', re.DOTALL)

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation(Record):
    """Its `blocks` are the messages' texts, which is what a tokenizer is trained on."""

    messages: list[Message]
    tools: list | None


class _Unreadable(Exception):
    pass


class SampleForm:
    def __init__(self, source: Source) -> None:
        self.source = source

    def columns(self, names: Iterable[str]) -> list[str]:
        return list(self._found(list(names)).values())

    def missing(self, names: Iterable[str]) -> str:
        shapes = ", ".join(" with ".join(f"`{name}`" for name in shape) for shape in SHAPES)
        if mapped := ", ".join(f"`{theirs}` as `{ours}`" for ours, theirs in self.source.fields.items()):
            return f"makes no sample with {mapped} (its fields: {listed(names)}). A sample has {shapes}."
        return f"has none of {shapes} (its fields: {listed(names)}). Map its own names with `fields`."

    def record(self, fields: Any, line: int) -> Record | BadRecord:
        if not isinstance(fields, Mapping):
            return BadRecord(line, f"is {kind_of(fields)}, not an object with a sample's fields.")
        # A table gives every row every column, with null where it does not apply.
        filled = [name for name, value in fields.items() if value is not None]
        if not (found := self._found(filled) or self._found(list(fields))):
            return BadRecord(line, self.missing(fields))
        values = {name: _cleaned(fields[theirs]) for name, theirs in found.items()}
        try:
            messages = _messages(values)
            tools = values.get("tools")
            if tools:
                tools = _list(tools, "tools")
            text = json.dumps([messages, tools], ensure_ascii=False, sort_keys=True, default=str)
        except (_Unreadable, RecursionError) as fault:
            return BadRecord(line, str(fault), has_fields=True)
        if len(text) > MAX_SAMPLE_CHARS:
            return BadRecord(line, f"is longer than a sample's limit of {MAX_SAMPLE_CHARS:,} characters.")
        if problem := unencodable(text, self.source):
            return BadRecord(line, problem, has_fields=True)
        texts = [message["content"] + "\n" for message in messages]
        encoded = text.encode()
        return Conversation(line, texts, len(encoded), bucket_for(fields, encoded), messages, tools or None)

    def _found(self, names: list[str]) -> dict[str, str]:
        """lehr's name → the record's, for the first shape that it has. A mapped field must be there."""
        mapped = self.source.fields

        def find(wanted: Iterable[str]) -> dict[str, str]:
            return {name: found for name in wanted if (found := find_field(names, mapped.get(name, name)))}

        shapes = (find((*shape, *OPTIONAL)) for shape in SHAPES if len(find(shape)) == len(shape))
        return next((found for found in shapes if mapped.keys() <= found.keys()), {})


def _cleaned(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    return None if isinstance(value, float) and math.isnan(value) else value  # as pandas writes an empty cell


def _messages(values: dict[str, Any]) -> list[Message]:
    given = {name: value for name, value in values.items() if value not in (None, "")}
    name = next(iter(values))
    if name in ("instruction", "prompt"):
        answer = "output" if name == "instruction" else "completion"
        # An answer within a prompt is context, which `weight: 0` says in OpenAI's format.
        messages: list[Message] = [
            turn | {"weight": 0} if turn["role"] == "assistant" else turn
            for turn in _turns(values[name], "user", name)
        ]
        if "input" in given and messages:
            parts = messages[-1]["content"], _text(given["input"], "input")
            messages[-1]["content"] = "\n".join(filter(None, parts))
        messages += _turns(values[answer], "assistant", answer)
    else:
        messages = [_message(item, name) for item in _list(values[name], name)]
    if not messages:
        raise _Unreadable(f"field `{name}` has no message.")
    messages = _history(given.get("history", [])) + messages
    if "system" in given and messages[0]["role"] != "system":
        return [{"role": "system", "content": _text(given["system"], "system")}, *messages]
    return messages


def _history(value: Any) -> list[Message]:
    pairs = _list(value, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise _Unreadable("field `history` is not a list of pairs of a question and an answer.")
    turns = (zip(("user", "assistant"), pair, strict=True) for pair in pairs)
    return [{"role": role, "content": _text(text, "history")} for turn in turns for role, text in turn]


def _turns(value: Any, role: str, name: str) -> list[Message]:
    if isinstance(value, list) or (isinstance(value, str) and _MESSAGES_AS_JSON.fullmatch(value)):
        return [_message(item, name) for item in _list(value, name)]
    return [{"role": role, "content": _text(value, name)}]


def _list(value: Any, name: str) -> list:
    if isinstance(value, str):  # as a CSV cell holds it
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise _Unreadable(f"field `{name}` is text, and not a list in JSON.") from None
    if not isinstance(value, list):
        raise _Unreadable(f"field `{name}` is {kind_of(value)}, not a list.")
    return value


def _message(item: Any, name: str) -> Message:
    """Keys besides the role and the text, like `tool_calls`, go to the template as they are."""
    if not isinstance(item, Mapping):
        raise _Unreadable(f"field `{name}` holds {kind_of(item)}, not a message.")
    given = {key: value for key, value in item.items() if value is not None}
    role_key = find_field(given, "role") or find_field(given, "from")
    text_key = find_field(given, "content") or find_field(given, "value")
    if not role_key or not (text_key or "tool_calls" in given):
        problem = "without `role` and `content`, or `from` and `value`"
        raise _Unreadable(f"field `{name}` has a message {problem} (its keys: {listed(given)}).")
    role = str(given.pop(role_key)).strip().lower()
    if role == "function_call" and text_key:  # ShareGPT's, with the call as JSON in place of a text
        calls = _list(f"[{_text(given[text_key], name)}]", name)
        return {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": c} for c in calls],
        }
    if (role := ROLES.get(role, role)) not in KNOWN_ROLES:
        raise _Unreadable(f"field `{name}` has the role `{role:.40}`. Use system, user, assistant or tool.")
    content = given.pop(text_key) if text_key else ""
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("text") for part in content):
        content = "".join(_text(part["text"], name) for part in content)
    return {"role": role, "content": _text(content, name), **given}


def _text(value: Any, name: str) -> str:
    if type(value) in (int, float):  # an answer like 42, which a spreadsheet has made a number
        return str(value)
    if not isinstance(value, str):
        raise _Unreadable(f"field `{name}` holds {kind_of(value)}, not text.")
    return value
