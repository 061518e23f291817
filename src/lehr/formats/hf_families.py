"""The architectures of transformers that lehr's model can be: their config keys, and their tensors' names."""

from dataclasses import dataclass, field
from typing import Any

from lehr.formats.names import MAMBA, Renames

Keys = dict[str, tuple[str, Any]]  # lehr's key → theirs, and its default; ... for one that must be there


@dataclass(frozen=True)
class Family:
    architecture: str
    keys: Keys
    renames: dict[str, Renames]
    implied: dict[str, Any] = field(default_factory=dict)  # what it always has, in lehr's keys
    fixed: dict[str, Any] = field(default_factory=dict)  # its settings that lehr has in one form only
    transposed: str = ""  # a pattern of the matrices that it stores as [inputs, outputs]
    # A layer's parameters in the order in which its modules hold them, which numbers an optimizer's state.
    order: tuple[str, ...] = ("self_attn", "mlp", "input_layernorm", "post_attention_layernorm")


_SIZES: Keys = {
    "vocab_size": ("vocab_size", ...),
    "hidden_size": ("hidden_size", ...),
    "layers": ("num_hidden_layers", ...),
}
_DENSE: Keys = _SIZES | {
    "heads": ("num_attention_heads", ...),
    "kv_heads": ("num_key_value_heads", None),
    "ffn_size": ("intermediate_size", ...),
    "activation": ("hidden_act", "silu"),
    "tie_embeddings": ("tie_word_embeddings", False),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "attention_dropout": ("attention_dropout", 0.0),
}
_ROTARY: Keys = _DENSE | {"head_dim": ("head_dim", None), "rope_base": ("rope_theta", None)}

_ATTENTION: Renames = (
    (r"\.mixer\.([qk]_norm)\.", r".self_attn.\1."),
    (r"\.mixer\.([qkvo])(ut)?\.", r".self_attn.\1_proj."),
)
_MAMBA: Renames = (*MAMBA, (r"\.a_log", ".A_log"), (r"\.skip", ".D"))
_STACK: Renames = (
    (r"^embedding\.", "model.embed_tokens."),
    (r"^norm\.", "model.norm."),
    (r"^head\.", "lm_head."),
    (r"^blocks\.", "model.layers."),
    (r"\.mixer_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.ffn\.(\w+)\.", r".mlp.\1_proj."),
)
_LLAMA = {"attention": _ATTENTION, "": _STACK}
_DELTANET: Renames = (
    (r"\.mixer\.[qkv]\.", ".mixer.in_proj_qkv."),
    (r"\.mixer\.([zb])\.", r".mixer.in_proj_\1."),
    (r"\.mixer\.dt_in\.", ".mixer.in_proj_a."),
    (r"\.[qkv]_conv", ".conv1d.weight"),
    (r"\.a_log", ".A_log"),
    (r"\.out_norm\.", ".norm."),
    (r"\.out\.", ".out_proj."),
    (r"\.mixer\.", ".linear_attn."),
)
_MAMBA_ORDER = ("A_log", ".D", "conv1d", "in_proj", "x_proj", "dt_proj.weight", "dt_proj.bias", "out_proj")
_DELTANET_ORDER = ("dt_bias", "A_log", "conv1d", ".norm", "out_proj", "_qkv", "proj_z", "proj_b", "proj_a")

QWEN3_5 = "qwen3_5_text"
DELTANET_KEYS: Keys = {
    "key_heads": ("linear_num_key_heads", 16),
    "value_heads": ("linear_num_value_heads", 32),
    "key_dim": ("linear_key_head_dim", 128),
    "value_dim": ("linear_value_head_dim", 128),
    "conv_size": ("linear_conv_kernel_dim", 4),
}
LAYER_TYPES = {"attention": "full_attention", "deltanet": "linear_attention"}

FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        _ROTARY | {"attention_bias": ("attention_bias", False), "ffn_bias": ("mlp_bias", False)},
        _LLAMA,
    ),
    "mistral": Family("MistralForCausalLM", _ROTARY | {"window": ("sliding_window", 4096)}, _LLAMA),
    "qwen2": Family(
        "Qwen2ForCausalLM", _ROTARY, _LLAMA, {"attention_bias": True, "attention_out_bias": False}
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _ROTARY | {"head_dim": ("head_dim", 128), "attention_bias": ("attention_bias", False)},
        _LLAMA,
        {"qk_norm": True},
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        {
            "vocab_size": ("vocab_size", 50_257),
            "hidden_size": ("n_embd", 768),
            "layers": ("n_layer", 12),
            "heads": ("n_head", 12),
            "ffn_size": ("n_inner", None),
            "position_table": ("n_positions", 1024),
            "activation": ("activation_function", "gelu_new"),
            "tie_embeddings": ("tie_word_embeddings", True),
            "norm_eps": ("layer_norm_epsilon", 1e-5),
            "embedding_dropout": ("embd_pdrop", 0.1),
            "attention_dropout": ("attn_pdrop", 0.1),
            "dropout": ("resid_pdrop", 0.1),
        },
        {
            "": (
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
            )
        },
        {"norm": "layer", "positions": "none", "gated": False, "attention_bias": True, "ffn_bias": True},
        {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
        r"\.c_\w+\.weight",
        ("ln_1", "attn.", "ln_2", "mlp"),
    ),
    "mamba": Family(
        "MambaForCausalLM",
        _SIZES
        | {
            "tie_embeddings": ("tie_word_embeddings", True),
            "norm_eps": ("layer_norm_epsilon", 1e-5),
            "state_size": ("state_size", None),
            "conv_size": ("conv_kernel", None),
            "expand": ("expand", None),
            "dt_rank": ("time_step_rank", None),
        },
        {
            "mamba": _MAMBA,
            "": (
                (r"^embedding\.", "backbone.embeddings."),
                (r"^norm\.", "backbone.norm_f."),
                (r"^head\.", "lm_head."),
                (r"^blocks\.", "backbone.layers."),
                ("mixer_norm", "norm"),
            ),
        },
        {"mixer": "mamba", "ffn_size": 0},
        {"hidden_act": "silu", "use_bias": False, "use_conv_bias": True},
        order=(".norm", *_MAMBA_ORDER),
    ),
    "jamba": Family(
        "JambaForCausalLM",
        _DENSE
        | {
            "state_size": ("mamba_d_state", None),
            "conv_size": ("mamba_d_conv", None),
            "expand": ("mamba_expand", None),
            "dt_rank": ("mamba_dt_rank", None),
        },
        {
            "attention": _ATTENTION,
            "mamba": (
                *_MAMBA,
                (r"\.mixer\.(dt|b|c)(_in)?_norm", r".mixer.\1_layernorm"),
                (r"\.mixer\.", ".mamba."),
            ),
            "": (
                *_STACK,
                (r"^model\.norm\.", "model.final_layernorm."),
                ("post_attention_", "pre_ff_"),
                (r"\.mlp\.", ".feed_forward."),
            ),
        },
        {"mamba_norms": True, "positions": "none"},
        {"hidden_act": "silu", "num_experts": 1, "mamba_proj_bias": False, "mamba_conv_bias": True},
        order=("self_attn", *_MAMBA_ORDER, "mamba.", "feed_forward", "input_layernorm", "pre_ff"),
    ),
    QWEN3_5: Family(
        "Qwen3_5ForCausalLM",
        _ROTARY
        | DELTANET_KEYS
        | {"head_dim": ("head_dim", 256), "attention_bias": ("attention_bias", False)}
        | {"kv_heads": ("num_key_value_heads", 4), "rope_share": ("partial_rotary_factor", 0.25)},
        {"attention": ((r"\.mixer\.gate\.", ".mixer.q."), *_ATTENTION), "deltanet": _DELTANET, "": _STACK},
        {"qk_norm": True, "attention_gate": True, "norm": "rms_offset"},
        {"hidden_act": "silu", "attn_output_gate": True},
        order=(*_DELTANET_ORDER, *Family.order),
    ),
}
