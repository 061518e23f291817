"""What each of llama.cpp's architectures computes, in the run file's keys.

llama.cpp passes over a setting that an architecture has no use for. So a key holds the value of
`USUAL`, unless the architecture fixes another or is known to read it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from lehr.spec.attention import AttentionSpec
from lehr.spec.model import ModelSpec
from lehr.spec.rope import RopeScaling

Keys = dict[str, Any]
Rule = Callable[[ModelSpec, int], Keys]  # the values that a layer must have
# What RoPE can do besides `linear` and the usual `yarn`: another `attention_factor`, any frequencies,
# two lists of them, and queries that grow with their position.
Scaling = Literal["amplitude", "factors", "longrope", "query_growth"]

USUAL: Keys = {
    "embedding_scale": 1.0,
    "position_table": 0,
    "bigram_table": 0,
    "head_bias": False,
    "logit_cap": 0.0,
    "norm": "rms",
    "norm_position": "pre",
    "residual": True,
    "residual_scale": 1.0,
    "causal": True,
    "window": 0,
    "positions": "rope",
    "rope_share": 1.0,
    "qk_norm": False,
    "qk_norm_across_heads": False,
    "attention_bias": False,
    "attention_out_bias": False,
    "attention_gate": False,
    "attention_cap": 0.0,
    "expand": 2,
    "mamba_norms": False,
    "ffn": "mlp",
    "activation": "silu",
    "gated": True,
    "ffn_bias": False,
    "router": "softmax",
    "router_norm": True,
    "router_scale": 1.0,
    "balance": "loss",
    "shared_expert_size": 0,
    "shared_expert_gate": False,
}


@dataclass(frozen=True)
class Architecture:
    name: str
    fixed: Keys = field(default_factory=dict)  # where it differs from `USUAL`
    reads: tuple[str, ...] = ()  # the keys of `USUAL` that may have any value, if all layers have the same
    rules: tuple[Rule, ...] = ()
    mixers: tuple[str, ...] = ("attention",)
    experts: Literal["never", "optional", "always"] = "never"
    family: str | None = None  # a model with this label tries it first
    interleaves: bool = False  # RoPE turns neighbouring channels, and not the halves of a head
    scalings: tuple[Scaling, ...] = ("amplitude",)
    needs_head: bool = False  # a tied table is stored twice
    pads_mixture: bool = False  # it always has a balance bias and a shared expert, which zeros stand in for

    @property
    def has_windows(self) -> bool:
        return "window" in self.reads

    @property
    def has_scales(self) -> bool:
        """Settings for those of the scores and the logits, which elsewhere go into the weights."""
        return "residual_scale" in self.reads


def window_period(spec: ModelSpec) -> int:
    """Every so many layers, one sees the whole context."""
    is_whole = [mixer.window is None for mixer in spec.attentions]
    return [*is_whole, True].index(True) + 1


def attention_period(spec: ModelSpec) -> int:
    return [*spec.layer_kinds, "attention"].index("attention") + 1


def _heads_fill_width(spec: ModelSpec, layer: int) -> Keys:
    return {"head_dim": spec.hidden_size / spec.heads} if spec.heads else {}


def _ungrouped_heads(spec: ModelSpec, layer: int) -> Keys:
    return {"kv_heads": spec.heads}


def _windows_anywhere(spec: ModelSpec, layer: int) -> Keys:
    """The layers with a window have one RoPE, which is not stretched, and the others another."""
    alike = _first_alike(spec, layer)
    scaling = RopeScaling() if alike.window else alike.rope_scaling
    return {"window": alike.window or 0, "rope_base": alike.rope_base, "rope_scaling": scaling}


def _first_alike(spec: ModelSpec, layer: int) -> AttentionSpec:
    mixers = spec.attentions
    return next(mixer for mixer in mixers if bool(mixer.window) == bool(mixers[layer].window))


def _windows_in_turn(spec: ModelSpec, layer: int) -> Keys:
    return {"window": spec.attentions[0].window if (layer + 1) % window_period(spec) else 0}


def _some_window(spec: ModelSpec, layer: int) -> Keys:
    return {} if any(mixer.window for mixer in spec.attentions) else {"window": "above 0"}


def _one_rope_base(spec: ModelSpec, layer: int) -> Keys:
    return {"rope_base": spec.rope_base}


def _gemma(spec: ModelSpec, layer: int) -> Keys:
    return {"embedding_scale": spec.hidden_size**0.5}


def _both_caps(spec: ModelSpec, layer: int) -> Keys:
    return {"attention_cap": spec.attentions[0].cap or "above 0", "logit_cap": spec.logit_cap or "above 0"}


def _fourth_without_rope(spec: ModelSpec, layer: int) -> Keys:
    return {"positions": "rope" if (layer + 1) % 4 else "none"}


def _position_table(spec: ModelSpec, layer: int) -> Keys:
    return {"position_table": spec.position_table or "above 0"}


def _shared_expert(spec: ModelSpec, layer: int) -> Keys:
    return {"shared_expert_size": next(iter(spec.mixtures.values())).shared_size or "above 0"}


def _dense_layers_first(spec: ModelSpec, layer: int) -> Keys:
    first, mixture = next(iter(spec.mixtures.items()))
    return {"experts": mixture.experts if layer >= first else 0}


def _dense_layers_anywhere(spec: ModelSpec, layer: int) -> Keys:
    mixtures = spec.mixtures
    return {"experts": next(iter(mixtures.values())).experts if layer in mixtures else 0}


def _one_ffn_size(spec: ModelSpec, layer: int) -> Keys:
    return {"ffn_size": spec.ffn_size, "expert_size": spec.ffn_size}


def _qwen35(spec: ModelSpec, layer: int) -> Keys:
    mixer = "deltanet" if (layer + 1) % attention_period(spec) else "attention"
    return {"mixer": mixer, "value_dim": spec.block(layer).stated().get("key_dim")}


_BIASES = ("attention_bias", "attention_out_bias")
_ROUTING = ("router", "router_norm", "router_scale", "balance", "shared_expert_size")
_GRANITE = (*_BIASES, "ffn_bias", "embedding_scale", "residual_scale", "positions")
_ANY_SCALING: tuple[Scaling, ...] = ("amplitude", "factors", "longrope")
_GEMMA: Keys = {"norm_position": "sandwich", "activation": "gelu_tanh"}
_OLMO: Keys = {"qk_norm": True, "qk_norm_across_heads": True}
_QWEN35: Keys = {"qk_norm": True, "attention_gate": True}

# A model is written as the first that computes the same.
ARCHITECTURES = (
    Architecture("qwen2", {"attention_bias": True}, rules=(_heads_fill_width,)),
    Architecture(
        "llama", reads=(*_BIASES, "ffn_bias"), experts="optional", interleaves=True, scalings=_ANY_SCALING
    ),
    Architecture("qwen3", {"qk_norm": True}, reads=("attention_bias",)),
    Architecture(
        "phi3",
        reads=("rope_share",),
        rules=(_heads_fill_width,),
        family="phi3",
        scalings=("amplitude", "longrope"),
    ),
    Architecture("granite", reads=_GRANITE, family="granite", interleaves=True, scalings=_ANY_SCALING),
    Architecture(
        "mistral3", reads=(*_BIASES, "ffn_bias"), interleaves=True, scalings=(*_ANY_SCALING, "query_growth")
    ),
    Architecture("smollm3", rules=(_fourth_without_rope,), reads=("attention_bias",), interleaves=True),
    Architecture(
        "gemma2",
        _GEMMA | {"tie_embeddings": True},
        reads=("window",),
        rules=(_gemma, _both_caps, _windows_in_turn, _some_window),
    ),
    Architecture(
        "gemma3",
        _GEMMA | {"qk_norm": True},
        reads=("window", "logit_cap", "attention_bias"),
        rules=(_gemma, _windows_anywhere, _windows_in_turn),
        scalings=(),
    ),
    Architecture(
        "olmo2",
        _OLMO | {"norm_position": "output"},
        reads=("window",),
        rules=(_heads_fill_width, _windows_anywhere, _windows_in_turn, _one_rope_base),
        needs_head=True,
    ),
    Architecture(
        "gpt2",
        {"norm": "layer", "positions": "none", "activation": "gelu_tanh", "gated": False}
        | dict.fromkeys((*_BIASES, "ffn_bias"), True),
        rules=(_heads_fill_width, _position_table),
    ),
    Architecture("qwen3moe", {"qk_norm": True}, reads=("attention_bias",), experts="always"),
    Architecture(
        "qwen2moe",
        {"router_norm": False, "shared_expert_gate": True},
        reads=("attention_bias",),
        rules=(_heads_fill_width, _shared_expert),
        experts="always",
        needs_head=True,
    ),
    Architecture(
        "olmoe",
        _OLMO | {"router_norm": False},
        rules=(_heads_fill_width, _ungrouped_heads),
        experts="always",
        needs_head=True,
    ),
    Architecture(
        "granitemoe",
        reads=(*_GRANITE, "shared_expert_size"),
        experts="always",
        interleaves=True,
        scalings=_ANY_SCALING,
    ),
    Architecture(
        "glm4moe",
        reads=(*_ROUTING, "attention_bias", "qk_norm", "rope_share"),
        rules=(_dense_layers_first,),
        experts="always",
        pads_mixture=True,
    ),
    # Of those with a Llama's blocks, the one that takes a window in any layer.
    Architecture(
        "step35",
        reads=(*_ROUTING, "window", "qk_norm", "rope_share"),
        rules=(_windows_anywhere, _some_window, _dense_layers_anywhere),
        experts="optional",
        scalings=(),
        needs_head=True,
        pads_mixture=True,
    ),
    Architecture("mamba", {"ffn": "none"}, mixers=("mamba",)),
    Architecture(
        "jamba",
        {"positions": "none", "mamba_norms": True, "router_norm": False},
        rules=(_heads_fill_width, _dense_layers_anywhere, _one_ffn_size),
        mixers=("mamba", "attention"),
        experts="optional",
    ),
    Architecture(
        "qwen35", _QWEN35, reads=("rope_share",), rules=(_qwen35,), mixers=("deltanet", "attention")
    ),
    Architecture(
        "qwen35moe",
        _QWEN35 | {"shared_expert_gate": True},
        reads=("rope_share",),
        rules=(_qwen35, _shared_expert),
        mixers=("deltanet", "attention"),
        experts="always",
    ),
)
