"""What `lehr plan` says of a mixture of experts."""

import math

import pytest
import torch

from lehr.config.mesh import Mesh
from lehr.config.model import Model
from lehr.config.presets import MIXTURE_PRESETS
from lehr.config.sharding import Sharding, extent


def planned(space, *settings, devices=8, model="moe-7b"):
    hardware = "--devices", devices, "--device-type", "h100"
    return space.json("plan", "--model", model, *hardware, "optimizer=adamw", *settings)


@pytest.mark.parametrize(("name", "dense"), [("moe-20m", "5m"), ("moe-500m", "100m"), ("moe-7b", "1b")])
def test_a_preset_is_named_by_its_size_and_has_a_dense_ones_arithmetic(name, dense):
    spec = Model(name).spec()
    named = float(name[4:-1]) * {"m": 1e6, "b": 1e9}[name[-1]]
    routers = sum(part.size for part in spec.parameters().values() if part.role == "router")
    assert spec.parameter_count == pytest.approx(named, rel=0.1)
    assert spec.active_parameter_count - routers == Model(dense).spec().parameter_count
    assert spec.flops_per_token(64) - 6 * routers == Model(dense).spec().flops_per_token(64)


@pytest.mark.slow
def test_the_largest_preset_has_the_parameters_of_qwen3_30b():
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 48, "head_dim": 128}  # its other sizes are the defaults
    with torch.device("meta"):
        theirs = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes))
    assert Model("moe-30b").spec().parameter_count == theirs.num_parameters()


def test_a_plan_shows_total_and_active_parameters(space):
    space.write(model={"base": "1m", "experts": 8, "active_experts": 3, "expert_size": 16})
    plan = space.json("plan", "run.yaml")
    idle = 3 * (8 - 3) * 3 * 128 * 16  # layers, experts, matrices and their size
    assert plan["parameters"] - plan["active_parameters"] == idle
    shown = f"{plan['active_parameters']:,} active parameters: 3 of 8 with width 16"
    assert shown in space.lehr("plan", "run.yaml").out
    assert ", ".join(MIXTURE_PRESETS) in space.refusal("model=moe-21m")


@pytest.mark.parametrize(
    "axes",
    [
        {"replicate": 8, "shard": 1, "expert": 4},
        {"replicate": 2, "shard": 4, "expert": 2},
        {"shard": 2, "context": 2, "tensor": 2, "expert": 2},
    ],
)
def test_the_planned_state_is_what_a_rank_stores(space, axes):
    spec = Model("moe-7b").spec()
    sharding = Sharding(Mesh(**axes), spec, spec.parameters(), 4096)
    stored = sum(math.prod(extent(sharding.shard(name, 0))) for name in spec.parameters())
    memory = planned(space, f"parallel={axes}")["layout_estimates"]["memory_bytes"]
    assert memory["state"] == pytest.approx(12 * stored, rel=0.01)


def test_tokens_travel_in_place_of_the_experts_weights(space):
    def sent(expert):
        layout = f"parallel={{shard: 8, expert: {expert}}}"
        plan = planned(space, layout, "tokens_per_step=32768", "recompute=none")
        return plan["layout_estimates"]["sent_bytes_per_step"]

    apart = sent(8)
    copies = 4096 * 16 * 8  # a rank's tokens, the layers and the active experts
    assert apart["expert"] == copies * 2048 * 2 * 4 * 7 / 8  # in bf16, there and back in both passes
    gathered = sent(1)
    assert gathered["expert"] == 0 and gathered["shard"] > 10 * apart["shard"]


@pytest.mark.slow
def test_a_large_mixture_gets_expert_ranks_within_a_node(space):
    plan = planned(space, devices=64, model="moe-30b")
    assert 1 < plan["parallel"]["expert"] <= 8 and not plan["warnings"]
