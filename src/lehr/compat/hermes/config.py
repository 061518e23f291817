"""A `ModelSpec` → hermes's config.json, checked by reading it back."""

import json
from typing import Any

from lehr.compat.hermes.definition import ACTIVATIONS, NORMS, to_model
from lehr.compat.hermes.tree import Text, parse_json
from lehr.config import ModelSpec
from lehr.config.model import differences
from lehr.errors import Refusal
from lehr.spec.attention import AttentionSpec
from lehr.spec.block import BlockSpec
from lehr.spec.experts import ExpertsSpec
from lehr.spec.mamba import MambaSpec
from lehr.spec.mlp import FeedForwardSpec
from lehr.spec.module import ModuleSpec
from lehr.spec.norm import NormSpec

_ACTIVATIONS_OUT = {ours: theirs for theirs, ours in ACTIVATIONS.items()}
_NORMS_OUT = {ours: theirs for theirs, ours in NORMS.items()}
_UNUSED_ATTENTION = AttentionSpec(0, 0, 0)  # hermes wants one in a Mamba block too


def to_config(spec: ModelSpec, context_length: int) -> dict[str, Any]:
    """A model that hermes cannot express is refused."""
    if isinstance(spec, ModuleSpec):
        raise _inexpressible(f"hermes has no `module: {spec.module.name}`.")
    blocks = [_block_config(block) for block in spec.cycle]
    final_norm = _norm_config(spec.final_norm) if spec.final_norm else None
    config = {
        "name": spec.name or "lehr",
        "description": spec.description,
        "vocab_size": spec.vocab_size,
        "max_seq_len": spec.context_length or context_length,
        "hidden_size": spec.hidden_size,
        "num_layers": spec.layers,
        "block": blocks[0],
        "pattern": blocks if len(blocks) > 1 else None,
        "embeddings": {
            "tie_weights": spec.tie_embeddings,
            "dropout": spec.embedding_dropout,
            "scale": None if spec.embedding_scale == 1 else spec.embedding_scale,
        },
        "output": {"bias": spec.head_bias, "norm": final_norm},
    }
    try:
        read_back = to_model(parse_json(Text("", json.dumps(config)))).spec()
    except Refusal as refusal:
        raise _inexpressible(str(refusal).partition(": ")[2]) from None
    if changes := differences(spec, read_back):
        key, (value, _) = next(iter(changes.items()))
        raise _inexpressible(f"hermes has no `{key}: {value}`.")
    return config


def _inexpressible(reason: str) -> Refusal:
    return Refusal(f"MAL cannot express this model: {reason}")


def _block_config(block: BlockSpec) -> dict[str, Any]:
    mixer = block.mixer
    if not block.ffn:
        raise _inexpressible("every block of hermes has a feed-forward part.")
    if isinstance(block.ffn, ExpertsSpec):
        raise _inexpressible("hermes has no `experts`.")
    if not isinstance(block.ffn, FeedForwardSpec):
        raise _inexpressible(f"hermes has no `ffn: {block.ffn.kind}`.")
    if not isinstance(mixer, AttentionSpec | MambaSpec):
        raise _inexpressible(f"hermes has no `mixer: {mixer.kind}`.")
    return {
        "name": mixer.kind,
        "attention": _attention_config(mixer if isinstance(mixer, AttentionSpec) else _UNUSED_ATTENTION),
        "ssm": _ssm_config(mixer) if isinstance(mixer, MambaSpec) else None,
        "ffn": _ffn_config(block.ffn),
        "norm": _norm_config(block.norm),
        "norm_position": "Post" if block.post_norm else "Pre",
        "residual": block.residual,
        "dropout": block.dropout,
    }


def _attention_config(attention: AttentionSpec) -> dict[str, Any]:
    scaling = None if attention.rope_scaling.factor == 1 else attention.rope_scaling.factor
    rope = {"Rope": {"theta": attention.rope_base, "scaling": scaling}}
    return {
        "name": "default",
        "num_heads": attention.heads or None,
        "num_kv_heads": attention.kv_heads or None,
        "head_dim": attention.head_dim or None,
        "dropout": attention.dropout,
        "bias": attention.bias,
        "position_encoding": rope if attention.rope_base else "None",
        "window_size": attention.window - 1 if attention.window else None,
        "causal": attention.causal,
        "qk_norm": attention.qk_norm,
    }


def _ssm_config(mamba: MambaSpec) -> dict[str, Any]:
    return {
        "name": "default",
        "state_dim": mamba.state_size,
        "conv_kernel": mamba.conv_size,
        "expand": mamba.expand,
        "dt_rank": mamba.dt_rank,
    }


def _ffn_config(ffn: FeedForwardSpec) -> dict[str, Any]:
    return {
        "name": "default",
        "hidden_dim": ffn.size,
        "activation": _ACTIVATIONS_OUT[ffn.activation],
        "bias": ffn.bias,
        "dropout": ffn.dropout,
        "gate": ffn.gated,
    }


def _norm_config(norm: NormSpec) -> dict[str, Any]:
    if norm.kind not in _NORMS_OUT:
        raise _inexpressible(f"hermes has no `norm: {norm.kind}`.")
    return {"norm_type": _NORMS_OUT[norm.kind], "eps": norm.eps}
