"""A nanotron Qwen2's `moe_config`: softmax scores that are not normalised, and no balance."""

from lehr.compat.translation import Section, count, flag
from lehr.values import whole_number

_ALL_LAYERS = [-1]


def read_experts(config: Section, layers: int) -> set[int]:
    """Returns the layers that have them."""
    if config.raw("moe_config") is None:
        return set()
    mixture = config.section("moe_config")
    listed = _ALL_LAYERS
    if mixture.raw("layers") is not None:
        listed = mixture.each("layers", whole_number(-1, layers - 1))
    sparse = set(range(layers)) if listed == _ALL_LAYERS else set(listed) - {-1}
    if not sparse:
        raise mixture.refusal("layers", "names no layer. For a dense model, set `moe_config` to null.")
    mixture.copy("model.experts", "num_experts", count, 8)
    mixture.copy("model.active_experts", "top_k", count, 2)
    mixture.copy("model.expert_size", "moe_intermediate_size", count, 1408)
    shared_size = mixture.get("shared_expert_intermediate_size", count, 5632)
    if mixture.get("enable_shared_expert", flag):
        mixture.gives("model.shared_expert_size", "shared_expert_intermediate_size", shared_size)
        mixture.gives("model.shared_expert_gate", "enable_shared_expert", True)
    for key, value in {"router": "softmax", "router_norm": False, "balance_weight": 0.0}.items():
        mixture.gives(f"model.{key}", "", value)
    mixture.ignore("router_aux_loss_coef", "token_dispatcher_type")
    config.translation.note("As in nanotron, nothing balances the experts. `model.balance_weight` would.")
    return sparse
