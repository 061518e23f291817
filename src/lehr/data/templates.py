"""Chat templates: a conversation → its text, its answers, and what of it the template has passed over."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from lehr.data.answers import MARK, Render, Span, Transcript, is_answer, is_learnt
from lehr.data.conversations import Conversation
from lehr.data.fields import is_filled, is_metadata
from lehr.data.messages import Message
from lehr.data.records import BadRecord, Record
from lehr.data.sandbox import TemplateError, compiled
from lehr.data.spellings import REASONING_KEYS, TRIAL_TOOLS, Spelling, find_spelling, reasoning_of
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal

WAY_OUT = "Choose another with `chat.template`, such as `chatml`."
MOST_KEYS_TRIED = 32  # one by one, for a text each

_KEYS_CHECKED_APART = ("role", "content", "tool_calls", "weight")
_UNUSED_KEY = (
    "the chat template does not use a message's `{:.60}`. Choose another, or name it in `ignore_fields`."
)
_UNUSED_VARIABLE = "`{:.60}` in `chat_template_kwargs` is not used: the template has no such variable."
_UNUSED_TOOLS = "the chat template writes calls, but does not use the list of `tools`."
_UNSERVED = (
    "the text before the last answer is not the chat template's prompt for it, so the model will be served "
    "another text than it is trained on. Check `chat.variables`, or give a `chat.template_file` for training."
)


@dataclass(frozen=True)
class Rendered(Record):
    """Its one block is the conversation's text, and its `size` that of the answers."""

    answers: list[Span]
    is_partial: bool  # the template has left some of the messages' text out


class Template:
    def __init__(self, text: str, tokenizer: Tokenizer, trial_tools: list | None = None) -> None:
        """Refuses a template whose answers cannot be found, or have no token that ends them."""
        self.text = text
        self.tokens = tokenizer.named_tokens
        self._tokenizer = tokenizer
        try:
            self._program = compiled(text)
            self.terminator = self._find_terminator(trial_tools)
            others = (tokenizer.decode([stop]) for stop in tokenizer.stop_ids)
            self.stops = list(dict.fromkeys([self.terminator, *others]))
            self._check_answers(trial_tools)
        except TemplateError as error:
            name = "chat template for tools" if trial_tools else "chat template"
            raise Refusal(f"the {name} cannot be used: {error}. {WAY_OUT}", "chat.template") from None

    @cached_property
    def for_tools(self) -> "Template | None":
        text = self._tokenizer.chat_templates.get("tool_use")
        return Template(text, self._tokenizer, TRIAL_TOOLS) if text else None

    def render(
        self,
        messages: list[Message],
        tools: list | None = None,
        prompt: bool = False,
        variables: dict[str, Any] | None = None,
    ) -> str:
        """With `prompt`, up to where the next answer begins."""
        own = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": prompt}
        given = {name: value for name, value in (variables or {}).items() if value is not None}
        return self._program.run(self.tokens | own | given)

    def apply(self, conversation: Conversation) -> Record | BadRecord:
        try:
            return self._apply(conversation)
        except TemplateError as error:
            return _misfit(conversation, error)

    def prompt_of(self, conversation: Conversation, count: int) -> str | BadRecord:
        """Its first `count` messages, up to where the next answer begins."""
        try:
            template, tools = self._for(conversation)
            return template._renderer(conversation)(conversation.messages[:count], tools, prompt=True)
        except TemplateError as error:
            return _misfit(conversation, error)

    @cached_property
    def answer_opening(self) -> str:
        """What it puts between a question and its answer."""
        return self.render([{"role": "user", "content": MARK}], prompt=True).rpartition(MARK)[2]

    def _apply(self, conversation: Conversation) -> Rendered:
        template, tools = self._for(conversation)
        return template._rendered(conversation, tools)

    def _for(self, conversation: Conversation) -> tuple["Template", list | None]:
        """transformers takes `tool_use` whenever it is given a list of tools, even an empty one."""
        has_calls = any(message.get("tool_calls") for message in conversation.messages)
        if (conversation.tools or (has_calls and not self._spelling)) and self.for_tools:
            return self.for_tools, conversation.tools or []
        return self, conversation.tools

    def _renderer(self, conversation: Conversation) -> Render:
        has_calls = any(message.get("tool_calls") for message in conversation.messages)
        spelling = (has_calls and self._spelling) or Spelling()

        def render(messages: list[Message], tools: list | None, prompt: bool = False) -> str:
            return self.render(list(map(spelling.of, messages)), tools, prompt, conversation.variables)

        return render

    def _rendered(self, conversation: Conversation, tools: list | None) -> Rendered:
        messages = conversation.messages
        render = self._renderer(conversation)
        transcript = Transcript(render, self.stops, messages, tools)
        gives_same = partial(_gives, transcript.text, render)
        _check_calls(messages, partial(gives_same, tools=tools))
        spans = transcript.spans(conversation.barred)
        unused = _unused_keys(messages, partial(gives_same, tools=tools))
        notes = [_UNUSED_KEY.format(key) for key in unused] + self._variable_notes(conversation.variables)
        if tools and gives_same(messages, None):
            if not self._spelling:
                raise TemplateError("it has no form for tools")
            notes.append(_UNUSED_TOOLS)
        ends_on_answer = len(messages) > 1 and is_answer(messages[-1]) and is_learnt(messages[-1])
        if ends_on_answer and not spans[-1].follows_prompt:
            notes.append(_UNSERVED)
        return _as_rendered(conversation, transcript.text, spans, _without(messages, unused), notes)

    def _variable_notes(self, variables: dict[str, Any]) -> list[str]:
        return [
            _UNUSED_VARIABLE.format(name)
            for name, value in variables.items()
            if is_filled(value) and name not in self._program.variables
        ]

    @cached_property
    def _spelling(self) -> Spelling | None:
        """None if it has no form for calls."""
        return find_spelling(partial(self.render, tools=TRIAL_TOOLS))

    def _find_terminator(self, tools: list | None) -> str:
        """The first special token after an answer."""
        messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": MARK}]
        text = self.render(messages, tools)
        if MARK not in text:
            raise TemplateError("it leaves the answer out")
        after = text.rpartition(MARK)[2]
        special = {*self._tokenizer.added_tokens, *self.tokens.values()}
        if not (found := [token for token in special if token.strip() and token in after]):
            raise TemplateError(
                "no special token follows an answer, so a model could not learn to stop. "
                "If it has markers that the tokenizer lacks, list them in `tokenizer.add`"
            )
        return min(found, key=lambda token: (after.index(token), -len(token)))

    def _check_answers(self, tools: list | None) -> None:
        roles = ("user", "assistant") * 2
        messages = [{"role": role, "content": f"Turn{number}"} for number, role in enumerate(roles)]
        transcript = Transcript(self.render, self.stops, messages, tools)
        found = [re.findall(r"Turn\d", transcript.text[span.start : span.end]) for span in transcript.spans()]
        if found != [["Turn1"], ["Turn3"]]:
            raise TemplateError("its answers cannot be told from the rest of a conversation")


class FirstRulesTemplate(Template):
    """For runs begun under the first rules: messages go in as they are, and a weight only skips an answer."""

    def _apply(self, conversation: Conversation) -> Rendered:
        messages = conversation.messages
        tools = conversation.tools
        transcript = Transcript(self.render, self.stops, messages, tools)
        has_calls = any(message.get("tool_calls") for message in messages)
        if (tools and self.render(messages) == transcript.text) or (
            has_calls and self.render(_without(messages, ["tool_calls"]), tools) == transcript.text
        ):
            raise TemplateError("it has no form for tools")
        spans = [
            transcript.answer(index) for index in transcript.answer_indices if is_learnt(messages[index])
        ]
        return _as_rendered(conversation, transcript.text, spans, messages, [])


def _misfit(conversation: Conversation, error: TemplateError) -> BadRecord:
    return BadRecord(conversation.line, f"does not fit the chat template: {error}.")


def _as_rendered(
    conversation: Conversation, text: str, spans: list[Span], said: list[Message], notes: list[str]
) -> Rendered:
    size = sum(len(text[span.start : span.end].encode()) for span in spans if span.is_learnt)
    is_partial = not _has_all(text, said)
    all_notes = (*conversation.notes, *notes)
    return Rendered(conversation.line, (text,), size, conversation.bucket, spans, is_partial, notes=all_notes)


def _gives(text: str, render: Render, messages: list[Message], tools: list | None) -> bool:
    try:
        return render(messages, tools) == text
    except TemplateError:  # it misses what was taken away
        return False


def _check_calls(messages: list[Message], gives_same: Callable[[list[Message]], bool]) -> None:
    """Passed over, a call would teach the model to answer with nothing."""
    most_calls = max(len(message.get("tool_calls") or ()) for message in messages)
    if most_calls and gives_same(_without(messages, ["tool_calls"])):
        raise TemplateError("it has no form for tools")
    if most_calls > 1:
        first_calls = [
            m | {"tool_calls": m["tool_calls"][:1]} if m.get("tool_calls") else m for m in messages
        ]
        if gives_same(first_calls):
            raise TemplateError("it has no form for several calls in one message")


def _unused_keys(messages: list[Message], gives_same: Callable[[list[Message]], bool]) -> list[str]:
    """Those without which the text is the same."""
    keys = list(dict.fromkeys(key for message in messages for key in message if _should_show(message, key)))
    if not keys or gives_same(_without(messages, keys)):
        return keys
    tried = keys[:MOST_KEYS_TRIED] if len(keys) > 1 else []
    return [key for key in tried if gives_same(_without(messages, [key]))]


def _should_show(message: Message, key: str) -> bool:
    if key == "name" and message["role"] == "tool":  # repeats that of the call
        return False
    if key == "reasoning_content" and message[key] == message.get("thinking"):  # the reader's copy of it
        return False
    return key not in _KEYS_CHECKED_APART and is_filled(message[key]) and not is_metadata(key)


def _without(messages: list[Message], keys: list[str]) -> list[Message]:
    """Reasoning goes under all of its names."""
    gone = {*keys, *(REASONING_KEYS if set(keys) & set(REASONING_KEYS) else ())}
    return [{key: value for key, value in message.items() if key not in gone} for message in messages]


def _has_all(text: str, messages: list[Message]) -> bool:
    """Each phrase is looked for behind the one before it first, so that the text is read about once."""
    place = 0
    for phrase in (phrase for message in messages for phrase in _phrases(message)):
        found = text.find(phrase, place)
        if found < 0 and phrase not in text:
            return False
        place = max(place, found)
    return True


def _phrases(message: Message) -> Iterator[str]:
    """Words from each part of a message, which survive a template's trimming and quoting."""
    for part in (str(reasoning_of(message) or ""), *re.split("</?think>", message["content"])):
        if match := re.search(r"\w+( \w+){0,5}", part):
            yield match[0]
