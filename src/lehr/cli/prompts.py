"""`lehr generate --prompts`: a saved model answers all the prompts in a file."""

import logging
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from lehr.cli.talking import decoded
from lehr.config import run_from_mapping
from lehr.config.sources import Source
from lehr.data.prompt_files import Prompt, read_prompts
from lehr.data.prompts import Prompter, answer_text
from lehr.data.sandbox import TemplateError
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.generation import Answer, Sampling, decoded_in_pieces, generate_batch, prompt_ids
from lehr.generation.sampling import most_tokens
from lehr.hardware import Hardware
from lehr.model.network import DTYPES
from lehr.saved import SavedModel
from lehr.text import printable

log = logging.getLogger(__name__)

ANSWERS_AT_ONCE = 1024  # and then they are printed
SOURCE_KEYS = ("fields", "ignore_fields", "format", "encoding", "bad_records")


def answer_prompts(saved: SavedModel, hardware: Hardware, sampling: Sampling, arguments: Namespace) -> dict:
    prompts = read_prompts(_source(arguments))
    is_chat = arguments.chat or any(prompt.posed.is_chat for prompt in prompts)
    tokenizer = saved.tokenizer()
    if is_chat:
        prompter = _prompter(saved, arguments.chat)
        tokenizer = prompter.tokenizer
        ids = prompter.ids(
            [_rendered(prompter, prompt, decoded(arguments.system or "")) for prompt in prompts]
        )
    else:
        ids = [prompt_ids(tokenizer, prompt.posed.text) for prompt in prompts]
    _check_lengths(saved, prompts, ids, sampling)
    if arguments.group and arguments.group > 1 and not sampling.temperature:
        raise Refusal(
            "At --temperature 0 all answers to a prompt are the same. Raise it, or leave out --group."
        )
    if arguments.precision == "bf16" and not hardware.has_bf16:
        raise Refusal(f"{hardware.name} has no instructions for bf16. Leave out --precision.")

    results: list[dict[str, Any]] = []
    groups = _groups(saved, hardware, tokenizer, ids, sampling, arguments)
    for prompt, start, group in zip(prompts, ids, groups, strict=True):
        answers = [_described(tokenizer, start, answer, is_chat) for answer in group]
        results.append({"origin": prompt.origin, "prompt": prompt.posed.text, "answers": answers})
        if not arguments.json:
            lines = (f"→ {answer['text']}" for answer in answers)
            print(printable("\n".join([f"--- {prompt.origin}", prompt.posed.text, *lines])), flush=True)
    stops = [answer["stopped"] for result in results for answer in result["answers"]]
    if not all(stops):
        log.info(f"{stops.count(False):,} of {len(stops):,} answers were cut off. --max-tokens allows more.")
    return {"seed": sampling.seed, "chat_template": is_chat, "results": results}


def _source(arguments: Namespace) -> Source:
    for override in arguments.overrides:
        if override.replace("=", ".").partition(".")[0] not in SOURCE_KEYS:
            raise Refusal(f"`{override}` has no effect on prompts. Their keys are {', '.join(SOURCE_KEYS)}.")
    settings = {"sources": {"prompts": {"path": arguments.prompts, "kind": "tasks"}}}
    run = run_from_mapping(settings, *(f"sources.prompts.{override}" for override in arguments.overrides))
    return run.sources["prompts"]


def _prompter(saved: SavedModel, is_asked_for: bool) -> Prompter:
    prompter = Prompter(saved.tokenizer())
    if not prompter.has_template:
        way_out = "Leave out --chat" if is_asked_for else "Give it prompts that are plain text"
        raise Refusal(f"{saved.reference} has no chat template. {way_out}, or fine-tune it on chats.")
    return prompter


def _rendered(prompter: Prompter, prompt: Prompt, system: str) -> str:
    """A record's own system message wins."""
    chat = prompt.posed.prompt
    if system and chat.messages[0]["role"] != "system":
        chat = replace(chat, messages=[{"role": "system", "content": system}, *chat.messages])
    try:
        return prompter.text(replace(prompt.posed, prompt=chat))
    except TemplateError as error:
        raise Refusal(
            f"{prompt.origin}: the model's chat template does not take this prompt: {error}."
        ) from None


def _check_lengths(
    saved: SavedModel, prompts: list[Prompt], ids: list[list[int]], sampling: Sampling
) -> None:
    length, origin = max((len(own), prompt.origin) for prompt, own in zip(prompts, ids, strict=True))
    try:
        most_tokens(saved.spec, length, sampling)
    except Refusal as refusal:
        raise Refusal(f"{origin}: {refusal}") from None
    warn_beyond_context(saved, length + sampling.max_tokens)


def warn_beyond_context(saved: SavedModel, tokens: int) -> None:
    if tokens > saved.context_length:
        outcome = "it stops there" if saved.spec.position_table else "beyond, it gets worse"
        log.warning(f"The model was trained on {saved.context_length:,} tokens at a time; {outcome}.")


def _groups(
    saved: SavedModel,
    hardware: Hardware,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    sampling: Sampling,
    arguments: Namespace,
) -> Iterator[list[Answer]]:
    model = saved.load(hardware.device)
    group = arguments.group or 1
    dtype = None if arguments.precision in (None, "fp32") else DTYPES[arguments.precision]
    at_once = max(1, ANSWERS_AT_ONCE // group)
    for first in range(0, len(prompts), at_once):
        with torch.autocast(model.device.type, dtype, enabled=dtype is not None):
            groups = generate_batch(
                model,
                prompts[first : first + at_once],
                sampling,
                group=group,
                keys=range(len(prompts))[first : first + at_once],
                stop_ids=tokenizer.stop_ids,
                vocab_size=tokenizer.size,
            )
        yield from groups


def _described(tokenizer: Tokenizer, start: list[int], answer: Answer, is_chat: bool) -> dict[str, Any]:
    if is_chat:
        text = answer_text(tokenizer, answer.ids).lstrip(" ")  # "Assistant:" leaves its space to the model
    else:
        text = "".join(decoded_in_pieces(tokenizer, start, answer.ids[:-1] if answer.stopped else answer.ids))
    return {"text": text, "tokens": len(answer.ids), "stopped": answer.stopped}
