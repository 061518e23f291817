"""The run file's sections on what the first step starts from."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from lehr.errors import Refusal
from lehr.values import FilePath, Positive


@dataclass(frozen=True)
class Init:
    shorthand: ClassVar[str] = "std"

    # The standard deviation of normal matrices and tables, in place of lehr's own scheme.
    std: Positive | None = None
    # The standard deviation of the matrices that end a mixer or a feed-forward layer.
    output_std: Positive | None = None
    # What is done with trained weights' layers beyond `model.layers`.
    surplus_layers: Literal["refuse", "drop"] = "refuse"

    def __post_init__(self) -> None:
        if self.output_std and not self.std:
            raise Refusal("has no effect without `std`. Add that.", "output_std")


@dataclass(frozen=True)
class TakeOver:
    """A checkpoint of transformers' Trainer, whose run this one carries on."""

    shorthand: ClassVar[str] = "path"

    path: FilePath  # a checkpoint-N folder of transformers' Trainer
    phase: str | None = None  # the phase in which the Trainer began to count its steps
