"""Where a rank's optimizer state lies in the whole.

It is sharded as its parameter is, but for the scales of 8-bit state. A cut through the columns may part a
block, so the ranks along it agree on the scales, and each has those of its rows' whole width.
"""

from collections.abc import Iterable, Mapping
from functools import partial

import torch.distributed as dist
from torch import Tensor

from lehr.config.sharding import Shard, Sharding
from lehr.distributed.axes import Groups
from lehr.optim.moments import SCALES, Place, Storage


def places(names: Iterable[str], sharding: Sharding, groups: Groups, storage: Storage) -> dict[str, Place]:
    """Every rank must name the same parameters, as process groups are made together."""
    found = {}
    for name in names:
        axes = _across_columns(name, sharding)
        share_maxima = None
        if storage.is_8bit and groups.mesh.count(*axes) > 1:
            share_maxima = partial(dist.all_reduce, op=dist.ReduceOp.MAX, group=groups(*axes))
        found[name] = Place(sharding.parameters[name].shape, sharding.shard(name, groups.rank), share_maxima)
    return found


def state_shards(state: Mapping[str, Tensor], of_weights: Mapping[str, Shard]) -> dict[str, Shard]:
    """Of all but single values."""
    shards = {}
    for key, tensor in state.items():
        if tensor.ndim:
            *rows, columns = of_weights[key.partition("/")[0]]
            shards[key] = (*rows, slice(0, tensor.shape[-1]) if _is_scales(key) else columns)
    return shards


def copied_along(key: str, sharding: Sharding) -> tuple[str, ...]:
    """The axes along which ranks hold the same shard of a weight, or of a tensor of its state."""
    name = key.partition("/")[0]
    return sharding.copied_along(name) + (_across_columns(name, sharding) if _is_scales(key) else ())


def _is_scales(key: str) -> bool:
    return key.partition("/")[2].endswith(SCALES)


def _across_columns(name: str, sharding: Sharding) -> tuple[str, ...]:
    parameter = sharding.parameters[name]
    last = len(parameter.shape) - 1
    if parameter.is_stack:
        return sharding.expert_sharding if sharding.shard_dim(name) == last else ()
    return ("tensor",) if sharding.tensor_dim(name) == last else ()
