"""The parts of a block, each with nothing left open, and the parameters that each one has."""

from dataclasses import dataclass

from lehr.spec.attention import AttentionSpec
from lehr.spec.deltanet import DeltaNetSpec
from lehr.spec.mamba import MambaSpec
from lehr.spec.mlp import FeedForwardSpec
from lehr.spec.norm import NormSpec
from lehr.spec.parameters import Parameters, within

MixerSpec = AttentionSpec | MambaSpec | DeltaNetSpec


@dataclass(frozen=True)
class BlockSpec:
    mixer: MixerSpec
    ffn: FeedForwardSpec | None
    norm: NormSpec = NormSpec()  # noqa: RUF009, frozen
    post_norm: bool = False
    residual: bool = True
    dropout: float = 0.0

    @property
    def qk_norm(self) -> NormSpec:
        """That of attention's queries and keys."""
        if not (isinstance(self.mixer, AttentionSpec) and self.mixer.qk_norm):
            return NormSpec("none")
        return self.norm if self.norm.kind == "rms_offset" else NormSpec("rms", self.norm.eps)

    def parameters(self, width: int) -> Parameters:
        norm = self.norm.parameters(width)
        found = within("mixer_norm", norm) | within("mixer", self.mixer.parameters(width))
        if self.ffn:
            found |= within("ffn_norm", norm) | within("ffn", self.ffn.parameters(width))
        return found
