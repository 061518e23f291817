"""Which template a tokenizer gets, and a conversation's ids with the mask of its answers.

lehr's own templates are Jinja like any other, so that an export carries them.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Literal

import numpy as np

from lehr.data.cache import key_of
from lehr.data.conversations import Message
from lehr.data.pieces import encode_pieces
from lehr.data.templates import Span, Template, TemplateError
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.files import read_text

ROLE_TOKENS = ("<|user|>", "<|assistant|>", "<|end_of_turn|>")
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")

_START = "{{ bos_token }}"
_EACH = "{% for message in messages %}"
TEMPLATES = {
    "roles": _EACH + "<|{{ message['role'] }}|>{{ message['content'] }}<|end_of_turn|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}",
    "chatml": _EACH
    + "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}",
    "bare": _EACH + "{{ message['content'] }}{% if message['role'] == 'assistant' %}{{ eos_token }}"
    "{% elif message['role'] == 'system' %}{{ '\\n\\n' }}{% endif %}{% endfor %}",
    "human": _EACH + "{% if not loop.first %}{{ '\\n\\n' }}{% endif %}"
    "{% if message['role'] == 'assistant' %}Assistant: {{ message['content'] }}{{ eos_token }}"
    "{% elif message['role'] == 'system' %}{{ message['content'] }}"
    "{% else %}Human: {{ message['content'] }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}{% endif %}",
}
# Like `bare`, with no start token, and with each part tokenized as if it were a text of its own.
TEMPLATES["apart"] = "{# each part is tokenized apart #}" + TEMPLATES["bare"]


def usual_template(tokenizer: Tokenizer) -> Literal["own", "roles", "chatml"]:
    if tokenizer.chat_template:
        return "own"
    return (
        "roles"
        if all(tokenizer.backend.token_to_id(token) is not None for token in ROLE_TOKENS)
        else "chatml"
    )


def with_template(tokenizer: Tokenizer, name: str) -> Tokenizer:
    """With the template, the tokens that it needs, and its terminator as a stop token."""
    if name == "own":
        if not (text := tokenizer.chat_template):
            raise Refusal(f"the tokenizer has none. Choose from: {', '.join(TEMPLATES)}.", "chat.template")
    elif name in TEMPLATES:
        tokenizer = tokenizer.with_tokens({"roles": ROLE_TOKENS, "chatml": CHATML_TOKENS}.get(name, ()))
        has_start = bool(tokenizer.leading_ids) and "bos_token" in tokenizer.settings and name != "apart"
        text = _START + TEMPLATES[name] if has_start else TEMPLATES[name]
    else:
        text = read_text(Path(name), limit_mb=16)
    stop = tokenizer.backend.token_to_id(Template(text, tokenizer).terminator)
    assert stop is not None
    settings = tokenizer.settings | ({} if name == "own" else {"chat_template": text})
    return replace(tokenizer, settings=settings, stop_ids=tuple(dict.fromkeys([*tokenizer.stop_ids, stop])))


@dataclass(frozen=True)
class ChatEncoder:
    tokenizer: Tokenizer  # with a template

    @cached_property
    def template(self) -> Template:
        assert self.tokenizer.chat_template
        return Template(self.tokenizer.chat_template, self.tokenizer)

    @property
    def fingerprint(self) -> str:
        return key_of(self.template.text, self.template.tokens, self.template.stops)

    @cached_property
    def _plain(self) -> Tokenizer:
        """A post-processor would trim the offsets of tokens that begin with a space."""
        return self.tokenizer.without_leading_ids()

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        """The template alone adds a start token, so there are never two."""
        try:
            return self.tokenizer.encode(self.template.render(messages, prompt=True))
        except TemplateError as error:
            raise Refusal(f"The model's chat template does not take this conversation: {error}.") from None

    def encode(self, samples: list[tuple[str, list[Span]]]) -> list[tuple[list[int], np.ndarray]]:
        """Each text's ids, and for each id whether any of its characters is in an answer."""
        if self.template.text.endswith(TEMPLATES["bare"]):
            return [self._encode_apart(text, answers) for text, answers in samples]
        encodings = self._plain.encode_all([text for text, _ in samples], offsets=True)
        results = []
        for encoding, (_, answers) in zip(encodings, samples, strict=True):
            starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            mask = np.zeros(len(starts), bool)
            for start, end in answers:
                mask |= (ends > start) & (starts < end)
            results.append((encoding.ids, mask))
        return results

    def _encode_apart(self, text: str, answers: list[Span]) -> tuple[list[int], np.ndarray]:
        """Nothing stands between a bare prompt and its answer, so one token could hold a part of both.

        A later part is encoded behind a line break, or some tokenizers would begin it with a space.
        """
        context = "" if self.template.text == TEMPLATES["apart"] else "\n"
        edges = pairwise([0, *chain(*answers), len(text)])
        pieces = [(context if start else "", text[start:end]) for start, end in edges]
        parts = list(encode_pieces(self._plain, pieces))
        return list(chain(*parts)), np.repeat(np.arange(len(parts)) % 2 == 1, list(map(len, parts)))
