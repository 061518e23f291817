"""Many answers at once."""

import logging
from collections.abc import Callable, Collection, Sequence
from functools import cache

import torch

from lehr.generation.answers import Answer, Request, Row, Writer
from lehr.generation.in_step import decode_in_step
from lehr.generation.keyed import answer_key
from lehr.generation.pooled import decode_from_pool
from lehr.generation.sampling import Sampling, most_tokens
from lehr.kernels.decoding import UNIT
from lehr.kernels.native import library
from lehr.kernels.trials import first_line
from lehr.model.layers import in_product_type
from lehr.model.network import Network
from lehr.model.transformer import Transformer
from lehr.spec.decoding import DecodingRoom, has_pool

log = logging.getLogger(__name__)

NATIVE_FROM_PARAMETERS = 2_000_000  # a smaller model is not worth the wait for a compiler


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
    is_finished: Callable[[list[int]], bool] | None = None,
) -> list[list[Answer]]:
    """`group` answers to each prompt, in autocast's type if that is on.

    `keys` seed the prompts' draws, and are their places unless given. No token from `vocab_size` on is drawn.
    `max_length` bounds a prompt together with its answer. `is_finished` may stop an answer by its ids.
    """
    requests = []
    for prompt, key in zip(prompts, range(len(prompts)) if keys is None else keys, strict=True):
        if not len(prompt):
            raise ValueError("a prompt needs at least one token")
        limit = most_tokens(model.spec, len(prompt), sampling)
        limit = min(limit, max_length - len(prompt)) if max_length else limit
        rows = [Row(Answer(), answer_key(sampling.seed, key, sample), limit) for sample in range(group)]
        requests.append(Request([int(token) for token in prompt], rows))

    dtype = in_product_type(torch.empty(0, device=model.device)).dtype
    room = DecodingRoom.of(model.spec, dtype.itemsize)
    writer = Writer(sampling, frozenset(stop_ids), vocab_size, is_finished)
    if wanted := [request for request in requests if request.rows and request.rows[0].limit > 0]:
        with library.using(_is_native(model, dtype)):
            if isinstance(model, Transformer) and has_pool(model.spec):
                decode_from_pool(model, wanted, writer, room, dtype)
            else:
                decode_in_step(model, wanted, writer, room)
    return [[row.answer for row in request.rows] for request in requests]


def _is_native(model: Network, dtype: torch.dtype) -> bool:
    """As the model's run has it, if that has chosen."""
    if model.device.type != "cpu" or dtype == torch.float16:
        return False
    if model.kernels.cpu:
        return model.kernels.cpu == "native"
    return library.IS_SUPPORTED and model.spec.parameter_count >= NATIVE_FROM_PARAMETERS and _builds(dtype)


@cache
def _builds(dtype: torch.dtype) -> bool:
    try:
        library.load(dtype, UNIT)
    except OSError as error:
        reason = first_line(error)
        log.warning(
            f"The native CPU kernels need g++ and do not work here, so generation is slower ({reason})"
        )
        return False
    return True
