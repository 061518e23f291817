"""RoPE's scalings as llama.cpp has them: as settings where it knows the kind, and else as tensors."""

import math

from lehr.formats.gguf.architectures import Architecture, Keys
from lehr.spec.attention import AttentionSpec
from lehr.spec.model import ModelSpec
from lehr.spec.rope import USUAL_BETA_FAST, USUAL_BETA_SLOW, RopeScaling


def can_stretch(architecture: Architecture, scaling: RopeScaling) -> bool:
    needs = {
        "amplitude": _extra_amplitude(scaling) != 1,
        "factors": needs_factors(scaling),
        "longrope": scaling.kind == "longrope",
        "query_growth": scaling.query_growth,
    }
    return all(need in architecture.scalings for need, is_needed in needs.items() if is_needed)


def main_rope(spec: ModelSpec) -> AttentionSpec | None:
    """That of the layers which see the whole context, if there are such."""
    turning = [mixer for mixer in spec.attentions if mixer.rope_base]
    return min(turning, key=lambda mixer: bool(mixer.window), default=None)


def scaling_settings(scaling: RopeScaling) -> Keys:
    settings: Keys = {
        "rope.scaling.original_context_length": scaling.original_context,
        "attention.temperature_scale": float(scaling.query_growth) if scaling.query_growth else None,
    }
    if (amplitude := _extra_amplitude(scaling)) != 1:
        settings["rope.scaling.attn_factor"] = amplitude
    if scaling.kind == "longrope":
        settings["rope.scaling.type"] = "longrope"
    elif scaling != RopeScaling() and not needs_factors(scaling):
        settings |= {"rope.scaling.type": scaling.kind, "rope.scaling.factor": float(scaling.factor)}
    return settings


def needs_factors(scaling: RopeScaling) -> bool:
    betas = (scaling.beta_fast or USUAL_BETA_FAST, scaling.beta_slow or USUAL_BETA_SLOW)
    return (
        scaling.kind == "llama3" or betas != (USUAL_BETA_FAST, USUAL_BETA_SLOW) or scaling.truncate is False
    )


def _extra_amplitude(scaling: RopeScaling) -> float:
    """Beyond the one that llama.cpp's YaRN has by itself."""
    if scaling.kind != "yarn" or needs_factors(scaling):
        return scaling.amplitude
    usual = RopeScaling(scaling.factor, "yarn", scaling.original_context).amplitude
    return 1.0 if math.isclose(scaling.amplitude, usual) else scaling.amplitude / usual
