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
    other_prefix=Prefix(usual="transformer.", stored="", signs=("wte.", "h.")),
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


def _read_ffn_size(config: Config, keys: Keys) -> Keys:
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
    naming=_NAMING,
    can_describe=_can_describe,
    write_rest=_write_activation,
    read_rest=_read_ffn_size,
)
