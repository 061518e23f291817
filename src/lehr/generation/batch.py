"""Many answers at once."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch

from lehr.generation.keyed import answer_key, draw
from lehr.generation.sampling import NotFinite, Sampling, most_tokens
from lehr.model.network import Network


@dataclass
class Answer:
    """The last two have a value for each id, of the logits over the temperature (1 where that is 0)."""

    ids: list[int] = field(default_factory=list)  # with the stop token
    stopped: bool = False  # else it was cut off
    log_probabilities: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)


@torch.no_grad()
def generate_batch(
    model: Network,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    *,
    group: int = 1,
    keys: Sequence[int] | None = None,
    stop_ids: Collection[int],
    vocab_size: int,
    max_length: int | None = None,
) -> list[list[Answer]]:
    """`group` answers to each prompt. `keys` seed the prompts' draws, and are their places unless given.

    No token from `vocab_size` on is drawn. `max_length` bounds a prompt together with its answer.
    """
    answers = [[Answer() for _ in range(group)] for _ in prompts]
    for prompt, key, own in zip(prompts, range(len(prompts)) if keys is None else keys, answers, strict=True):
        limit = most_tokens(model.spec, len(prompt), sampling)
        limit = min(limit, max_length - len(prompt)) if max_length else limit
        row_keys = [answer_key(sampling.seed, key, sample) for sample in range(group)]
        cache = model.new_cache()
        ids = torch.tensor([list(prompt)] * group, device=model.device)
        for place in range(limit):
            logits = model.logits(model(ids, cache=cache)[:, -1])[:, :vocab_size]
            drawn = draw(logits, sampling, row_keys, [place] * group)
            for answer, token, log_probability, entropy in zip(
                own, *(x.tolist() for x in drawn), strict=True
            ):
                if answer.stopped:
                    continue
                if math.isnan(log_probability):
                    raise NotFinite
                answer.ids.append(token)
                answer.log_probabilities.append(log_probability)
                answer.entropies.append(entropy)
                answer.stopped = token in stop_ids
            if all(answer.stopped for answer in own):
                break
            ids = drawn.tokens[:, None]
    return answers
