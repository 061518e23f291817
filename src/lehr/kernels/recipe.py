"""How to make a tensor again from others that the backward pass keeps anyway.

A norm's and an activation's results take a third of a block's memory, and one sweep to compute.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Recipe(NamedTuple):
    make: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]


def made_by(make: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`make(*inputs)`, with its recipe. `make` must keep its inputs, and repeat exactly."""
    result = make(*inputs)
    if result.requires_grad:
        vars(result)["recipe"] = Recipe(make, inputs)
    return result


def recipe_of(x: Tensor) -> Recipe:
    """Without one, or after a change in place, it is its own."""
    recipe = vars(x).get("recipe")
    return recipe if recipe and not x._version else Recipe(lambda same: same, (x,))
