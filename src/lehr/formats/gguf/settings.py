"""A model's sizes and settings, under the names by which llama.cpp reads them."""

from lehr.formats.gguf.architectures import Architecture, Keys, attention_period, window_period
from lehr.formats.gguf.rope import main_rope, scaling_settings
from lehr.spec.attention import AttentionSpec
from lehr.spec.deltanet import DeltaNetSpec
from lehr.spec.mamba import MambaSpec
from lehr.spec.mlp import FeedForwardSpec
from lehr.spec.model import ModelSpec

LONGEST_CONTEXT = 2**31 - 1

_ROUTERS = {"softmax": 1, "sigmoid": 2}


def model_settings(architecture: Architecture, spec: ModelSpec, context_length: int) -> Keys:
    """Of the padded model. A number's type in Python is its type in the file."""
    first = spec.block(0)
    dense_sizes = (block.ffn.size for block in spec.blocks if isinstance(block.ffn, FeedForwardSpec))
    epsilon = "layer_norm_epsilon" if first.norm.kind == "layer" else "layer_norm_rms_epsilon"
    settings: Keys = {
        "vocab_size": spec.vocab_size,
        "context_length": spec.position_table or min(context_length, LONGEST_CONTEXT),
        "embedding_length": spec.hidden_size,
        "block_count": spec.layers,
        "feed_forward_length": next(dense_sizes, spec.ffn_size),
        f"attention.{epsilon}": float(first.norm.eps),
        "final_logit_softcapping": float(spec.logit_cap) or None,
    }
    settings |= _attention(architecture, spec) | _rope(architecture, spec)
    settings |= _recurrence(spec) | _experts(architecture, spec)
    if architecture.has_windows:
        settings |= _windows(architecture, spec)
    if architecture.has_scales:
        settings |= _scales(spec)
    return {f"{architecture.name}.{key}": value for key, value in settings.items() if value is not None}


def score_scale(architecture: Architecture, spec: ModelSpec) -> float:
    """The one that llama.cpp applies. It knows the Gemmas of 27B, which have another, by their depth."""
    if architecture.has_scales:
        return spec.attentions[0].score_scale
    if (architecture.name, spec.layers) in (("gemma2", 46), ("gemma3", 62)):
        return (spec.hidden_size // spec.heads) ** -0.5
    return spec.head_dim**-0.5


def _attention(architecture: Architecture, spec: ModelSpec) -> Keys:
    by_layer = [spec.kv_heads if isinstance(block.mixer, AttentionSpec) else 0 for block in spec.blocks]
    return {
        "attention.head_count": spec.heads,
        "attention.head_count_kv": by_layer if architecture.name == "jamba" else spec.kv_heads,
        "attention.key_length": spec.head_dim or None,
        "attention.value_length": spec.head_dim or None,
        "attn_logit_softcapping": next((float(mixer.cap) for mixer in spec.attentions if mixer.cap), None),
    }


def _rope(architecture: Architecture, spec: ModelSpec) -> Keys:
    if not (mixer := main_rope(spec)):
        return {}
    channels = mixer.rope_dim
    settings: Keys = {"rope.freq_base": float(mixer.rope_base or 0), "rope.dimension_count": channels}
    if architecture.name == "step35":  # it halves the count for the layers without a window
        settings |= {"rope.dimension_count": 2 * channels, "rope.dimension_count_swa": channels}
    if "deltanet" in architecture.mixers:  # pairs take turns among an image's three axes, which text lacks
        pairs = channels // 2
        settings["rope.dimension_sections"] = [*(len(range(axis, pairs, 3)) for axis in range(3)), 0]
    return settings | scaling_settings(mixer.rope_scaling)


def _windows(architecture: Architecture, spec: ModelSpec) -> Keys:
    has_window = [bool(mixer.window) for mixer in spec.attentions]
    if not any(has_window):
        return {}
    windowed = spec.attentions[has_window.index(True)]
    return {
        "attention.sliding_window": windowed.window,
        "attention.sliding_window_pattern": has_window
        if architecture.name == "step35"
        else window_period(spec),
        "rope.freq_base_swa": float(windowed.rope_base or 0),
    }


def _scales(spec: ModelSpec) -> Keys:
    return {
        "attention.scale": float(spec.attentions[0].score_scale),
        "embedding_scale": float(spec.embedding_scale),
        "residual_scale": float(spec.block(0).residual_scale),
        "logit_scale": 1 / spec.logit_scale,
        "rope.scaling.finetuned": main_rope(spec) is not None,  # Granite's switch for RoPE
    }


def _recurrence(spec: ModelSpec) -> Keys:
    mixer = next((block.mixer for block in spec.blocks if not isinstance(block.mixer, AttentionSpec)), None)
    if not isinstance(mixer, MambaSpec | DeltaNetSpec):
        return {}
    settings = {"ssm.conv_kernel": mixer.conv_size, "ssm.inner_size": mixer.channels(spec.hidden_size)}
    if isinstance(mixer, MambaSpec):
        return settings | {"ssm.state_size": mixer.state_size, "ssm.time_step_rank": mixer.dt_rank}
    return settings | {
        "ssm.state_size": mixer.key_dim,
        "ssm.time_step_rank": mixer.value_heads,
        "ssm.group_count": mixer.key_heads,
        "full_attention_interval": attention_period(spec),
    }


def _experts(architecture: Architecture, spec: ModelSpec) -> Keys:
    if not spec.mixtures:
        return {"expert_feed_forward_length": 0} if architecture.pads_mixture else {}
    first_layer = min(spec.mixtures)
    mixture = spec.mixtures[first_layer]
    settings: Keys = {
        "expert_count": mixture.experts,
        "expert_used_count": mixture.active,
        "expert_feed_forward_length": mixture.size,
        "expert_shared_feed_forward_length": mixture.shared_size or None,
    }
    if "router" in architecture.reads:
        settings |= {
            "expert_gating_func": _ROUTERS[mixture.router],
            "expert_weights_norm": mixture.normalises,
            "expert_weights_scale": float(mixture.scale),
        }
    if architecture.name == "glm4moe":
        settings["expert_shared_count"] = mixture.shared_size // mixture.size
        settings["leading_dense_block_count"] = first_layer
    return settings
