"""GLM-4.5's mixture: sigmoid scores with a balance bias, and shared experts, after some dense layers."""

from collections.abc import Callable
from dataclasses import replace

from lehr.config import ModelSpec
from lehr.errors import Refusal
from lehr.formats.families import llama, mixtures
from lehr.formats.families.family import Config, ConfigKey, Family, Keys
from lehr.formats.families.patterns import layer_count
from lehr.spec.experts import ExpertsSpec
from lehr.spec.parameters import Parameter, Parameters

ROUTER_KEYS = {
    "router_norm": ConfigKey("norm_topk_prob", True),
    "router_scale": ConfigKey("routed_scaling_factor", 1.0),
}
NO_GROUPS = {"n_group": 1, "topk_group": 1}
# Other runtimes read these.
SIGMOID_WITH_BIAS = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
DRAFT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers")


def whole_experts(mixture: ExpertsSpec) -> int:
    """The shared expert is stored as large as a whole number of routed ones."""
    return -(-mixture.shared_size // mixture.size) * mixture.size


def padded_bias(spec: ModelSpec) -> Parameters:
    """For the layers that are balanced by the loss."""
    return {
        f"blocks.{layer}.ffn.balance_bias": Parameter((mixture.experts,), "buffer", exact_type="float32")
        for layer, mixture in spec.mixtures.items()
        if mixture.balance != "bias"
    }


def write_own_keys(mixture: ExpertsSpec, stored_shared_size: int) -> Config:
    """Those that tell the model from the padded one."""
    keys: Keys = {}
    if mixture.shared_size != stored_shared_size:
        keys["shared_expert_size"] = mixture.shared_size
    if mixture.balance != "bias":
        keys["balance"] = mixture.balance
    return {mixtures.OWN_KEYS: keys} if keys else {}


def write_shared(spec: ModelSpec, name: str, size_of: Callable[[ExpertsSpec], int]) -> Config:
    mixture = mixtures.first_mixture(spec)
    return {name: size_of(mixture) // mixture.size} | write_own_keys(mixture, size_of(mixture))


def read_shared(config: Config, keys: Keys, name: str) -> Keys:
    count = config.get(name, 1)
    if type(count) is not int or type(keys["expert_size"]) is not int:
        raise Refusal(f"`{name}` or `moe_intermediate_size` is not a whole number. Restore the file.")
    own = mixtures.own_keys_in(config, ("shared_expert_size", "balance"))
    return keys | {"shared_expert_size": count * keys["expert_size"], **own}


def check_has_no_groups(config: Config) -> None:
    """A token that may use every group chooses among all experts."""
    groups = config.get("n_group", 1)
    if config.get("topk_group", 1) != groups:
        raise Refusal(
            f"lehr's router does not choose among groups of experts (`n_group: {groups}`). "
            "Choose a model without them."
        )


def can_describe(spec: ModelSpec) -> bool:
    """transformers scores a group by its two best experts."""
    return mixtures.can_describe(spec) and mixtures.first_mixture(spec).experts > 1


def _write(spec: ModelSpec, config: Config) -> Config:
    config = mixtures.write_ffn_size(spec, config) | write_shared(spec, "n_shared_experts", whole_experts)
    return config | NO_GROUPS | {"first_k_dense_replace": min(spec.mixtures), "num_nextn_predict_layers": 0}


def _read(config: Config, keys: Keys) -> Keys:
    check_has_no_groups(config)
    keys = read_shared(config, keys, "n_shared_experts")
    keys["experts"] = mixtures.expert_count(config, "n_routed_experts", 128)
    first_sparse = layer_count(config, "first_k_dense_replace", 1)
    return mixtures.with_mixtures(keys, [layer >= first_sparse for layer in mixtures.every_layer(config)])


FAMILY = Family(
    model_type="glm4_moe",
    architecture="Glm4MoeForCausalLM",
    keys={
        **llama.ROTARY_KEYS,
        **mixtures.size_keys("n_routed_experts", expert_size=1408, active=8, ffn_size=10_944),
        **ROUTER_KEYS,
        "kv_heads": ConfigKey("num_key_value_heads", 8),
        "norm_eps": ConfigKey("rms_norm_eps", 1e-5),
        "qk_norm": ConfigKey("use_qk_norm", False),
        "rope_share": ConfigKey("partial_rotary_factor", 0.5),
        "attention_bias": ConfigKey("attention_bias", False),
    },
    implied={"attention_out_bias": False},
    fixed=SIGMOID_WITH_BIAS,
    other_keys=(
        *("num_local_experts", "n_shared_experts", "first_k_dense_replace", mixtures.OWN_KEYS),
        *(*NO_GROUPS, *DRAFT_KEYS, *mixtures.LOSS_KEYS, "moe_router_dtype"),
    ),
    naming=replace(
        mixtures.naming(shared="shared_experts"),
        padded=lambda spec: mixtures.padded_shared(spec, whole_experts) | padded_bias(spec),
        module_order=mixtures.module_order(".experts.", "mlp.gate."),
    ),
    can_describe=can_describe,
    write_rest=_write,
    read_rest=_read,
)
