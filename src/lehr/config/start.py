"""The run file's sections on what the first step starts from."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from lehr.errors import Refusal
from lehr.values import FilePath, Positive


@dataclass(frozen=True)
class Init:
    shorthand: ClassVar[str] = "std"

    std: Positive | None = None  # of normal matrices and tables, in place of lehr's own scheme
    output_std: Positive | None = None  # of the matrices that end a mixer or a feed-forward part
    surplus_layers: Literal["refuse", "drop"] = "refuse"  # of trained weights, beyond `model.layers`

    def __post_init__(self) -> None:
        if self.output_std and not self.std:
            raise Refusal("has no effect without `std`. Add that.", "output_std")


@dataclass(frozen=True)
class TakeOver:
    """A checkpoint of transformers' Trainer, whose run this one carries on."""

    shorthand: ClassVar[str] = "path"

    path: FilePath  # a checkpoint-N folder
    phase: str | None = None  # in which the Trainer began to count its steps
