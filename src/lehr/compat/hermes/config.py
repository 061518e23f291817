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
from lehr.spec.mamba import MambaSpec
from lehr.spec.norm import NormSpec


def to_config(spec: ModelSpec, context_length: int) -> dict[str, Any]:
    """A model that hermes cannot express is refused."""
    if not all(block.ffn for block in spec.cycle):
        raise Refusal("MAL cannot express this model: every block of hermes has a feed-forward part.")
    for block in spec.cycle:
        if block.mixer.kind == "deltanet" or "rms_offset" in (block.norm.kind, spec.output_norm.kind):
            lacking = "mixer: deltanet" if block.mixer.kind == "deltanet" else "norm: rms_offset"
            raise Refusal(f"MAL cannot express this model: hermes has no `{lacking}`.")
    blocks = [_block_config(block) for block in spec.cycle]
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
        "output": {"bias": spec.head_bias, "norm": spec.final_norm and _norm_config(spec.final_norm)},
    }
    try:
        read_back = to_model(parse_json(Text("", json.dumps(config)))).spec()
    except Refusal as refusal:
        raise Refusal(f"MAL cannot express this model: {str(refusal).partition(': ')[2]}") from None
    for key, (value, _) in differences(spec, read_back).items():
        raise Refusal(f"MAL cannot express this model: hermes has no `{key}: {value}`.")
    return config


def _block_config(block: BlockSpec) -> dict[str, Any]:
    mixer, ffn = block.mixer, block.ffn
    assert ffn and isinstance(mixer, AttentionSpec | MambaSpec)
    attention, ssm = (AttentionSpec(0, 0, 0), mixer) if isinstance(mixer, MambaSpec) else (mixer, None)
    scaling = None if attention.rope_scaling.factor == 1 else attention.rope_scaling.factor
    rope = {"Rope": {"theta": attention.rope_base, "scaling": scaling}}
    return {
        "name": mixer.kind,
        "attention": {
            "name": "default",
            "num_heads": attention.heads or None,
            "num_kv_heads": attention.kv_heads or None,
            "head_dim": attention.head_dim or None,
            "dropout": attention.dropout,
            "bias": attention.bias,
            "position_encoding": rope if attention.rope_base else "None",
            "window_size": attention.window and attention.window - 1,
            "causal": attention.causal,
            "qk_norm": attention.qk_norm,
        },
        "ssm": ssm
        and {
            "name": "default",
            "state_dim": ssm.state_size,
            "conv_kernel": ssm.conv_size,
            "expand": ssm.expand,
            "dt_rank": ssm.dt_rank,
        },
        "ffn": {
            "name": "default",
            "hidden_dim": ffn.size,
            "activation": {ours: theirs for theirs, ours in ACTIVATIONS.items()}[ffn.activation],
            "bias": ffn.bias,
            "dropout": ffn.dropout,
            "gate": ffn.gated,
        },
        "norm": _norm_config(block.norm),
        "norm_position": "Post" if block.post_norm else "Pre",
        "residual": block.residual,
        "dropout": block.dropout,
    }


def _norm_config(norm: NormSpec) -> dict[str, Any]:
    return {"norm_type": {ours: theirs for theirs, ours in NORMS.items()}[norm.kind], "eps": norm.eps}
