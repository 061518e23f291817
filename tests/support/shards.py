"""What holds for the shards of any layout."""

import torch

from lehr.config.sharding import Sharding


def assert_shards_cover_once(mesh, spec):
    sharding = Sharding(mesh, spec, spec.parameters(), 16)
    for name, parameter in spec.parameters().items():
        covered = torch.zeros(parameter.shape)
        for rank in sharding.holders(name):
            covered[sharding.shard(name, rank)] += 1
        assert covered.eq(1).all(), (mesh, name)
