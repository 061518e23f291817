"""Chat templates: a conversation → its text, and which parts of that text are the model's answers.

Stock templates mark no answers, and some rewrite earlier turns, so the parts are found by rendering the
conversation cut short and comparing. A template is the model's author's code, and runs in Jinja's sandbox.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from os.path import commonprefix
from typing import Any, ClassVar

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lehr.data.conversations import Conversation, Message
from lehr.data.records import BadRecord, Record
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal

# A template that asks for today's date gets this one, Llama 3's own default, so that a run repeats.
TODAY = datetime(2024, 7, 26)
MARK = "\ue000"  # of the private use area, and so in no template's own text
WAY_OUT = "Choose another with `chat.template`, such as `chatml`."

Span = tuple[int, int]


@dataclass(frozen=True)
class Rendered(Record):
    """Its one block is the conversation's text, and its `size` that of the answers."""

    answers: list[Span]
    is_partial: bool  # the template has left some of the messages' text out


class TemplateError(Exception):
    pass


class _GenerationTag(Extension):
    """transformers' marker of an answer, which is found without it here."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> None:
    raise TemplateError(message)


def _phrases(message: Message) -> Iterator[str]:
    """Words from each part of a message, which survive a template's trimming and quoting."""
    parts = re.split("</?think>", message["content"])
    for part in (*parts, str(message.get("reasoning_content", ""))):
        if match := re.search(r"\w+( \w+){0,5}", part):
            yield match[0]


class Template:
    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        """Refuses a template whose answers cannot be found, or have no token that ends them."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise, strftime_now=TODAY.strftime)
        self.text = text
        self.tokens = tokenizer.named_tokens
        try:
            self._template = environment.from_string(text)
            self.terminator = self._find_terminator(tokenizer)
            self.stops = sorted({self.terminator, *(tokenizer.decode([stop]) for stop in tokenizer.stop_ids)})
            self._check_answers()
        except (jinja2.TemplateSyntaxError, RecursionError, TemplateError) as error:
            raise Refusal(f"the chat template cannot be used: {error}. {WAY_OUT}", "chat.template") from None

    def render(self, messages: list[Message], tools: list | None = None, prompt: bool = False) -> str:
        """With `prompt`, up to where the next answer begins."""
        try:
            variables = {
                "messages": messages,
                "tools": tools,
                "documents": None,
                "add_generation_prompt": prompt,
            }
            return self._template.render(self.tokens | variables)
        except Exception as error:  # a template can raise whatever Python can
            raise TemplateError(str(error)[:200].rstrip(".") or type(error).__name__) from None

    def apply(self, conversation: Conversation) -> Record | BadRecord:
        try:
            text = self.render(conversation.messages, conversation.tools)
            self._check_tools(text, conversation.messages, conversation.tools)
            answers = list(self._answers(text, conversation.messages, conversation.tools))
        except TemplateError as error:
            return BadRecord(conversation.line, f"does not fit the chat template: {error}.")
        size = sum(len(text[start:end].encode()) for start, end in answers)
        is_partial = not all(
            phrase in text for message in conversation.messages for phrase in _phrases(message)
        )
        return Rendered(conversation.line, (text,), size, conversation.bucket, answers, is_partial)

    def _check_tools(self, text: str, messages: list[Message], tools: list | None) -> None:
        """Passed over, a call would teach the model to answer with nothing."""
        silent = [{key: message[key] for key in message if key != "tool_calls"} for message in messages]
        has_calls = any(message.get("tool_calls") for message in messages)
        if (tools and self.render(messages) == text) or (has_calls and self.render(silent, tools) == text):
            raise TemplateError("it has no form for tools")

    def _answers(self, text: str, messages: list[Message], tools: list | None) -> Iterator[Span]:
        """Each from where generation would begin to the end of its terminator. Some do not count."""

        def content_start(index: int) -> int:
            marked = list(messages)
            marked[index] = {"role": messages[index]["role"], "content": MARK}
            return len(commonprefix([text, self.render(marked, tools)]))  # noqa: RUF071, of texts

        for index, message in enumerate(messages):
            is_blank = not message["content"].strip() and not message.get("tool_calls")
            if message["role"] != "assistant" or is_blank or message.get("weight") == 0:
                continue
            prompt = self.render(messages[:index], tools, prompt=True) if index else None
            start = len(prompt) if prompt is not None and text.startswith(prompt) else content_start(index)
            so_far = text if index == len(messages) - 1 else self.render(messages[: index + 1], tools)
            turn = text[start : len(so_far) if text.startswith(so_far) else content_start(index + 1)]
            # The last one, since the answer itself may quote it.
            ends = [turn.rindex(stop) + len(stop) for stop in self.stops if stop in turn]
            if not ends:
                raise TemplateError(f"it does not end message {index + 1} with {self.terminator}")
            yield start, start + max(ends)

    def _find_terminator(self, tokenizer: Tokenizer) -> str:
        """The first special token after an answer."""
        text = self.render([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": MARK}])
        if MARK not in text:
            raise TemplateError("it leaves the answer out")
        after = text.rpartition(MARK)[2]
        special = {*tokenizer.added_tokens, *self.tokens.values()}
        if not (found := [token for token in special if token.strip() and token in after]):
            raise TemplateError("no special token follows an answer, so a model could not learn to stop")
        return min(found, key=lambda token: (after.index(token), -len(token)))

    def _check_answers(self) -> None:
        roles = ("user", "assistant") * 2
        messages = [{"role": role, "content": f"Turn{number}"} for number, role in enumerate(roles)]
        text = self.render(messages)
        found = [re.findall(r"Turn\d", text[start:end]) for start, end in self._answers(text, messages, None)]
        if found != [["Turn1"], ["Turn3"]]:
            raise TemplateError("its answers cannot be told from the rest of a conversation")
