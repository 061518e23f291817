"""RoPE's angles at each position, under every kind of scaling."""

import math

import torch
from torch import Tensor

from lehr.spec.rope import USUAL_BETA_FAST, USUAL_BETA_SLOW, RopeScaling
from lehr.values import decided


def rotation(
    base: float, channels: int, scaling: RopeScaling, positions: Tensor, lengths: Tensor | int
) -> tuple[Tensor, Tensor]:
    """Cosines and sines, as `SequenceInfo` has them. `lengths` has that of each position's document."""
    frequencies = scaled_frequencies(base, channels, scaling, lengths, positions.device)
    angles = positions[:, :, None, None].float() * frequencies
    cos = angles.cos() * scaling.amplitude
    sin = angles.sin() * scaling.amplitude
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def scaled_frequencies(
    base: float, channels: int, scaling: RopeScaling, lengths: Tensor | int, device: torch.device
) -> Tensor:
    """One for each pair of channels."""
    exponents = torch.arange(0, channels, 2, device=device).float() / channels
    frequencies = 1.0 / base**exponents
    match scaling.kind:
        case "linear":
            return frequencies / scaling.factor
        case "llama3":
            return _llama3(frequencies, scaling)
        case "yarn":
            return _yarn(frequencies, scaling, base)
        case "longrope":
            return _longrope(frequencies, scaling, lengths)


def query_factors(scaling: RopeScaling, positions: Tensor) -> Tensor | None:
    """They keep attention as sharp over many keys as it was over the original context."""
    if not scaling.query_growth:
        return None
    contexts = positions[:, :, None, None] // decided(scaling.original_context)
    return 1 + scaling.query_growth * contexts.float().log1p()


def _llama3(frequencies: Tensor, scaling: RopeScaling) -> Tensor:
    low = decided(scaling.low_freq_factor)
    high = decided(scaling.high_freq_factor)
    turns = decided(scaling.original_context) * frequencies / (2 * torch.pi)  # within the original context
    return torch.lerp(frequencies / scaling.factor, frequencies, ((turns - low) / (high - low)).clamp(0, 1))


def _yarn(frequencies: Tensor, scaling: RopeScaling, base: float) -> Tensor:
    """Peng et al., 2023. The blend is linear in the pair of channels, where Llama 3's is in the turns."""
    pairs = len(frequencies)

    def pair_with(turns: float) -> float:
        return pairs * math.log(decided(scaling.original_context) / (2 * math.pi * turns), base)

    first = pair_with(scaling.beta_fast or USUAL_BETA_FAST)
    last = pair_with(scaling.beta_slow or USUAL_BETA_SLOW)
    if scaling.truncate is not False:
        first = math.floor(first)
        last = math.ceil(last)
    # The bounds, and the span of an empty range, are those that the published models were trained with.
    first = max(first, 0)
    span = min(last, 2 * pairs - 1) - first or 0.001
    scaled_share = ((torch.arange(pairs, device=frequencies.device) - first) / span).clamp(0, 1)
    return torch.lerp(frequencies, frequencies / scaling.factor, scaled_share)


def _longrope(frequencies: Tensor, scaling: RopeScaling, lengths: Tensor | int) -> Tensor:
    """Ding et al., 2024. Each document switches by its own length, so that its neighbours change nothing."""
    factors = torch.tensor([scaling.short_factor, scaling.long_factor])
    short, long = frequencies / factors.to(frequencies.device, non_blocking=frequencies.is_cuda)
    if isinstance(lengths, int):
        return long if lengths > decided(scaling.switch) else short
    return long.where(lengths[:, :, None, None] > decided(scaling.switch), short)
