"""The arithmetic of expert parallelism. None of it needs a second process."""

import itertools
import math
import random

import pytest

from lehr.config.mesh import EXPERT_AXES, Mesh, Parallel, meshes
from lehr.config.model import Model
from lehr.config.schema import to_plain
from lehr.config.sharding import Sharding, extent, misfit
from tests.support.models import TINY, random_model
from tests.support.shards import assert_shards_cover_once


def test_the_holders_shards_cover_every_stack_once():
    rng = random.Random(0)
    for _ in range(25):
        experts = rng.choice([2, 3, 6, 8])
        sizes = {"hidden_size": 24, "heads": 12, "experts": experts, "expert_size": rng.choice([8, 16])}
        spec = random_model(**sizes).spec
        mesh = rng.choice(
            [mesh for mesh in meshes(rng.choice([6, 12, 20]), experts) if not misfit(mesh, spec)]
        )
        assert_shards_cover_once(mesh, spec)


def test_expert_ranks_differ_only_in_their_rows():
    mesh = Mesh(pipeline=2, replicate=3, shard=4, tensor=2, expert=6)
    assert mesh.count(*EXPERT_AXES) == mesh.size
    groups = mesh.groups("expert")
    assert sorted(itertools.chain(*groups)) == list(range(mesh.size))
    for group in groups:
        assert [mesh.index(rank, "expert") for rank in group] == list(range(6))
        assert len({mesh.index(rank, "pipeline", "context", "tensor") for rank in group}) == 1


@pytest.mark.parametrize(
    ("mesh", "whole_experts"),
    [
        (Mesh(shard=8), True),
        (Mesh(shard=64), False),
        (Mesh(shard=64, expert=8), False),
        (Mesh(replicate=4, tensor=2, expert=4), True),
        (Mesh(shard=4, tensor=4, expert=4), False),
    ],
)
def test_every_rank_stores_as_much_of_few_experts(mesh, whole_experts):
    spec = Model("1b", experts=8).spec()
    sharding = Sharding(mesh, spec, spec.parameters(), 16)
    name = "blocks.0.ffn.experts.down.weight"
    stack = sharding.parameters[name]
    (shape,) = {extent(sharding.shard(name, rank)) for rank in range(mesh.size)}
    assert math.prod(shape) == stack.size / mesh.size
    assert (shape[1:] == stack.shape[1:]) == whole_experts


@pytest.mark.parametrize(
    ("parallel", "devices", "expected"),
    [
        (Parallel(expert=4), 4, Mesh(shard=4, expert=4)),
        (Parallel(expert=2, tensor=2), 8, Mesh(shard=4, tensor=2, expert=2)),
        (Parallel(expert=2, replicate=2), 2, Mesh(replicate=2, expert=2)),
        (Parallel(expert=4, shard=2), 4, Mesh(replicate=2, shard=2, expert=4)),
        (Parallel(expert=4), 6, None),
    ],
)
def test_expert_ranks_take_no_further_devices(parallel, devices, expected):
    assert parallel.over(devices) == expected


def test_expert_ranks_give_way_as_far_as_they_must():
    parallel = Parallel(expert=4, adapt=True)
    assert [Mesh.of(parallel.adapted(devices)).expert for devices in (1, 3, 6)] == [1, 1, 2]


def test_a_layout_without_expert_ranks_is_stored_without_the_key():
    assert "expert" not in to_plain(Mesh(shard=2).written_into(None))


@pytest.mark.parametrize(
    ("experts", "parallel", "message"),
    [
        (0, "{expert: 2}", "parallel.expert: the model has no experts"),
        (6, "{expert: 4}", "parallel.expert: 4 devices do not divide the model's 6 experts"),
        (
            6,
            "{replicate: 2, shard: 2, expert: 3}",
            "parallel.expert: 3 devices do not divide the data-parallel",
        ),
        (8, "{expert: 8}", "takes a multiple of 8 devices, and this launch has 4"),
    ],
)
def test_expert_ranks_that_do_not_fit_are_refused(space, experts, parallel, message):
    space.write(model=TINY | {"experts": experts})
    refusal = space.lehr("plan", "run.yaml", "--devices", 4, f"parallel={parallel}", expect=2).err
    assert message in refusal and "a layout that works on 4" in refusal
