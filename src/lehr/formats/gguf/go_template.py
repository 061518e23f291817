"""A chat template in Go's syntax, which is the one that Ollama reads.

Jinja cannot be translated. So the template is run, and the texts that it puts around the messages are kept.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from lehr.data.messages import Message
from lehr.formats.gguf.chat import trial_chats

Render = Callable[[list[Message]], str | None]

_MARK = "lehrMessage"
# What Go or a Modelfile's quotes would read as their own. Ollama's parser also drops what is not printable.
_UNSAFE = re.compile(r'"|\{(?=\{|\Z)|[^\n -~]')


@dataclass(frozen=True)
class GoTemplate:
    opening: str  # up to the first question, without a system message
    before_system: str
    after_system: str  # up to the first question
    before_answer: str  # between a question and an earlier answer
    after_answer: str  # up to the next question
    closing: str  # after the last question

    @classmethod
    def derived(cls, render: Render) -> "GoTemplate | None":
        """None if no such texts give the template's prompts."""

        def around(*roles: str) -> list[str]:
            return (render([{"role": role, "content": _MARK} for role in roles]) or "").split(_MARK)

        plain = around("user", "assistant", "user")
        if len(plain) != 4:
            return None
        opening, before_answer, after_answer, closing = plain
        system = around("system", "user")
        if len(system) != 3:  # it takes none, so that text goes before the question
            system = [opening, "\n\n"]
        template = cls(opening, system[0], system[1], before_answer, after_answer, closing)
        is_right = all(render(messages) in (None, template.render(messages)) for messages in trial_chats())
        return template if is_right else None

    def render(self, messages: list[Message]) -> str:
        """What Ollama makes of `text` for a conversation that ends on a question."""
        first = messages[0]
        has_system = first["role"] == "system"
        prompt = self.before_system + first["content"] + self.after_system if has_system else self.opening
        for message in messages:
            if message["role"] == "assistant":
                prompt += self.before_answer + message["content"] + self.after_answer
            elif message["role"] == "user":
                prompt += message["content"]
        return prompt + self.closing

    @property
    def text(self) -> str:
        """An answer that ends the conversation is left open, for the model to go on with."""
        return (
            "{{ if .System }}" + _literal(self.before_system) + "{{ .System }}" + _literal(self.after_system)
            + "{{ else }}" + _literal(self.opening) + "{{ end }}"
            + "{{ $answered := false }}{{ range .Messages }}"
            + '{{ if eq .Role "assistant" }}' + _literal(self.before_answer)
            + "{{ .Content }}{{ $answered = true }}"
            + '{{ else if ne .Role "system" }}{{ if $answered }}' + _literal(self.after_answer) + "{{ end }}"
            + "{{ .Content }}{{ $answered = false }}{{ end }}{{ end }}"
            + "{{ if not $answered }}" + _literal(self.closing) + "{{ end }}"
        )  # fmt: skip


def _literal(text: str) -> str:
    def escaped(match: re.Match[str]) -> str:
        is_harmless = match[0].isprintable() and not match[0].isascii()
        return match[0] if is_harmless else f'{{{{ "\\U{ord(match[0]):08x}" }}}}'

    return _UNSAFE.sub(escaped, text)
