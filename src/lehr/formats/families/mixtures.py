"""What the families with experts share: which layers have them, their tensors' names and their balance."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lehr.config import ModelSpec
from lehr.errors import Refusal
from lehr.formats.families import llama
from lehr.formats.families.family import Config, ConfigKey, FamilyNaming, Keys, has_only_attention
from lehr.formats.families.patterns import layer_count, with_layer_keys
from lehr.formats.names import EACH_EXPERT, Renames
from lehr.spec.experts import SIZE_MULTIPLE, ExpertsSpec
from lehr.spec.parameters import Parameter, Parameters, within

# In config.json: lehr's keys of a model that is stored as a larger one, with zeros for what it lacks.
OWN_KEYS = "lehr_model"
LOSS_KEYS = ("output_router_logits", "router_aux_loss_coef")
_MIXTURE_KEYS = (
    *("experts", "active_experts", "expert_size", "shared_expert_size", "shared_expert_gate"),
    *("router", "router_norm", "router_scale", "balance", "balance_weight"),
)

# A stack in one tensor, with each expert's gate above its `up`.
STACKED: Renames = (
    (r"\.experts\.\*\.(gate|up)_proj\.weight", ".experts.gate_up_proj"),
    (r"\.experts\.\*\.down_proj\.weight", ".experts.down_proj"),
)


def naming(
    base: FamilyNaming = llama.NAMING,
    *,
    router: str = "gate",
    shared: str = "shared_expert",
    bias: str = "gate.e_score_correction_bias",
) -> FamilyNaming:
    """`base` has the names of all but the mixture's tensors. These end with the names that are given."""
    renames = (
        (r"\.ffn\.router\.", f".mlp.{router}."),
        (r"\.ffn\.balance_bias", f".mlp.{bias}"),
        (r"\.ffn\.experts\.(\w+)\.", rf".mlp.experts.{EACH_EXPERT}.\1_proj."),
        (r"\.ffn\.shared\.(\w+)\.", rf".mlp.{shared}.\1_proj."),
        (r"\.ffn\.shared_gate\.", ".mlp.shared_expert_gate."),
    )
    return replace(base, renames=(*renames, *base.renames), variants=(STACKED,))


def module_order(*modules: str) -> tuple[str, ...]:
    """A Llama's, with those of a mixture that come before the rest of it."""
    return ("self_attn", *modules, *llama.NAMING.module_order[1:])


def padded_shared(spec: ModelSpec, size_of: Callable[[ExpertsSpec], int]) -> Parameters:
    """Shared experts of the size that the family stores, even if that is 0."""
    parameters: Parameters = {}
    for layer, mixture in spec.mixtures.items():
        size = size_of(mixture)
        if size != mixture.shared_size or not size:
            matrices = {
                "gate.weight": Parameter((size, spec.hidden_size), "hidden"),
                "up.weight": Parameter((size, spec.hidden_size), "hidden"),
                "down.weight": Parameter((spec.hidden_size, size), "hidden"),
            }
            parameters |= within(f"blocks.{layer}.ffn.shared", matrices)
    return parameters


def can_describe(spec: ModelSpec) -> bool:
    return bool(spec.mixtures) and has_only_attention(spec)


def first_mixture(spec: ModelSpec) -> ExpertsSpec:
    return next(iter(spec.mixtures.values()))


def size_keys(experts: str, expert_size: int, active: int, ffn_size: int) -> dict[str, ConfigKey]:
    """With the family's defaults. The number of experts has two names, so `expert_count` reads it."""
    return {
        "experts": ConfigKey(experts, None),
        "active_experts": ConfigKey("num_experts_per_tok", active),
        "expert_size": ConfigKey("moe_intermediate_size", expert_size),
        "ffn_size": ConfigKey("intermediate_size", ffn_size),
    }


def expert_count(config: Config, name: str, default: int) -> Any:
    """transformers reads `num_local_experts` too, and writes either."""
    counts = [config[key] for key in (name, "num_local_experts") if config.get(key) is not None]
    if counts[1:] and counts[0] != counts[1]:
        raise Refusal(f"`{name}` and `num_local_experts` differ. Remove the wrong one.")
    return counts[0] if counts else default


def every_layer(config: Config) -> range:
    return range(layer_count(config, "num_hidden_layers"))


def all_sparse(config: Config) -> list[bool]:
    return [True for _ in every_layer(config)]


def with_mixtures(keys: Keys, sparse: Sequence[bool]) -> Keys:
    """`sparse` has one for each layer. The keys move into the layers, as one that none reads is refused."""
    mixture = {"router_norm": True}  # in a family without a key for it
    mixture |= {key: keys[key] for key in _MIXTURE_KEYS if key in keys}
    if not mixture.get("shared_expert_size"):
        mixture.pop("shared_expert_gate", None)
    dense = {"ffn_size": keys.get("ffn_size")}
    layers = [mixture if is_sparse else dense for is_sparse in sparse]
    return with_layer_keys({"pattern": [{} for _ in sparse]} | keys, layers, (*_MIXTURE_KEYS, "ffn_size"))


def write_ffn_size(spec: ModelSpec, config: Config) -> Config:
    """Without a dense layer it is idle, and that of one with the same arithmetic."""
    if len(spec.mixtures) < spec.layers:
        return config
    mixture = first_mixture(spec)
    return config | {"intermediate_size": mixture.active * mixture.size + mixture.shared_size}


def implementation_for(spec: ModelSpec) -> Config:
    """By default transformers 5 multiplies the experts in groups, which fails at other sizes."""
    is_odd = any(
        size % SIZE_MULTIPLE for each in spec.mixtures.values() for size in (each.size, spec.hidden_size)
    )
    return {"experts_implementation": "eager"} if is_odd else {}


# lehr's loss is a sum over the layers, with shares of the load that sum to 1. transformers' pools the layers,
# and its shares sum to the number of active experts.


def write_loss(spec: ModelSpec, config: Config) -> Config:
    """transformers adds the loss only once `output_router_logits` is set."""
    mixture = first_mixture(spec)
    weight = sum(layer.balance_weight for layer in spec.mixtures.values()) / mixture.active
    return config | {"router_aux_loss_coef": _rounded(weight), "output_router_logits": False}


def with_loss(config: Config, keys: Keys, sparse: Sequence[bool], usual: float = 0.001) -> Keys:
    """`with_mixtures`, for those that are scored by softmax and balanced by the auxiliary loss."""
    coefficient = config.get("router_aux_loss_coef", usual)
    if type(coefficient) not in (int, float) or type(keys["active_experts"]) is not int:
        raise Refusal("`router_aux_loss_coef` or `num_experts_per_tok` is not a number. Restore the file.")
    weight = _rounded(coefficient * keys["active_experts"] / max(1, sum(sparse)))
    return with_mixtures(keys | {"router": "softmax", "balance": "loss", "balance_weight": weight}, sparse)


def _rounded(value: float) -> float:
    """So that a round trip gives the digits that it began with."""
    return float(f"{value:.12g}")


def write_layer_types(spec: ModelSpec) -> Config:
    return {
        "mlp_layer_types": ["sparse" if layer in spec.mixtures else "dense" for layer in range(spec.layers)]
    }


def read_layer_types(config: Config) -> list[bool]:
    """Whether each layer is sparse. By default all but the first are."""
    usual = ["sparse" if layer else "dense" for layer in every_layer(config)]
    types = config.get("mlp_layer_types") or usual
    has_one_each = isinstance(types, list) and len(types) == len(usual)
    if not has_one_each or any(kind not in ("dense", "sparse") for kind in types):
        raise Refusal("`mlp_layer_types` must have dense or sparse for each layer.")
    return [kind == "sparse" for kind in types]


def own_keys_in(config: Config, allowed: Sequence[str]) -> Mapping[str, Any]:
    keys = config.get(OWN_KEYS) or {}
    if not isinstance(keys, dict) or not keys.keys() <= set(allowed):
        raise Refusal(f"`{OWN_KEYS}` is not as lehr wrote it. Remove it.")
    return keys
