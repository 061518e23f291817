"""Parameters' names in other programs, as substitutions that are applied in turn."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from lehr.spec.model import ModelSpec
from lehr.spec.parameters import Parameters

Renames = Sequence[tuple[str, str]]

EACH_EXPERT = "*"  # in the name of a stack that is stored as one tensor for each expert, with its number

# The names in Mamba's published code, which other programs follow but for `a_log` and `skip`.
PUBLISHED_MAMBA: Renames = (
    (r"\.mixer\.[xz]\.", ".mixer.in_proj."),
    (r"\.mixer\.(dt_in|b|c)\.", ".mixer.x_proj."),
    (r"\.mixer\.conv_", ".mixer.conv1d."),
    (r"\.mixer\.dt_out\.", ".mixer.dt_proj."),
    (r"\.mixer\.dt_bias", ".mixer.dt_proj.bias"),
    (r"\.mixer\.out\.", ".mixer.out_proj."),
)


@dataclass(frozen=True)
class Naming:
    """How another program stores lehr's parameters. Those that get the same name are fused, row after row."""

    renames: Renames = ()
    mixer_renames: Mapping[str, Renames] = field(default_factory=dict)  # by the layer's kind; applied first
    # Regular expressions that are searched for in the other program's names.
    transposed: str | None = None  # stored as [inputs, outputs]
    fused_by_head: str | None = None  # the parts take turns within each head
    # Further renames, any of which a file may follow. With all, the names are those of transformers' modules.
    variants: tuple[Renames, ...] = ()
    # Parameters that the other program has larger than this model, or in addition. Zeros fill them up.
    padded: Callable[[ModelSpec], Parameters] = lambda spec: {}

    def with_variants(self, *variants: Renames) -> Self:
        return replace(self, renames=(*self.renames, *(pair for variant in variants for pair in variant)))


def renamed(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def matches(pattern: str | None, name: str) -> bool:
    return pattern is not None and re.search(pattern, name) is not None
