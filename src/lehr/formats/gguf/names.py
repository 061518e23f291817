"""llama.cpp's names for lehr's parameters. Those that get the same name are fused."""

from functools import partial

from lehr.formats.gguf.architectures import Architecture
from lehr.formats.gguf.padding import padded
from lehr.formats.names import Naming, Renames
from lehr.spec.model import ModelSpec
from lehr.spec.parameters import Parameters

_MIXERS: dict[str, Renames] = {
    "attention": (
        (r"mixer\.out\.", "attn_output."),
        (r"mixer\.gate\.", "attn_q."),
        (r"mixer\.", "attn_"),
    ),
    "mamba": (
        (r"mixer\.[xz]\.", "ssm_in."),
        (r"mixer\.(dt_in|b|c)\.", "ssm_x."),
        (r"mixer\.conv_", "ssm_conv1d."),
        (r"mixer\.dt_(out\.|(?=bias))", "ssm_dt."),
        (r"mixer\.dt_in_norm", "ssm_dt_norm"),
        (r"mixer\.a_log", "ssm_a"),
        (r"mixer\.skip", "ssm_d"),
        (r"mixer\.", "ssm_"),
    ),
    "deltanet": (
        (r"mixer\.[qkv]\.", "attn_qkv."),
        (r"mixer\.z\.", "attn_gate."),
        (r"mixer\.[qkv]_conv", "ssm_conv1d.weight"),
        (r"mixer\.dt_in\.", "ssm_alpha."),
        (r"mixer\.b\.", "ssm_beta."),
        (r"mixer\.dt_bias", "ssm_dt.bias"),
        (r"mixer\.a_log", "ssm_a"),
        (r"mixer\.out_norm", "ssm_norm"),
        (r"mixer\.", "ssm_"),
    ),
}
_SHARED: Renames = (
    (r"^embedding", "token_embd"),
    (r"^position_table", "position_embd"),
    (r"^norm", "output_norm"),
    (r"^head", "output"),
    (r"^blocks", "blk"),
    (r"mixer_norm", "attn_norm"),
    (r"mixer_out_norm", "post_attention_norm"),
    (r"ffn_out_norm", "post_ffw_norm"),
    (r"ffn\.router", "ffn_gate_inp"),
    (r"ffn\.balance_bias", "exp_probs_b.bias"),
    (r"ffn\.shared_gate", "ffn_gate_inp_shexp"),
    (r"ffn\.shared\.(\w+)", r"ffn_\1_shexp"),
    (r"ffn\.experts\.(\w+)", r"ffn_\1_exps"),
    (r"ffn\.", "ffn_"),
)
_FUSED_ATTENTION = (r"attn_[qkv]\.", "attn_qkv.")
_NORM_AFTER_ATTENTION = (r"ffn_norm", "post_attention_norm")
_OWN: dict[str, Renames] = {
    "gpt2": (_FUSED_ATTENTION,),
    "phi3": (_FUSED_ATTENTION, (r"ffn_gate\.", "ffn_up.")),
    "glm4moe": (_NORM_AFTER_ATTENTION,),
    "qwen35": (_NORM_AFTER_ATTENTION,),
    "qwen35moe": (_NORM_AFTER_ATTENTION,),
}


def naming_of(architecture: Architecture) -> Naming:
    return Naming(
        renames=(*_SHARED, *_OWN.get(architecture.name, ())),
        mixer_renames=_MIXERS,
        fused_by_head=r"attn_q\.",
        padded=partial(_with_zeros, architecture),
    )


def _with_zeros(architecture: Architecture, spec: ModelSpec) -> Parameters:
    shapes = {name: parameter.shape for name, parameter in spec.parameters().items()}
    stored = padded(architecture, spec).parameters()
    return {name: parameter for name, parameter in stored.items() if parameter.shape != shapes.get(name)}
