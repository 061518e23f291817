"""GPT-2: learned positions, layer norms, biases everywhere, and matrices that are stored transposed."""

from lehr.config import ModelSpec
from lehr.formats.families.family import (
    Config,
    ConfigKey,
    Family,
    FamilyNaming,
    Keys,
    Prefix,
    has_only_attention,
)

# The names that other families use. In transformers they win over GPT-2's own.
_ALIASES = {
    "hidden_size": "hidden_size",
    "num_hidden_layers": "layers",
    "num_attention_heads": "heads",
    "max_position_embeddings": "position_table",
}
# transformers' tiny models for tests have these of BERT, and nothing reads them.
_BERT_KEYS = (
    "hidden_act",
    "intermediate_size",
    "type_vocab_size",
    "hidden_dropout_prob",
    "attention_probs_dropout_prob",
)

_NAMING = FamilyNaming(
    renames=(
        (r"^embedding\.", "transformer.wte."),
        (r"^position_table\.", "transformer.wpe."),
        (r"^norm\.", "transformer.ln_f."),
        (r"^head\.", "lm_head."),
        (r"^blocks\.", "transformer.h."),
        ("mixer_norm", "ln_1"),
        ("ffn_norm", "ln_2"),
        (r"mixer\.[qkv]\.", "attn.c_attn."),
        (r"mixer\.out", "attn.c_proj"),
        (r"ffn\.up", "mlp.c_fc"),
        (r"ffn\.down", "mlp.c_proj"),
    ),
    transposed=r"\.c_\w+\.weight",
    # The first GPT-2s were saved without their head's wrapper, and with their causal masks.
    other_prefixes=(Prefix(usual="transformer.", stored="", signs=("wte.", "h.")),),
    derived=r"\.attn\.(masked_)?bias$",
    module_order=("ln_1", "attn.", "ln_2", "mlp"),
    undecayed=r"bias|\.ln_",
)


def _can_describe(spec: ModelSpec) -> bool:
    return has_only_attention(spec) and spec.position_table > 0


def _write_activation(spec: ModelSpec, config: Config) -> Config:
    """The same function, under the name that the published models give it."""
    if config["activation_function"] == "gelu_pytorch_tanh":
        return config | {"activation_function": "gelu_new"}
    return config


def _read_sizes(config: Config, keys: Keys) -> Keys:
    keys = keys | {ours: config[alias] for alias, ours in _ALIASES.items() if config.get(alias) is not None}
    if keys["ffn_size"] or type(keys["hidden_size"]) is not int:
        return keys
    return keys | {"ffn_size": 4 * keys["hidden_size"]}


FAMILY = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    keys={
        "vocab_size": ConfigKey("vocab_size", 50_257),
        "hidden_size": ConfigKey("n_embd", 768),
        "layers": ConfigKey("n_layer", 12),
        "heads": ConfigKey("n_head", 12),
        "ffn_size": ConfigKey("n_inner", None),
        "position_table": ConfigKey("n_positions", 1024),
        "activation": ConfigKey("activation_function", "gelu_new"),
        "tie_embeddings": ConfigKey("tie_word_embeddings", True),
        "norm_eps": ConfigKey("layer_norm_epsilon", 1e-5),
        "embedding_dropout": ConfigKey("embd_pdrop", 0.1),
        "attention_dropout": ConfigKey("attn_pdrop", 0.1),
        "dropout": ConfigKey("resid_pdrop", 0.1),
    },
    implied={"norm": "layer", "positions": "none", "gated": False, "attention_bias": True, "ffn_bias": True},
    fixed={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    other_keys=(
        *(f"summary_{key}" for key in ("type", "use_proj", "activation", "proj_to_labels", "first_dropout")),
        *("n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn"),
        *_ALIASES,
        *_BERT_KEYS,
    ),
    naming=_NAMING,
    can_describe=_can_describe,
    write_rest=_write_activation,
    read_rest=_read_sizes,
)
