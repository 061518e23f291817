"""Sampling, one token at a time from a cache."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.model.network import Network

DECODING_CONTEXT = 4  # prompt tokens that decide how the first new ones are spaced


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 200
    temperature: float = 0.8  # 0 always takes the likeliest token
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0


def pick(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    scaled = (logits.cpu().double() - logits.max().item()) / sampling.temperature
    values, ids = scaled.topk(min(sampling.top_k or len(scaled), len(scaled)))
    probabilities = values.softmax(0)
    # The smallest set of likeliest tokens whose probability reaches top_p.
    kept = 1 + int((probabilities.cumsum(0) < sampling.top_p).sum())
    return int(ids[torch.multinomial(probabilities[:kept], 1, generator=generator)])


def generate_ids(
    model: Network, tokenizer: Tokenizer, prompt: list[int], sampling: Sampling
) -> Iterator[int]:
    """Ends before a stop token, or with the last of a model's learned positions."""
    generator = torch.Generator().manual_seed(sampling.seed)
    cache = model.new_cache()
    positions = model.spec.position_table or len(prompt) + sampling.max_tokens
    if len(prompt) > positions:
        raise Refusal(
            f"The prompt has {len(prompt):,} tokens, and the model {positions:,} positions. Shorten it."
        )
    for _ in range(min(sampling.max_tokens, positions - len(prompt) + 1)):
        with torch.no_grad():
            hidden = model(torch.tensor([prompt], device=model.device), cache=cache)
            logits = model.logits(hidden[0, -1])[: tokenizer.size]  # spare rows of the table have no text
        token = pick(logits, sampling, generator)
        if token in tokenizer.stop_ids:
            return
        yield token
        prompt = [token]


def prompt_ids(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """An empty prompt is the start of a document."""
    return tokenizer.leading_ids + tokenizer.encode(prompt) or [tokenizer.eos_id]


def generate(model: Network, tokenizer: Tokenizer, prompt: str, sampling: Sampling) -> Iterator[str]:
    """The continuation in pieces, each as soon as its characters are whole."""
    return continuation(model, tokenizer, prompt_ids(tokenizer, prompt), sampling)


def continuation(model: Network, tokenizer: Tokenizer, start: list[int], sampling: Sampling) -> Iterator[str]:
    ids = start[-DECODING_CONTEXT:]
    text = tokenizer.decode(ids)
    shown = len(text)
    for token in generate_ids(model, tokenizer, start, sampling):
        ids.append(token)
        text = tokenizer.decode(ids)
        if not text.endswith("\ufffd"):
            yield text[shown:]
            shown = len(text)
    yield text[shown:]
