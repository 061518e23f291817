"""The chat template for llama.cpp's Jinja, which gives a template other variables than transformers does."""

import re
from contextlib import suppress
from typing import Any

from jinja2 import Environment, TemplateSyntaxError

from lehr.data.messages import Message
from lehr.data.sandbox import TODAY, TemplateError, compiled
from lehr.data.tokenizer import Tokenizer
from lehr.formats.gguf.architectures import Keys

# Between them they show how a template begins, joins turns and ends, with and without a system message.
TRIAL_ROLES = tuple(
    (*system, *("user", "assistant") * answers, "user")
    for system in ((), ("system",))
    for answers in range(3)
)

# llama.cpp defines these whether or not a request does, so a template's own defaults would never apply.
_ALWAYS_GIVEN = {
    "enable_thinking": (True, False),
    "date_string": ("01 Jan 2000",),
    "datetime": ("Jan 01 2000",),
}

# Its `map` takes no filter, which lehr's own templates use to list tools.
_MAPPED_TOOLS = r"{%- set listed = '<tools>\n' + tools | map('tojson') | join('\n') + '\n</tools>' -%}"
_LOOPED_TOOLS = (
    r"{%- set listed -%}{{ '<tools>\n' }}{% for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}"
    "</tools>{%- endset -%}"
)
_DATE = re.compile(r"""\bstrftime_now\((['"])([ \w%,./:-]*)\1\)""")
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r"})
_UNKNOWN_ESCAPE = re.compile(r"""\\[^ntrbfv\\'"]""")


def trial_chats() -> list[list[Message]]:
    return [
        [{"role": role, "content": f"Turn {turn} of the {role}."} for turn, role in enumerate(roles)]
        for roles in TRIAL_ROLES
    ]


def prompt_of(tokenizer: Tokenizer, messages: list[Message]) -> str | None:
    """As lehr renders it. None if there is no template, or it does not take these messages."""
    return _rendered(tokenizer.chat_template, messages, _lehrs_variables(tokenizer))


def template_metadata(tokenizer: Tokenizer, start: str) -> Keys:
    """`start` is what llama.cpp will call `bos_token`."""
    texts = {
        re.sub(r"\W", "_", name, flags=re.ASCII): "".join(_first_lines(text, tokenizer, start))
        + _respelt(text)
        for name, text in tokenizer.chat_templates.items()
    }
    metadata: Keys = {"tokenizer.chat_template": texts.pop("default")} if "default" in texts else {}
    if texts:
        metadata["tokenizer.chat_templates"] = list(texts)
    return metadata | {f"tokenizer.chat_template.{name}": text for name, text in texts.items()}


def _first_lines(text: str, tokenizer: Tokenizer, start: str) -> list[str]:
    """They give the variables what they have in lehr. Most templates need none."""
    ours = _lehrs_variables(tokenizer)
    given = {"bos_token": start, "eos_token": ours["eos_token"]}

    def prompts(variables: dict[str, Any]) -> list[str | None]:
        return [_rendered(text, messages, variables) for messages in trial_chats()]

    expected = prompts(ours)
    lines = []
    for name in sorted(_variables_of(text)):
        others = {key: value for key, value in ours.items() if key != name}
        if name in _ALWAYS_GIVEN:
            values = _ALWAYS_GIVEN[name]
            if name == "enable_thinking" and "</think>" in text:  # from which llama.cpp tells that it thinks
                values = (True,)
            if any(prompts(others | {name: value}) != expected for value in values):
                lines.append(f"{{% set {name} = undefined %}}\n")
        elif name in ("tools", "documents"):
            if any(expected) and prompts(others) != expected:
                lines.append(f"{{% if {name} is not defined %}}{{% set {name} = none %}}{{% endif %}}\n")
        elif ours.get(name, "") != given.get(name, ""):
            lines.append(f"{{% set {name} = {_literal(ours.get(name, ''))} %}}\n")
    return lines


def _respelt(text: str) -> str:
    """Without what llama.cpp's Jinja is known to lack, or to compute otherwise."""
    jinja = Environment()
    with suppress(TemplateSyntaxError):
        for string in {token for _, kind, token in jinja.lex(text) if kind == "string"}:
            if _UNKNOWN_ESCAPE.search(string):
                (value,) = (token.value for token in jinja.lexer.tokenize(string, state="variable"))
                text = text.replace(string, _literal(value))
    text = _DATE.sub(lambda call: _literal(TODAY.strftime(call[2])), text)  # the day that it was trained with
    return text.replace(_MAPPED_TOOLS, _LOOPED_TOOLS)


def _literal(text: str) -> str:
    return f'"{text.translate(_ESCAPES)}"'


def _lehrs_variables(tokenizer: Tokenizer) -> dict[str, Any]:
    return tokenizer.named_tokens | {"tools": None, "documents": None}


def _variables_of(text: str) -> set[str]:
    with suppress(TemplateError):
        return compiled(text).variables
    return set()


def _rendered(text: str | None, messages: list[Message], variables: dict[str, Any]) -> str | None:
    if text:
        with suppress(TemplateError):
            return compiled(text).run(variables | {"messages": messages, "add_generation_prompt": True})
    return None
