"""The part of a model card that depends on the export's format: how to use it."""

import re
from typing import Literal

Format = Literal["hf", "lehr", "hermes", "peft", "gguf"]

THIS_MODEL = "PATH/TO/THIS/MODEL"  # `lehr push` puts the repository's id in its place
_START = "<!-- lehr: use as {} -->"
_END = "<!-- lehr: end of use -->"
_SECTION = re.compile(_START.format(r"(\w+)") + f".*?{_END}", re.DOTALL)
_FRONT_MATTER = re.compile(r"\A---\r?\n(.*?\n)?---", re.DOTALL)
_LIBRARY = re.compile(r"^library_name:.*\n", re.MULTILINE)
_LIBRARIES: dict[Format, str] = {"hf": "transformers", "peft": "peft", "gguf": "gguf"}


def usage_section(format: Format, chats: bool, file: str = "", remark: str = "") -> str:
    """`file` is a GGUF's name."""
    if format == "gguf":
        example = _in_llama_cpp(file, chats)
    elif format in ("lehr", "hermes"):
        flag = " --chat" if chats and format == "lehr" else ""  # hermes' files have no chat template
        example = f'```sh\nlehr generate {THIS_MODEL}{flag} --prompt "Hello"\n```'
    else:
        example = _in_python(is_adapter=format == "peft", chats=chats)
    return "\n\n".join(filter(None, (_START.format(format), "## Use", remark, example, _END)))


def with_usage(card: str | None, format: Format, chats: bool, file: str = "", remark: str = "") -> str | None:
    """A card of any origin, or none, for an export in this format. The rest of it stays as it is."""
    card = card or ""
    own = _SECTION.search(card)
    if format in ("hf", "lehr") and (not own or own[1] == format):
        return card or None
    section = usage_section(format, chats, file, remark)
    card = _SECTION.sub(lambda _: section, card, count=1) if own else f"{card.rstrip()}\n\n{section}\n"
    return _with_library(card, _LIBRARIES.get(format))


def _with_library(card: str, library: str | None) -> str:
    front = _FRONT_MATTER.match(card)
    keys = (front[1] or "") if front else ""
    line = f"library_name: {library}\n" if library else ""
    keys = _LIBRARY.sub(line, keys) if _LIBRARY.search(keys) else keys + line
    rest = card[front.end() :] if front else f"\n\n{card.lstrip()}"
    return f"---\n{keys}---{rest}"


def _in_python(is_adapter: bool, chats: bool) -> str:
    loader = "AutoPeftModelForCausalLM" if is_adapter else "AutoModelForCausalLM"
    imports = [f"from transformers import {loader}, AutoTokenizer"]
    if is_adapter:
        imports = [f"from peft import {loader}", "from transformers import AutoTokenizer"]
    prompt = ['inputs = tokenizer("Once upon a time", return_tensors="pt")']
    if chats:
        prompt = [
            'messages = [{"role": "user", "content": "Hello"}]',
            "inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, "
            'return_tensors="pt")',
        ]
    lines = [
        *imports,
        "",
        f'name = "{THIS_MODEL}"',
        "tokenizer = AutoTokenizer.from_pretrained(name)",
        f"model = {loader}.from_pretrained(name)",
        *prompt,
        "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=40)[0]))",
    ]
    return "\n".join(["```python", *lines, "```"])


def _in_llama_cpp(file: str, chats: bool) -> str:
    continuing = f'llama-completion -m {file} -no-cnv -n 40 -p "Once upon a time"'
    run = f"llama-cli -m {file}" if chats else continuing
    ollama = "ollama create my-model -f Modelfile\nollama run my-model"
    return f"In this folder, with llama.cpp:\n\n```sh\n{run}\n```\n\nOr with Ollama:\n\n```sh\n{ollama}\n```"
