"""What every kind of layer says about itself.

`parts` is the one list of a layer's weights. Its module is built from it, and initial weights, parameter
groups, adapters, tensor parallelism and the memory estimate all read it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from lehr.spec.norm import NormSpec
from lehr.spec.parameters import ZEROS, Parameter, Parameters, Split, Start, normal, within

Keys = Mapping[str, Any]  # of a block in the run file


@dataclass(frozen=True)
class LinearPart:
    inputs: int
    outputs: int
    start: Start
    bias: bool = False
    split: Split | None = None
    is_output: bool = False
    is_narrow: bool = False
    is_joinable: bool = False

    def parameters(self) -> Parameters:
        shape = (self.outputs, self.inputs)
        weight = Parameter(
            shape,
            "hidden",
            self.start,
            self.split,
            self.is_output,
            self.is_narrow,
            is_joinable=self.is_joinable,
        )
        if not self.bias:
            return {"weight": weight}
        split = self.split if self.split and self.split.dim == 0 else None
        return {"weight": weight, "bias": Parameter((self.outputs,), "bias", ZEROS, split)}


@dataclass(frozen=True)
class NormPart:
    norm: NormSpec
    width: int

    def parameters(self) -> Parameters:
        return self.norm.parameters(self.width)


@dataclass(frozen=True)
class NestedPart:
    """A module within a layer."""

    parts: "Parts"

    def parameters(self) -> Parameters:
        parameters: Parameters = {}
        for name, part in self.parts.items():
            if isinstance(part, Parameter):
                parameters[name] = part
            else:
                parameters |= within(name, part.parameters())
        return parameters


Parts = dict[str, Parameter | LinearPart | NormPart | NestedPart]


@dataclass(frozen=True)
class Surroundings:
    """What a layer needs to know of its block."""

    width: int
    norm: NormSpec
    residual: bool
    has_output_norm: bool = False

    def output(self, inputs: int, bias: bool = False, split: Split | None = None) -> LinearPart:
        """A layer's last matrix. Blocks start as the identity, where they can.

        With no residual, zeros would stop all gradients. Before a norm, they would make them huge.
        """
        start = ZEROS if self.residual and not self.has_output_norm else normal(inputs)
        return LinearPart(inputs, self.width, start, bias, split, is_output=True)


@dataclass(frozen=True)
class Workload:
    """What decides how much a layer keeps for the backward pass."""

    seq_len: int
    itemsize: int  # of the products' type
    compiled: bool
    isolated: bool  # documents in a row do not see each other
    device_type: str
    native_deltanet: bool = False


class Traffic(NamedTuple):
    """The values of one token that a rank sends in a layer's forward pass."""

    tensor: float = 0.0
    context: float = 0.0


class LayerSpec(ABC):
    """A mixer or a feed-forward layer. Each kind is a frozen dataclass with nothing left open."""

    if TYPE_CHECKING:

        @property
        def kind(self) -> str:
            """Its name in the run file."""

    @abstractmethod
    def stated(self) -> dict[str, Any]:
        """Every key of the run file that has an effect on it, with its value."""

    @abstractmethod
    def parts(self, around: Surroundings) -> Parts: ...

    @abstractmethod
    def activation_bytes(self, width: int, workload: Workload) -> float:
        """What it keeps of each token for the backward pass, besides its input."""

    @abstractmethod
    def traffic(self, width: int, tensor: int, context: int) -> Traffic:
        """On so many tensor-parallel and context-parallel ranks."""

    def check(self, width: int) -> None:  # noqa: B027, most sizes fit any width
        """Refuses sizes that do not fit each other."""

    def flops_per_token(self, width: int, seq_len: int) -> int:
        """Forward and backward, besides its matrices."""
        return 0

    def parameters(self, around: Surroundings) -> Parameters:
        return NestedPart(self.parts(around)).parameters()


class MixerSpec(LayerSpec):
    """A layer that looks across positions."""

    slowness = 1  # the time that one of its own FLOPs takes, in those of a matrix product
    backward_bytes = 0  # that each of its channels needs for a token, only while it goes backward

    @classmethod
    @abstractmethod
    def from_keys(cls, keys: Keys, width: int) -> Self:
        """Fills in what is left open."""

    @abstractmethod
    def channels(self, width: int) -> int:
        """Of what it mixes across positions."""

    @abstractmethod
    def independent_parts(self, width: int) -> tuple[int, str]:
        """The number and name of those that mix without regard to each other, and so can be dealt out."""


class FeedForwardLayerSpec(LayerSpec):
    """A layer that treats each position alone."""

    size: int  # its inner width

    @classmethod
    @abstractmethod
    def from_keys(cls, keys: Keys, width: int) -> Self:
        """`ffn_size` is among the keys."""


def fields_from(keys: Keys, names: Mapping[str, str]) -> dict[str, Any]:
    """`names` has the field that each key sets."""
    return {name: keys[key] for key, name in names.items() if key in keys}


def keys_from(spec: object, names: Mapping[str, str]) -> dict[str, Any]:
    return {key: getattr(spec, name) for key, name in names.items()}
