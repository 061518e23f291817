"""Records of preferences: a prompt with a better and a worse answer, or with one answer and its label."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar

from lehr.config.run import Source
from lehr.data.cells import parsed
from lehr.data.conversations import (
    OPTIONAL,
    Conversation,
    Field,
    SampleForm,
    template_variables,
)
from lehr.data.exchanges import Exchange, exchange_of
from lehr.data.fields import (
    Unreadable,
    find_field,
    find_holder,
    is_filled,
    is_split,
    listed,
    other_fields,
    plain_name,
    value_at,
)
from lehr.data.marks import (
    each_flag,
    is_preferred_answer,
    is_rejected_answer,
    meaning_of,
    read_label,
    read_marks,
    read_weight,
)
from lehr.data.messages import BARRED, Message, MessageReader
from lehr.data.records import LAYOUTS, Record, bucket_for

# Of several that a record has filled, the first counts.
CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", *CHATS, "question", "query", "input")
COMPLETIONS = ("completion", "output", "response", "answer")

_SCORE = re.compile(r"(.*_)?(scores?|ratings?|rewards?)(_.*)?")  # from which the preference was made
_LEFT_OUT = "so it is left out."


@dataclass(frozen=True)
class Judged(Record):
    """Its `blocks` are the messages' texts, which is what a tokenizer is trained on."""

    conversations: list[Conversation]  # one for each answer, the chosen first
    desirable: tuple[bool, ...]
    exchange: Exchange
    is_left_out: bool


class PreferenceForm(SampleForm, ABC):
    wanted: ClassVar[str]

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._holders_of = lru_cache(LAYOUTS)(self._holders)

    def columns(self, names: Iterable[str]) -> list[str]:
        names = list(names)
        needed = list(self._holders(tuple(names), ()).values())
        others = (name for name in names if meaning_of(name) or is_split(name) or _may_be_copy(name))
        return needed and [*needed, *others]

    def missing(self, names: Iterable[str]) -> str:
        return f"lacks {self.wanted} (its fields: {listed(names)}). Map its own names with `fields`."

    @abstractmethod
    def _find_answers(self, find: "Finder", has_chat: bool) -> dict[str, str] | None:
        """lehr's name → the record's, or None if some are missing."""

    @abstractmethod
    def _verdicts(self, values: Mapping[str, Field]) -> tuple[bool, ...]:
        """For each answer, whether it is desirable."""

    def _holders_in(self, fields: Mapping[str, Any]) -> dict[str, str]:
        """An empty answer is an answer, but an empty prompt gives way to a filled one."""
        empty = tuple(name for name, value in fields.items() if not is_filled(value))
        absent = {name for name in empty if fields[name] != "" and plain_name(name) not in PROMPTS}
        present = tuple(name for name in fields if name not in absent)
        found = self._holders_of(present, empty) or self._holders_of(tuple(fields), empty)
        is_mark = "rejected" in found and isinstance(fields[found["rejected"]], bool)
        return {} if is_mark else found

    def _holders(self, names: tuple[str, ...], empty: tuple[str, ...]) -> dict[str, str]:
        find = Finder(names, self.source)
        prompt = find.first(PROMPTS, avoided=empty) or find.first(PROMPTS)
        answers = self._find_answers(find, has_chat=bool(prompt and prompt[0] in CHATS))
        if answers is None or not find.has_all_mapped:
            return {}
        found = answers | ({"prompt": prompt[1]} if prompt else {})
        optional = filter(None, (find.first([name]) for name in OPTIONAL))
        return found | {name: holder for name, holder in optional if not prompt or name != prompt[0]}

    def _read(self, fields: Mapping[str, Any], found: dict[str, str], line: int) -> Judged:
        if not found:
            raise Unreadable(self.missing(fields))
        paths = {name: self._path(name, holder) for name, holder in found.items()}
        if "prompt" in found:
            found, paths = _into_request(fields, found, paths)
        values = {name: Field.of(value_at(fields, found[name], path), path) for name, path in paths.items()}
        others = other_fields(
            fields, ((found[name], paths[name]) for name in found), self.source.ignore_fields
        )
        given = {name: each for name, each in values.items() if is_filled(each.value)}
        desirable = self._verdicts(values)
        marks = read_marks(others)
        if weight := given.get("weight"):
            marks[weight.name] = read_weight(*weight)

        reader = MessageReader(self.source.ignore_fields)
        exchange = exchange_of(values, reader)
        tools = reader.tools(*given["tools"]) if "tools" in given else None
        if tools:
            exchange = replace(exchange, texts=None)
        kwargs = given.get("chat_template_kwargs")
        variables = template_variables(*kwargs) if kwargs else {}
        prompt = list(map(_as_context, exchange.prompt))
        wholes = (prompt + list(map(_unmarked, answer)) for answer in exchange.answers)
        conversations = [
            self._conversation(whole, tools, fields, line, variables=variables) for whole in wholes
        ]

        unused = {name: value for name, value in others.items() if name not in marks}
        unused |= {each.name: each.value for name, each in given.items() if name in exchange.unused}
        unused = {name: value for name, value in unused.items() if _says_more(name, value, exchange)}
        reasons = _reasons_to_leave_out(exchange, marks)
        notes = (*self._unused.notes(unused | reader.unused), *dict.fromkeys(reader.notes), *reasons)
        # By the prompt and not by an id, so that all answers to one prompt are held out together.
        identity = json.dumps([[each["role"], each["content"]] for each in prompt]).encode()
        return Judged(
            line,
            blocks=[turn["content"] + "\n" for turns in (prompt, *exchange.answers) for turn in turns],
            size=sum(conversation.size for conversation in conversations),
            bucket=bucket_for({}, identity),
            conversations=conversations,
            desirable=desirable,
            exchange=exchange,
            is_left_out=bool(reasons),
            notes=notes,
        )

    def _path(self, name: str, holder: str) -> str:
        """The source's own for it, which may lead into the holder."""
        names = {"prompt": PROMPTS, "chosen": ("chosen", *COMPLETIONS), "completion": COMPLETIONS}
        mapped = (self.source.fields.get(each) for each in names.get(name, (name,)))
        return next((path for path in mapped if path and find_holder([holder], path)), holder)


class PairForm(PreferenceForm):
    wanted = "`chosen` or `rejected`"

    def _find_answers(self, find: "Finder", has_chat: bool) -> dict[str, str] | None:
        """Without `chosen`, the better answer is the sample's own."""
        rejected = find.like("rejected", is_rejected_answer)
        completion = find.first(COMPLETIONS)
        chosen = find.like("chosen", is_preferred_answer) or (completion and completion[1])
        if not rejected or not (chosen or has_chat):
            return None
        return {"rejected": rejected} | ({"chosen": chosen} if chosen else {})

    def _verdicts(self, values: Mapping[str, Field]) -> tuple[bool, ...]:
        return (True, False)


class LabelledForm(PreferenceForm):
    wanted = "a `label`, or `prompt` with `completion`, or `messages`"

    def _find_answers(self, find: "Finder", has_chat: bool) -> dict[str, str] | None:
        label = find.like("label", lambda name: meaning_of(name) == "verdict")
        completion = find.first(COMPLETIONS)
        if not label or not (completion or has_chat):
            return None
        return {"label": label} | ({"completion": completion[1]} if completion else {})

    def _verdicts(self, values: Mapping[str, Field]) -> tuple[bool, ...]:
        return (read_label(*values["label"]),)


FORMS: dict[str, type[PreferenceForm]] = {"pairs": PairForm, "labelled": LabelledForm}


class Finder:
    """Finds a record's fields by lehr's names. What the source has mapped goes first."""

    def __init__(self, names: Collection[str], source: Source) -> None:
        self._mapped = {name: find_holder(names, path) for name, path in source.fields.items()}
        taken = {*self._mapped.values(), *(find_field(names, name) for name in source.ignore_fields)}
        self._free = [name for name in names if name not in taken]
        self.has_all_mapped = all(self._mapped.values())

    def first(self, wanted: Sequence[str], avoided: Collection[str] = ()) -> tuple[str, str] | None:
        """lehr's name and the record's. A mapped `input` adds to a prompt, if there is one."""
        mapped = [(name, self._mapped.get(name)) for name in wanted]
        free = [(name, find_field(self._free, name)) for name in wanted]
        candidates = [*(each for each in mapped if each[0] != "input"), *free[:-1], mapped[-1], free[-1]]
        return next(((name, holder) for name, holder in candidates if holder and holder not in avoided), None)

    def like(self, name: str, fits: Callable[[str], bool]) -> str | None:
        exact = self.first([name])
        return exact[1] if exact else next(filter(fits, self._free), None)


def _into_request(
    fields: Mapping[str, Any], found: dict[str, str], paths: dict[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """OpenAI's `input` is an object with the messages and the tools."""
    holder = found["prompt"]
    request = parsed(fields[holder]) if plain_name(paths["prompt"]) == "input" else None
    if not isinstance(request, Mapping) or "messages" not in request:
        return found, paths
    inner = {"prompt": "messages"} | ({"tools": "tools"} if request.get("tools") else {})
    return found | dict.fromkeys(inner, holder), paths | {
        name: f"{holder}.{key}" for name, key in inner.items()
    }


def _reasons_to_leave_out(exchange: Exchange, marks: Mapping[str, Any]) -> list[str]:
    reasons = [
        f"`{name}` says not to learn the record, {_LEFT_OUT}"
        for name, flags in marks.items()
        if not each_flag({name: flags})[-1]  # of a flag for each message, the last is the answer's
    ]
    turns = (turn for answer in exchange.answers for turn in answer)
    if any(turn.get(BARRED) and turn["role"] == "assistant" for turn in turns):
        reasons.append(f"an answer is marked as not to be learnt, {_LEFT_OUT}")
    if len(exchange.answers) == 2 and exchange.answers[0] == exchange.answers[1]:
        reasons.append(f"the two answers of the pair are the same, {_LEFT_OUT}")
    return reasons


def _unmarked(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != BARRED}


def _as_context(message: Message) -> Message:
    return _unmarked(message) | ({"weight": 0} if message["role"] == "assistant" else {})


def _may_be_copy(name: str) -> bool:
    return plain_name(name) in (*PROMPTS, *COMPLETIONS)


def _says_more(name: str, value: Any, exchange: Exchange) -> bool:
    """Than the exchange does. Data sets repeat the prompt or the better chat in fields of their own."""
    if not is_filled(value) or _SCORE.fullmatch(plain_name(name)):
        return False
    return not (_may_be_copy(name) and exchange.holds(value))
