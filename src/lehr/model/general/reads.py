"""Which weights a model of transformers reads outside of their own layer. Those must stay as it has them."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from lehr.model.general.calls import Caller, OwnCache
from lehr.model.general.library import Model
from lehr.model.general.stand_in import in_any_layer
from lehr.model.general.trials import LENGTH, drawn_ids
from lehr.spec.general import Caching


@torch.no_grad()
def read_outside(model: Model, caller: Caller, caching: Caching) -> set[str]:
    """Their names, for any layer. It is enough that a weight's type is read, as a cast follows."""
    ids = drawn_ids(model)
    with ExitStack() as hooks, _Reads() as reads:
        for layer in model.modules():
            hooks.enter_context(layer.register_forward_pre_hook(reads.enter))
            hooks.enter_context(layer.register_forward_hook(reads.leave, always_call=True))
        if caching == "none":
            caller.plain(ids)
        else:
            cache = OwnCache(takes_positions=caching == "own with positions")
            for part in ids.split(LENGTH - 1, 1):
                caller.cached(part, cache)
    return {in_any_layer(name) for name, weight in model.named_parameters() if id(weight) in reads.outside}


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.outside: set[int] = set()
        self._own: list[set[int]] = [set()]  # of each layer that is running, the innermost last

    def enter(self, layer: nn.Module, _: object) -> None:
        self._own.append({id(weight) for weight in layer.parameters(recurse=False)})

    def leave(self, *_: object) -> None:
        self._own.pop()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(isinstance(x, Tensor | torch.dtype) for x in tree_leaves(result)):
            read = {id(x) for x in tree_leaves((args, kwargs)) if isinstance(x, nn.Parameter)}
            self.outside |= read - self._own[-1]
        return result
