"""Initial weights. Each depends on the seed and its own name alone, never on the device or on order."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from lehr.config.sharding import Shard
from lehr.config.start import Init
from lehr.model.seeding import seed_of
from lehr.model.transformer import Transformer
from lehr.spec.parameters import ONES, OWN, Parameter, Parameters, Start

TIME_STEPS = (1e-3, 1e-1)  # of the recurrent mixers, as published
DECAY_RATES = (1.0, 16.0)  # DeltaNet's

USUAL = Init()


def initial_weights(
    parameters: Parameters, seed: int, init: Init = USUAL, shards: Mapping[str, Shard] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """One at a time, so that a rank keeps only its `shards`. Of a stack it draws only its own experts.

    Those that a module's own constructor has filled are left out.
    """
    for name, parameter in parameters.items():
        if parameter.start == OWN:
            continue
        start = _start_of(parameter, init)
        shard = (shards or {}).get(name, ())
        if start.kind == "constant":  # of which no more than the shard need be made
            yield name, torch.tensor(float(start.scale)).expand(parameter.shape)[shard].clone()
        elif parameter.is_stack:
            yield name, _draw_experts(start, parameter.shape, f"{seed}/{name}", shard or (slice(None),))
        else:
            yield name, _draw(start, parameter.shape, f"{seed}/{name}")[shard]


def initialise(model: Transformer, seed: int) -> None:
    weights = model.state_dict()
    for name, value in initial_weights(model.spec.parameters(), seed):
        weights[name].copy_(value)


def is_random(parameter: Parameter, init: Init) -> bool:
    return parameter.start != OWN and _start_of(parameter, init).kind != "constant"


def _start_of(parameter: Parameter, init: Init) -> Start:
    """The run file's `init` takes the place of lehr's own scheme for matrices and tables."""
    if not init.std:
        return parameter.start
    if parameter.is_output:
        return Start("normal", init.output_std or init.std)
    if parameter.role in ("hidden", "embedding", "head", "router"):
        return Start("normal", init.std)
    return ONES if parameter.start.kind == "signs" else parameter.start


def _draw_experts(start: Start, shape: tuple[int, ...], seed: str, shard: Shard) -> Tensor:
    experts = range(shape[0])[shard[0]]
    stack = torch.empty(len(experts), *shape[1:])
    for matrix, expert in zip(stack, experts, strict=True):
        matrix.copy_(_draw(start, shape[1:], f"{seed}/{expert}"))
    return stack[:, *shard[1:]]


def _draw(start: Start, shape: tuple[int, ...], seed: str) -> Tensor:
    generator = torch.Generator().manual_seed(seed_of(seed))

    def uniform(low: float, high: float) -> Tensor:
        return torch.empty(shape).uniform_(low, high, generator=generator)

    match start.kind:
        case "signs":
            return torch.where(torch.arange(shape[0]) % 2 == 0, -1.0, 1.0)
        case "normal":
            return torch.randn(shape, generator=generator).mul_(start.scale)
        case "uniform":
            return uniform(-start.scale, start.scale)
        case "log_count":
            return torch.arange(1.0, shape[1] + 1).log().expand(shape)
        case "decay_rate":
            return uniform(*DECAY_RATES).log()
        case "time_step":
            time_step = uniform(*map(math.log, TIME_STEPS)).exp()
            return time_step.expm1().log()  # the inverse of softplus
    raise ValueError(f"nothing is drawn for a start of the kind {start.kind}")
