"""The run file's section on what is minimised."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from lehr.values import CodeName, Factor, Option

NEXT_TOKEN = "next_token"


@dataclass(frozen=True)
class Term:
    shorthand: ClassVar[str] = "weight"

    weight: Factor = 1.0  # the factor on this term in the loss; at 0 it is only logged
    options: dict[str, Option] | None = None  # further arguments for the plugin that computes the term


@dataclass(frozen=True)
class Objective:
    shorthand: ClassVar[str] = "name"

    # The objective; `next_token` is the cross-entropy of each target.
    name: Annotated[str, CodeName((NEXT_TOKEN,))] = NEXT_TOKEN
    options: dict[str, Option] | None = None  # arguments for a plugin's objective
    terms: dict[str, Term] | None = None  # extra loss terms, each under the name of its plugin
