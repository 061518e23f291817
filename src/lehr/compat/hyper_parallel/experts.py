"""The mixtures of experts in hyper_parallel's GLM-5 and Qwen3.5-MoE. It balances neither."""

from typing import Any

from lehr.compat.translation import Section, choice, count, flag, natural, positive

KEYS = ("num_experts*", "moe_*", "n_shared_experts", "routed_scaling_factor", "n_group", "*topk*")
# By lehr's key: theirs.
SIZE_KEYS = {
    "experts": "num_experts",
    "active_experts": "num_experts_per_tok",
    "expert_size": "moe_intermediate_size",
}
SOFTMAX = {"router": "softmax", "router_norm": True, "balance_weight": 0.0}
_OF_SIGMOID = ("n_shared_experts", "routed_scaling_factor", "n_group", "topk_group", "norm_topk_prob")


def glm5_experts(overrides: Section, layers: int) -> dict[str, Any]:
    """lehr's keys, of which there are none if every layer is dense."""
    dense_layers = overrides.get("num_dense_layers", natural, 3)
    usual = ["dense" if layer < dense_layers else "moe" for layer in range(layers)]
    kinds = overrides.each("layer_types", choice("dense", "moe")) or usual
    if "moe" not in kinds:
        overrides.ignore(*KEYS)
        return {}
    if len(kinds) != layers:
        raise overrides.refusal(
            "layer_types", f"has {len(kinds)} entries for {layers} layers. Give each one."
        )
    usual_sizes = {"experts": 256, "active_experts": 8, "expert_size": 1024}
    keys = {ours: overrides.get(theirs, count, usual_sizes[ours]) for ours, theirs in SIZE_KEYS.items()}
    if "dense" in kinds:
        keys["pattern"] = [{"experts": 0} if kind == "dense" else {} for kind in kinds]
    if overrides.get("moe_router_type", choice("softmax", "glm_moe_dsa"), "softmax") == "softmax":
        overrides.ignore(*_OF_SIGMOID)
        return keys | SOFTMAX
    groups = overrides.get("n_group", count, 1)
    if overrides.get("topk_group", count, 1) < groups:
        raise overrides.refusal(
            "n_group", "lehr's router does not choose among groups of experts. Set it to 1."
        )
    return keys | {
        "shared_expert_size": overrides.get("n_shared_experts", natural, 0) * keys["expert_size"],
        "router_norm": overrides.get("norm_topk_prob", flag, True),
        "router_scale": overrides.get("routed_scaling_factor", positive, 1.0),
        "balance_rate": 0.0,
    }
