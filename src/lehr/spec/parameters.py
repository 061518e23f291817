"""A parameter, described without torch: its shape, its role, how it starts and how it is split."""

import math
from dataclasses import dataclass
from typing import Literal

# What a parameter does decides its optimizer, learning rate and weight decay. A tied table is the head.
Role = Literal["hidden", "embedding", "head", "norm", "bias", "state", "adapter", "buffer", "router"]


@dataclass(frozen=True)
class Start:
    """The distribution of a parameter's first values. `lehr.model.initialise` draws from it."""

    kind: Literal["constant", "signs", "normal", "uniform", "log_count", "decay_rate", "time_step", "own"]
    scale: float = 1.0


ZEROS = Start("constant", 0.0)
ONES = Start("constant", 1.0)
OWN = Start("own")  # as the module's own constructor leaves it


def normal(inputs: int, scale: float = 1.0) -> Start:
    """At a scale of 1, a product keeps the size of its input."""
    return Start("normal", inputs**-0.5 * scale)


def uniform(inputs: int) -> Start:
    return Start("uniform", inputs**-0.5)


@dataclass(frozen=True)
class Split:
    """How tensor parallelism cuts a parameter."""

    dim: int
    heads: int | None = None  # if the ranks do not divide these, each keeps the whole parameter


BY_OUTPUTS = Split(0)
BY_INPUTS = Split(1)


@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]
    role: Role
    start: Start = OWN
    split: Split | None = None
    is_output: bool = False  # a matrix that ends a mixer or a feed-forward layer
    is_narrow: bool = False  # of so low a rank that an adapter would save nothing
    is_trainable: bool = True
    exact_type: str | None = None  # torch's name for that of a buffer which no export rounds, or a frozen one
    active_experts: int = 0  # in a stack of [experts, outputs, inputs]: the matrices that one token meets
    takes_adapter: bool = True  # not where another program's code multiplies by it in a way of its own
    stays_fp32: bool = False  # even when frozen, as such code may read it outside of its layer
    is_joinable: bool = False  # one of the matrices that `projections: joined` takes in one product
    is_hashed: bool = False  # the bigram table, whose rows belong to no one token

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rate_key(self) -> str:
        """Its key in `optimizer.multiples`. Without that one, its role's counts."""
        if self.is_hashed:
            return "bigram"
        return "output" if self.is_output else self.role

    @property
    def is_stack(self) -> bool:
        return self.active_experts > 0

    @property
    def active_size(self) -> int:
        """The weights that one token meets."""
        return self.size // self.shape[0] * self.active_experts if self.is_stack else self.size


Parameters = dict[str, Parameter]


def within(module: str, parameters: Parameters) -> Parameters:
    return {f"{module}.{name}": parameter for name, parameter in parameters.items()}
