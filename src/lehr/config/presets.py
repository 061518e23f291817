"""Models by name, each as the keys of a run file's `model`."""

import re
from typing import Any


def _preset(vocab_size: int, hidden_size: int, layers: int, heads: int, kv_heads: int, ffn_size: int) -> dict:
    return {
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "layers": layers,
        "heads": heads,
        "kv_heads": kv_heads,
        "ffn_size": ffn_size,
    }


_LARGE = {"tie_embeddings": False, "rope_base": 500_000.0}

# Smallest first. A preset's vocabulary is the size of the tokenizer that is trained for it.
PRESETS: dict[str, dict[str, Any]] = {
    "1m": _preset(4096, 128, 3, 2, 1, 320),
    "2m": _preset(4096, 192, 3, 3, 1, 512),
    "5m": _preset(8192, 256, 4, 4, 2, 768),
    "15m": _preset(16_384, 384, 6, 6, 2, 1024),
    "40m": _preset(16_384, 512, 10, 8, 2, 1536),
    "100m": _preset(32_000, 640, 16, 10, 2, 2048),
    "300m": _preset(32_000, 1024, 24, 16, 4, 2816),
    "1b": _preset(32_000, 2048, 16, 16, 4, 8192),
    "3b": _preset(128_256, 3072, 28, 24, 8, 8192) | {"rope_base": 500_000.0},
    "8b": _preset(128_256, 4096, 32, 32, 8, 14_336) | _LARGE,
    "70b": _preset(128_256, 8192, 80, 64, 8, 28_672) | _LARGE,
}


def _fast(namesake: str, layers: int, ffn_size: int, deltanet_heads: int, head_dim: int) -> dict:
    return PRESETS[namesake] | {
        "layers": layers,
        "ffn_size": ffn_size,
        "pattern": ({"mixer": "deltanet"}, {"mixer": "deltanet"}, {"mixer": "attention"}),
        "key_heads": deltanet_heads,
        "value_heads": deltanet_heads,
        "key_dim": head_dim,
        "value_dim": head_dim,
        "qk_norm": True,
        "attention_gate": True,
        "norm": "rms_offset",
        "tie_embeddings": False,  # a second table costs no arithmetic
    }


# Qwen3.5's architecture. But for the first, `ffn_size` takes what is left of the namesake's arithmetic at
# rows of 256.
FAST_PRESETS: dict[str, dict[str, Any]] = {
    # At this size a bigram table gains more than the width does, which is worth the loss of its exports.
    "fast-5m": _fast("5m", 6, 320, 6, 32) | {"hidden_size": 192, "heads": 6, "bigram_table": 32_768},
    "fast-15m": _fast("15m", 9, 384, 9, 32),
    "fast-40m": _fast("40m", 12, 960, 6, 64),
    "fast-100m": _fast("100m", 18, 1408, 8, 64),
    "fast-300m": _fast("300m", 24, 2432, 12, 64),
    "fast-1b": _fast("1b", 18, 6144, 12, 128),
}


def _experts(experts: int, active: int, size: int) -> dict:
    return {"experts": experts, "active_experts": active, "expert_size": size}


# Named by all their parameters. The first three have the arithmetic of `5m`, `100m` and `1b` for each token.
MIXTURE_PRESETS: dict[str, dict[str, Any]] = {
    "moe-20m": PRESETS["5m"] | _experts(16, 2, 384),
    "moe-500m": PRESETS["100m"] | _experts(32, 4, 512),
    "moe-7b": PRESETS["1b"] | _experts(64, 8, 1024),
    "moe-30b": _preset(151_936, 2048, 48, 32, 4, 6144)
    | _experts(128, 8, 768)
    | {"head_dim": 128, "qk_norm": True, **_LARGE},
}


def _hermes(name: str, hidden_size: int, layers: int, heads: int, context_length: int, **rest: Any) -> dict:
    return {
        "vocab_size": 32_000,
        "hidden_size": hidden_size,
        "layers": layers,
        "ffn_size": 4 * hidden_size,
        "name": name,
        "heads": heads,
        "context_length": context_length,
        "tie_embeddings": False,
        **rest,
    }


_HYBRID = ({"mixer": "mamba"}, {"mixer": "mamba"}, {"mixer": "attention"})
_CLASSIC: dict[str, Any] = {
    "activation": "gelu",
    "norm": "layer",
    "attention_bias": True,
    "ffn_bias": True,
    "attention_dropout": 0.1,
    "ffn_dropout": 0.1,
}
_RETRIEVER: dict[str, Any] = {
    "vocab_size": 50_277,
    "kv_heads": 4,
    "ffn_size": 1536,
    "tie_embeddings": True,
    "qk_norm": True,
    "rope_base": 100_000.0,
}

HERMES_PRESETS: dict[str, dict[str, Any]] = {
    f"hermes/{preset['name'].replace('_', '-')}": preset
    for preset in (
        _hermes("nano", 64, 2, 2, 256, activation="gelu"),
        _hermes("tiny", 128, 4, 4, 512, activation="gelu"),
        _hermes("hybrid-tiny", 128, 6, 4, 512, pattern=_HYBRID),
        _hermes("retriever-100m", 512, 24, 8, 8192, pattern=_HYBRID, **_RETRIEVER),
        _hermes("gpt2_small", 768, 12, 12, 1024, **_CLASSIC),
        _hermes("gpt2_medium", 1024, 24, 16, 1024, **_CLASSIC),
        _hermes("gpt2_large", 1280, 36, 20, 1024, **_CLASSIC),
        _hermes("llama_small", 1024, 16, 16, 2048),
        _hermes("llama_7b", 4096, 32, 32, 4096, ffn_size=11_008),
        _hermes("mistral_7b", 4096, 32, 32, 32_768, ffn_size=14_336, kv_heads=8, window=4097),
    )
}

ALL_PRESETS = PRESETS | FAST_PRESETS | MIXTURE_PRESETS | HERMES_PRESETS

# What the names in each group look like, so that a slip is not taken for a path or a hub id.
_GROUPS = {
    r"[\d.]+[mb]": PRESETS,
    r"fast[-_][\d.]+[mb]": FAST_PRESETS,
    r"moe[-_][\d.]+[mb]": MIXTURE_PRESETS,
    r"hermes/[^/\\]{,99}": HERMES_PRESETS,
}


def find_preset(name: str) -> dict[str, Any] | None:
    return ALL_PRESETS.get(name.lower().replace("_", "-"))


def presets_like(name: str) -> list[str]:
    """The group of presets whose names have this form. It is empty for a name that looks like none."""
    for form, presets in _GROUPS.items():
        if re.fullmatch(form, name, re.IGNORECASE):
            return list(presets)
    return []
