"""The Modelfile from which `ollama create` makes a model of the GGUF file."""

import logging

from lehr.data.messages import Message
from lehr.formats.gguf.architectures import Keys
from lehr.formats.gguf.chat import prompt_of
from lehr.formats.gguf.go_template import GoTemplate
from lehr.formats.gguf.vocabulary import Vocabulary

log = logging.getLogger(__name__)

MODELFILE = "Modelfile"

# Ollama runs these in an engine of its own, which splits text as their published models do.
_OWN_RULES = {
    "qwen3": "qwen2",
    "qwen3moe": "qwen2",
    "qwen35": "qwen35",
    "qwen35moe": "qwen35",
    "mistral3": "tekken",
}


def modelfile(weights_file: str, architecture: str, vocabulary: Vocabulary, parameters: Keys) -> str:
    _tell_limits(architecture, vocabulary.splitting.pre)
    tokenizer = vocabulary.tokenizer
    lines = [f"FROM ./{weights_file}"]
    if template := _template(vocabulary):
        lines.append(f'TEMPLATE """{template}"""')
    stops = map(tokenizer.backend.id_to_token, tokenizer.stop_ids)
    # The file has the ids of all. As a text, a plain token would also match within others.
    for stop in stops:
        if stop in tokenizer.added_tokens and stop.isprintable() and '"' not in stop:
            lines.append(f'PARAMETER stop "{stop}"')
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    return "\n".join(lines) + "\n"


def _tell_limits(architecture: str, rule: str) -> None:
    if architecture == "step35":
        log.warning("This model's windows need llama.cpp's architecture step35, which Ollama 0.24 lacks.")
    if _OWN_RULES.get(architecture, rule) != rule:
        log.warning(
            f"Ollama 0.24 splits text for a {architecture} model by the rule `{_OWN_RULES[architecture]}`, "
            f"and not by this tokenizer's `{rule}`. So some words get other ids there than in lehr."
        )


def _template(vocabulary: Vocabulary) -> str | None:
    if not vocabulary.tokenizer.chat_template:
        return "{{ .Prompt }}"

    def render(messages: list[Message]) -> str | None:
        prompt = prompt_of(vocabulary.tokenizer, messages)
        return prompt.removeprefix(vocabulary.start) if prompt and vocabulary.adds_start else prompt

    if template := GoTemplate.derived(render):
        return template.text
    log.warning(
        "The chat template does more than put fixed texts around messages, so the Modelfile has no TEMPLATE. "
        "Ollama may take a similar one of its own, or none: see `ollama show --template`, and add one."
    )
    return None
