"""OLMoE: small experts in every layer, and norms across all heads of the queries and of the keys."""

from dataclasses import replace

from lehr.formats.families import mixtral, mixtures, olmo2
from lehr.formats.families.family import Config, ConfigKey, Family, Keys


def _read(config: Config, keys: Keys) -> Keys:
    keys["experts"] = mixtures.expert_count(config, "num_experts", 64)
    return mixtures.with_loss(config, keys, mixtures.all_sparse(config), usual=0.01)


FAMILY = Family(
    model_type="olmoe",
    architecture="OlmoeForCausalLM",
    keys={
        **{key: value for key, value in mixtral.KEYS.items() if key != "head_dim"},
        "experts": ConfigKey("num_experts", None),
        "active_experts": ConfigKey("num_experts_per_tok", 8),
        "router_norm": ConfigKey("norm_topk_prob", False),
        "norm_eps": ConfigKey("rms_norm_eps", 1e-5),
        "attention_bias": ConfigKey("attention_bias", False),
    },
    implied=olmo2.QK_NORM,
    fixed={"clip_qkv": None},
    # Its norms take the heads to divide the width, so the tensors' shapes show any other `head_dim`.
    other_keys=("num_local_experts", "head_dim", *mixtures.LOSS_KEYS),
    naming=replace(mixtures.naming(), module_order=mixtures.module_order("mlp.gate.")),
    can_describe=mixtures.can_describe,
    write_rest=mixtures.write_loss,
    read_rest=_read,
)
