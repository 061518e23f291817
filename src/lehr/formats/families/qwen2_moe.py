"""Qwen2-MoE: a Qwen2 with mixtures in any of its layers, each with a shared expert behind a gate."""

from dataclasses import replace

from lehr.config import ModelSpec
from lehr.errors import Refusal
from lehr.formats.families import llama, mixtures, qwen2
from lehr.formats.families.family import Config, ConfigKey, Family, FamilyNaming, Keys
from lehr.formats.families.patterns import FULL, SLIDING, layer_count, layer_types_in, with_windows
from lehr.spec.parameters import Parameter, Parameters

LAYER_KEYS = ("decoder_sparse_step", "mlp_only_layers")


def _padded(spec: ModelSpec) -> Parameters:
    """A model without a shared expert has one of size 0."""
    gates = {
        f"blocks.{layer}.ffn.shared_gate.weight": Parameter((1, spec.hidden_size), "router")
        for layer, mixture in spec.mixtures.items()
        if not mixture.shared_size
    }
    return mixtures.padded_shared(spec, lambda mixture: mixture.shared_size) | gates


def naming(base: FamilyNaming) -> FamilyNaming:
    before = base.module_order[: base.module_order.index("self_attn")]
    return replace(
        mixtures.naming(base),
        padded=_padded,
        derived=rf"{base.derived}|\.shared_expert_gate\.",  # before an expert of size 0, any gate will do
        module_order=(*before, *mixtures.module_order("mlp.gate.", ".experts.", ".shared_expert.")),
    )


def write_layers(spec: ModelSpec, config: Config) -> Config:
    dense = [layer for layer in range(spec.layers) if layer not in spec.mixtures]
    config = mixtures.write_loss(spec, mixtures.write_ffn_size(spec, config))
    return config | {"decoder_sparse_step": 1, "mlp_only_layers": dense}


def read_layers(config: Config, keys: Keys, usual_experts: int) -> Keys:
    experts = mixtures.expert_count(config, "num_experts", usual_experts)
    step = max(1, layer_count(config, "decoder_sparse_step", 1))
    dense = config.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise Refusal("`mlp_only_layers` is not a list of layers. Restore the file.")
    layers = mixtures.every_layer(config)
    sparse = [bool(experts) and layer not in dense and (layer + 1) % step == 0 for layer in layers]
    return mixtures.with_loss(config, keys | {"experts": experts}, sparse)


def _read_windows(config: Config, keys: Keys) -> Keys:
    """By default they are in other layers than Qwen2's."""
    if not config.get("use_sliding_window"):
        return qwen2.read_windows(config, keys)
    end = layer_count(config, "max_window_layers", 28)
    usual = [SLIDING if layer % 2 == 0 and layer < end else FULL for layer in mixtures.every_layer(config)]
    types = layer_types_in(config, usual, (FULL, SLIDING))
    return with_windows(keys, types, config.get("sliding_window", 4096))


FAMILY = Family(
    model_type="qwen2_moe",
    architecture="Qwen2MoeForCausalLM",
    keys={
        **llama.ROTARY_KEYS,
        **mixtures.size_keys("num_experts", expert_size=1408, active=4, ffn_size=5632),
        "shared_expert_size": ConfigKey("shared_expert_intermediate_size", 5632),
        "router_norm": ConfigKey("norm_topk_prob", False),
        "kv_heads": ConfigKey("num_key_value_heads", 16),
        "attention_bias": ConfigKey("qkv_bias", True),
    },
    implied={"attention_out_bias": False, "shared_expert_gate": True, "family": "qwen2_moe"},
    other_keys=(*LAYER_KEYS, *qwen2.WINDOW_KEYS, *mixtures.LOSS_KEYS, "attention_bias"),
    naming=naming(llama.NAMING),
    can_describe=mixtures.can_describe,
    write_rest=lambda spec, config: write_layers(spec, qwen2.write_windows(spec, config)),
    read_rest=lambda config, keys: read_layers(config, _read_windows(config, keys), usual_experts=60),
)
