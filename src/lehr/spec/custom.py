"""Layers that are written as a plain `nn.Module`, with no spec of their own.

The run file gives a name and options. `lehr.model.describe` builds the module and adds what it finds.
"""

from dataclasses import dataclass
from typing import Any, Self

from lehr.errors import Refusal
from lehr.spec.layer import (
    FeedForwardLayerSpec,
    Keys,
    LayerSpec,
    MixerSpec,
    Parts,
    Surroundings,
    Traffic,
    Workload,
)
from lehr.spec.parameters import Parameter

Options = tuple[tuple[str, Any], ...]  # as pairs, so that a spec can be hashed


def frozen_options(options: dict[str, Any] | None) -> Options:
    return tuple(sorted((options or {}).items()))


@dataclass(frozen=True)
class CustomLayerSpec(LayerSpec):
    name: str
    options: Options = ()
    weights: tuple[tuple[str, Parameter], ...] | None = None  # None until it is described

    @property
    def kind(self) -> str:
        return self.name

    @property
    def described(self) -> dict[str, Parameter]:
        if self.weights is None:
            raise Refusal(f"`{self.name}` is not lehr's own. Name the file that defines it with --plugin.")
        return dict(self.weights)

    def parts(self, around: Surroundings) -> Parts:
        return {f"module.{name}": parameter for name, parameter in self.described.items()}

    def activation_bytes(self, width: int, workload: Workload) -> float:
        """A rough figure: each matrix's input, its output and a function of that."""
        matrices = (part for part in self.described.values() if part.role in ("hidden", "head"))
        values = ((part.shape[-1] + 2 * part.shape[-2]) * (part.active_experts or 1) for part in matrices)
        return workload.itemsize * sum(values)

    def traffic(self, width: int, tensor: int, context: int) -> Traffic:
        return Traffic()


@dataclass(frozen=True)
class CustomMixerSpec(CustomLayerSpec, MixerSpec):
    @classmethod
    def from_keys(cls, keys: Keys, width: int) -> Self:
        return cls(keys["mixer"], frozen_options(keys.get("mixer_options")))

    def stated(self) -> dict[str, Any]:
        return {"mixer_options": dict(self.options)}

    def channels(self, width: int) -> int:
        return width

    def independent_parts(self, width: int) -> tuple[int, str]:
        return 1, f"`{self.name}`, which lehr cannot split"


@dataclass(frozen=True)
class CustomFeedForwardSpec(CustomLayerSpec, FeedForwardLayerSpec):
    size: int = 0

    @classmethod
    def from_keys(cls, keys: Keys, width: int) -> Self:
        return cls(keys["ffn"], frozen_options(keys.get("ffn_options")), size=keys["ffn_size"])

    def stated(self) -> dict[str, Any]:
        return {"ffn_size": self.size, "ffn_options": dict(self.options)}
