"""A block: a mixer and perhaps a feed-forward layer, each with a norm. Its keys in the run file are flat."""

from dataclasses import dataclass
from typing import Any, Literal

from lehr.spec.attention import AttentionSpec
from lehr.spec.custom import CustomFeedForwardSpec, CustomMixerSpec
from lehr.spec.deltanet import DeltaNetSpec
from lehr.spec.experts import ExpertsSpec
from lehr.spec.layer import (
    FeedForwardLayerSpec,
    Keys,
    LayerSpec,
    MixerSpec,
    Surroundings,
    Workload,
    fields_from,
    keys_from,
)
from lehr.spec.mamba import MambaSpec
from lehr.spec.mlp import FeedForwardSpec
from lehr.spec.norm import NO_NORM, NormSpec
from lehr.spec.parameters import Parameters, within

# Any other name is that of a plain module, which must be found before it has parameters.
MIXERS: dict[str, type[MixerSpec]] = {
    "attention": AttentionSpec,
    "mamba": MambaSpec,
    "deltanet": DeltaNetSpec,
}
FEED_FORWARDS: dict[str, type[FeedForwardLayerSpec]] = {"mlp": FeedForwardSpec}

NormPosition = Literal["pre", "post", "output", "sandwich"]

OUTPUT_GAIN = 0.1  # of a new norm on a layer's output, so that its block starts near the identity

_NORM_KEYS = {"norm": "kind", "norm_eps": "eps"}
_KEYS = {key: key for key in ("norm_position", "residual", "dropout", "residual_scale")}


@dataclass(frozen=True)
class BlockSpec:
    mixer: MixerSpec
    ffn: FeedForwardLayerSpec | None
    norm: NormSpec = NormSpec()  # noqa: RUF009, frozen
    norm_position: NormPosition = "pre"
    residual: bool = True
    dropout: float = 0.0
    residual_scale: float = 1.0  # on what each layer adds

    @classmethod
    def from_keys(cls, keys: Keys, width: int) -> "BlockSpec":
        """Fills in what is left open."""
        usual_ffn_size = -(-8 * width // 192) * 64  # 8/3 of the width, in multiples of 64
        keys = {"mixer": "attention", "ffn": "mlp", "ffn_size": usual_ffn_size, **keys}
        mixer = MIXERS.get(keys["mixer"], CustomMixerSpec)
        ffn = FEED_FORWARDS.get(keys["ffn"], CustomFeedForwardSpec)
        if ffn is FeedForwardSpec and keys.get("experts"):
            ffn = ExpertsSpec
        return cls(
            mixer=mixer.from_keys(keys, width),
            ffn=ffn.from_keys(keys, width) if keys["ffn_size"] else None,
            norm=NormSpec(**fields_from(keys, _NORM_KEYS)),
            **fields_from(keys, _KEYS),
        )

    def stated(self) -> dict[str, Any]:
        """Every key that has an effect on this block, with its value."""
        keys = {"mixer": self.mixer.kind} | self.mixer.stated()
        if self.ffn:
            keys |= {"ffn": self.ffn.kind} | self.ffn.stated()
        else:
            keys |= {"ffn_size": 0}
        return keys | keys_from(self.norm, _NORM_KEYS) | keys_from(self, _KEYS)

    @property
    def post_norm(self) -> bool:
        return self.norm_position == "post"

    @property
    def stream_norm(self) -> NormSpec:
        """That of each layer's input or, with `post`, of the sum."""
        return NO_NORM if self.norm_position == "output" else self.norm

    @property
    def output_norm(self) -> NormSpec:
        """That of each layer's output, before it is added."""
        return self.norm if self.norm_position in ("output", "sandwich") else NO_NORM

    @property
    def layers(self) -> dict[str, LayerSpec]:
        return {"mixer": self.mixer, "ffn": self.ffn} if self.ffn else {"mixer": self.mixer}

    def surroundings(self, width: int) -> Surroundings:
        return Surroundings(width, self.norm, self.residual, self.output_norm.kind != "none")

    def parameters(self, width: int) -> Parameters:
        parameters: Parameters = {}
        output_gain = OUTPUT_GAIN if self.residual else 1.0
        for name, layer in self.layers.items():
            parameters |= within(f"{name}_norm", self.stream_norm.parameters(width))
            parameters |= within(name, layer.parameters(self.surroundings(width)))
            parameters |= within(f"{name}_out_norm", self.output_norm.parameters(width, output_gain))
        return parameters

    def flops_per_token(self, width: int, seq_len: int) -> int:
        """Besides its matrices."""
        return sum(layer.flops_per_token(width, seq_len) for layer in self.layers.values())

    def activation_bytes(self, width: int, workload: Workload) -> int:
        """What it keeps of each token for the backward pass."""
        copies = 2.5 if workload.itemsize == 2 and not workload.compiled else 1  # autocast's, one a product
        mask = 2 if self.dropout else 0
        norms = 0 if self.norm_position == "output" else 4
        if self.output_norm != NO_NORM:
            norms += workload.itemsize if workload.compiled else 8
        inputs = (norms + copies * workload.itemsize + mask) * width
        return int(sum(inputs + layer.activation_bytes(width, workload) for layer in self.layers.values()))
