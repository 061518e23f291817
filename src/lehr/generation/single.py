"""One text, a token at a time from the model's own cache, with draws from a seeded generator."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from lehr.data.tokenizer import Tokenizer
from lehr.generation.sampling import NotFinite, Sampling, most_tokens
from lehr.model.network import Network


def pick(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if not logits.max().isfinite():
        raise NotFinite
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
    for _ in range(most_tokens(model.spec, len(prompt), sampling)):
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
    return decoded_in_pieces(tokenizer, start, generate_ids(model, tokenizer, start, sampling))


def decoded_in_pieces(tokenizer: Tokenizer, start: list[int], ids: Iterable[int]) -> Iterator[str]:
    """Each piece is decoded behind the one before, which decides its spacing and holds whole characters."""
    context = start
    pending: list[int] = []

    def piece() -> str:
        before = tokenizer.decode(context)
        text = tokenizer.decode(context + pending)
        # With byte fallback, a broken character spoils all the bytes around it, the context's too.
        return text[len(before) :] if text.startswith(before) else tokenizer.decode(pending)

    for token in ids:
        pending.append(token)
        if not (text := piece()).endswith("\ufffd"):
            yield text
            context = pending
            pending = []
    yield piece()
