"""A nanotron config's `model`: a Llama or a Qwen2, its initial weights, and its parameters' names."""

import math
import re
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from lehr.compat.nanotron.experts import read_experts
from lehr.compat.translation import (
    Section,
    choice,
    count,
    count_or_open,
    flag,
    natural,
    non_negative,
    positive,
    precision,
    text,
)
from lehr.config.model import MAX_LAYERS, Model
from lehr.config.schema import build
from lehr.config.trainable import condensed
from lehr.formats.names import renamed
from lehr.values import whole_number

_QWEN2_SPEED = (
    "_fused_rotary_emb",
    "_fused_rms_norm",
    "_use_qkv_packed",
    "ring_attn_heads_k_stride",
    "log_attn_probs",
)
_QWEN2_ONLY = (
    "sliding_window_size",
    "no_rope_layer",
    "rope_seq_len_interpolation_factor",
    "_use_doc_masking",
    "moe_config",
    "flex_attention_mask",
    *_QWEN2_SPEED,
)
_ACTIVATION = choice(
    "silu", "gelu", "relu", swish="silu", gelu_new="gelu_tanh", gelu_pytorch_tanh="gelu_tanh"
)
_NAMES = (
    (r"^embedding\.", "model.token_position_embeddings.pp_block.token_embedding."),
    (r"^norm\.", "model.final_layer_norm.pp_block."),
    (r"^head\.", "model.lm_head.pp_block."),
    (r"^blocks\.(\d+)\.", r"model.decoder.\1.pp_block."),
    ("mixer_norm", "input_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    (r"mixer\.[qkv]", "attn.qkv_proj"),
    (r"mixer\.out", "attn.o_proj"),
    (r"ffn\.(gate|up)", "mlp.gate_up_proj"),
    (r"ffn\.down", "mlp.down_proj"),
    (r"ffn\.experts\.(gate|up)\.weight", "mlp.experts.merged_gate_up_proj"),
    (r"ffn\.experts\.down\.weight", "mlp.experts.merged_down_proj"),
    (r"ffn\.shared\.(gate|up)", "mlp.shared_expert.gate_up_proj"),
    (r"ffn\.shared\.down", "mlp.shared_expert.down_proj"),
    (r"ffn\.shared_gate", "mlp.shared_expert_gate"),
    (r"ffn\.router", "mlp.router"),
)


@dataclass(frozen=True)
class Architecture:
    """What the rest of the file depends on."""

    config: Section
    is_llama: bool
    has_experts: bool
    masks_documents: bool
    vocab_size: int | None  # None for the data's
    vocab_multiple: int
    precision: str


def read_model(model: Section) -> Architecture:
    config = model.section("model_config", needed=True)
    is_llama = _is_llama(config)
    config.copy("model.hidden_size", "hidden_size", count, 4096)
    layers = config.copy("model.layers", "num_hidden_layers", whole_number(1, MAX_LAYERS), 32)
    heads = config.copy("model.heads", "num_attention_heads", count, 32)
    config.copy("model.kv_heads", "num_key_value_heads", count, heads)
    config.copy("model.ffn_size", "intermediate_size", count, 11008)
    config.copy("model.activation", "hidden_act", _ACTIVATION)
    config.copy("model.norm_eps", "rms_norm_eps", positive, 1e-6)
    config.copy("model.tie_embeddings", "tie_word_embeddings", flag, False)
    config.copy("padding_id", "pad_token_id", natural)
    rope_base = config.get("rope_theta", positive, 10_000.0)
    if is_llama:
        config.gives("model.rope_base", "rope_theta", rope_base)
        config.ignore("attention_bias")
    else:
        _qwen2(config, rope_base, layers)
    interleaved = [config.get(name, flag) for name in ("rope_interleaved", "interleaved_rotary")]
    if any(interleaved):
        model.translation.departs(
            "RoPE turns halves of a head, not pairs: the same model, with q's and k's rows reordered."
        )
    z_loss = config.get("z_loss_coefficient", non_negative, 1e-4)
    if config.get("z_loss_enabled", flag) and z_loss:
        config.gives("z_loss", "z_loss_coefficient", {"weight": z_loss, "shifted": True})
    config.ignore("initializer_range", "max_position_embeddings", "bos_token_id", "eos_token_id")
    config.ignore("rope_scaling", "pretraining_tp", "use_cache", "_attn_implementation")
    model.ignore("ddp_bucket_cap_mb")
    _initial_weights(model.section("init_method", needed=True), layers)
    return Architecture(
        config=config,
        is_llama=is_llama,
        has_experts=config.tree.get("moe_config") is not None,
        vocab_size=config.get("vocab_size", count_or_open, 32_000),
        masks_documents=not is_llama and config.get("_use_doc_masking", flag, False),
        vocab_multiple=model.get("make_vocab_size_divisible_by", count, 1),
        precision=model.gives("precision", "dtype", precision(model, "dtype")),
    )


def undecayed(optimizer: Section, key: str) -> list[str]:
    """Globs of lehr's names, for regular expressions on nanotron's."""
    ours = optimizer.translation.ours
    names = list(build(Model, ours.tree["model"], ("model",), ours).spec().parameters())
    spared = set()
    for pattern in optimizer.each(key, text):
        try:
            matched = {name for name in names if re.match(pattern, renamed(name, _NAMES))}
        except (re.error, RecursionError, OverflowError) as error:
            problem = f"`{pattern:.80}` is no regular expression ({error}). Correct it."
            raise optimizer.refusal(key, problem) from None
        if not matched:
            optimizer.translation.note(
                f"optimizer.{key}: `{pattern}` matches the start of no parameter's name."
            )
        spared |= matched
    return condensed(spared, names)


def _is_llama(config: Section) -> bool:
    named = [name for name in config.matching("is_*_config") if config.get(name, flag)]
    for name in named:
        if name not in ("is_llama_config", "is_qwen2_config"):
            raise config.refusal(name, "lehr reads nanotron's Llama and Qwen2 only.")
    if named:
        return "is_llama_config" in named
    return config.tree.keys().isdisjoint(_QWEN2_ONLY)


def _qwen2(config: Section, rope_base: float, layers: int) -> None:
    config.refuse(
        "lehr has only `_use_doc_masking` and `sliding_window_size`. Use those.", "flex_attention_mask"
    )
    config.ignore(*_QWEN2_SPEED)
    if config.copy("model.attention_bias", "attention_bias", flag):
        config.gives("model.attention_out_bias", "attention_bias", False)
    rotary = {
        "rope_base": rope_base,
        "rope_scaling": config.get("rope_seq_len_interpolation_factor", positive),
        "window": config.get("sliding_window_size", count),
    }
    period = config.get("no_rope_layer", count, layers + 1)
    pattern: list[dict[str, Any]] = [{}]
    if period <= layers:
        pattern = [rotary] * (period - 1) + [{"positions": "none"}]
    else:
        for key, value in rotary.items():
            config.gives(f"model.{key}", "", value)
    sparse = read_experts(config, layers)
    if 0 < len(sparse) < layers:
        blocks = zip(range(layers), cycle(pattern), strict=False)
        pattern = [block if layer in sparse else block | {"experts": 0} for layer, block in blocks]
    if any(pattern):
        config.gives("model.pattern", "no_rope_layer" if period <= layers else "moe_config", pattern)


def _initial_weights(init: Section, layers: int) -> None:
    init.refuse("lehr does not have muP's initial weights and rates. Use `std`.", "use_mup")
    way_out = "Convert it to a Hugging Face folder with nanotron's script, give `std` here, and use --model."
    init.refuse(f"lehr does not read checkpoints in nanotron's own format. {way_out}", "path")
    std = init.copy("init.std", "std", positive, ...)
    if init.get("scaling_method", choice("num_layers", "none"), "num_layers") == "num_layers":
        init.gives("init.output_std", "scaling_method", std / math.sqrt(2 * layers))
