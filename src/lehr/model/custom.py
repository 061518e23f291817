"""Plain modules as lehr's layers, or as the whole model.

Such a module need know nothing of packed documents or of caches. Unless it takes `starts`, each document
gets a row of its own, and generation runs it on all the text so far.
"""

import copy
import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lehr.errors import Refusal
from lehr.model.network import Cache, Network
from lehr.model.seeding import seeded
from lehr.model.sequence import SequenceInfo, positions_in_documents
from lehr.model.squared_relu import SquaredRelu
from lehr.plugins import Plugins, accepts
from lehr.spec.block import FEED_FORWARDS, MIXERS
from lehr.spec.custom import CustomFeedForwardSpec, CustomLayerSpec
from lehr.spec.module import ModuleSpec

# lehr's own feed-forward layers that need no spec. Each is built as a plugin's is.
PLAIN_FEED_FORWARDS: dict[str, Callable[..., nn.Module]] = {"squared_relu": SquaredRelu}


def is_built_in(spec: CustomLayerSpec) -> bool:
    return isinstance(spec, CustomFeedForwardSpec) and spec.name in PLAIN_FEED_FORWARDS


def layer_factory(spec: CustomLayerSpec, plugins: Plugins) -> Callable[..., nn.Module]:
    if is_built_in(spec):
        return PLAIN_FEED_FORWARDS[spec.name]
    built_in = [*FEED_FORWARDS, *PLAIN_FEED_FORWARDS] if isinstance(spec, CustomFeedForwardSpec) else MIXERS
    return plugins.find(spec.name, built_in=built_in).code


def build_layer(spec: CustomLayerSpec, width: int, plugins: Plugins, seed: str) -> nn.Module:
    factory = layer_factory(spec, plugins)
    if isinstance(factory, nn.Module):
        raise Refusal(f"`{spec.name}` is one module, and each block needs its own. Pass its class.")
    options = dict(spec.options)
    if isinstance(spec, CustomFeedForwardSpec) and accepts(factory, "ffn_size"):
        options["ffn_size"] = spec.size
    return _build(spec.name, lambda: factory(width, **options), seed)


def build_module(spec: ModuleSpec, plugins: Plugins, seed: int) -> nn.Module:
    factory = plugins.find(spec.module.name).code
    options = dict(spec.module.options)
    if isinstance(factory, nn.Module):
        if options:
            raise Refusal(f"`{spec.module.name}` is built already, so it takes no options. Pass its class.")
        return copy.deepcopy(factory).cpu().float()  # the next run starts from the same weights
    if accepts(factory, "vocab_size"):
        options = {"vocab_size": spec.vocab_size} | options
    elif _needs_positional(factory, options):
        return _build(spec.module.name, lambda: factory(spec.vocab_size, **options), str(seed))
    return _build(spec.module.name, lambda: factory(**options), str(seed))


def _needs_positional(factory: Callable[..., Any], options: dict[str, Any]) -> bool:
    first = next(iter(inspect.signature(factory).parameters.values()), None)
    if first is None or first.name in options:
        return False
    return first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD) and first.default is first.empty


def _build(name: str, construct: Callable[[], Any], seed: str) -> nn.Module:
    """On the CPU, so that its own initial weights are the same for every device."""
    with torch.device("cpu"), seeded(seed):
        module = construct()
    if not isinstance(module, nn.Module):
        raise Refusal(f"`{name}` gives a {type(module).__name__}. Return a torch.nn.Module.")
    return module.float()


@dataclass
class History:
    """The cache of a module that has none: all its inputs so far."""

    inputs: Tensor | None = None
    limit: int | None = None  # the most positions that the module takes

    def run(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        self.inputs = x if self.inputs is None else torch.cat([self.inputs, x], 1)
        if self.limit:
            self.inputs = self.inputs[:, -self.limit :]
        return function(self.inputs)[:, -x.shape[1] :]

    def keep(self, rows: Tensor) -> None:
        if self.inputs is not None:
            self.inputs = self.inputs[rows]


def flat_starts(starts: Tensor) -> Tensor:
    """Of all rows in one, where each row begins a document too."""
    opens = starts.clone()
    opens[:, 0] = True
    return opens.flatten()


def by_document(function: Callable[[Tensor], Tensor], x: Tensor, starts: Tensor) -> Tensor:
    """Gives each document a row, padded on the right, where a causal function does not see it."""
    opens = flat_starts(starts)
    places = torch.arange(len(opens), device=x.device)
    documents = opens.cumsum(0) - 1
    positions = positions_in_documents(places, opens)
    rows = x.new_zeros(int(documents[-1]) + 1, int(positions.max()) + 1, *x.shape[2:])
    rows[documents, positions] = x.flatten(0, 1)
    return function(rows)[documents, positions].unflatten(0, x.shape[:2])


def _isolating(
    function: Callable[..., Tensor], takes_starts: bool, x: Tensor, starts: Tensor | None
) -> Tensor:
    if starts is None:
        return function(x)
    return function(x, starts=starts) if takes_starts else by_document(function, x, starts)


class CustomFeedForward(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor, keys: Tensor | None = None) -> Tensor:
        return self.module(x)


class CustomMixer(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self._takes_starts = accepts(module.forward, "starts")

    def new_cache(self) -> History:
        return History()

    def forward(self, x: Tensor, sequence: SequenceInfo, cache: History | None) -> Tensor:
        if cache is not None:
            return cache.run(self.module, x)
        return _isolating(self.module, self._takes_starts, x, sequence.starts)


class CustomModel(Network):
    """`forward(ids)` gives logits. One with `hidden_states(ids)` and a linear `head` gets the fused loss."""

    def __init__(self, spec: ModuleSpec, module: nn.Module, longest_row: int | None = None) -> None:
        super().__init__(spec)
        self.inner = module
        self._longest_row = longest_row
        self._is_fused = hasattr(module, "hidden_states") and isinstance(
            getattr(module, "head", None), nn.Linear
        )
        self._blocks = _blocks_of(module)  # now, as FSDP will put other parameters in
        self._takes_starts = accepts(self._entry if self._is_fused else module.forward, "starts")

    @property
    def module(self) -> nn.Module:
        return self.inner

    @property
    def head_weight(self) -> Tensor | None:
        return self.inner.get_submodule("head").weight if self._is_fused else None  # type: ignore[return-value]

    @property
    def head_bias(self) -> Tensor | None:  # type: ignore[override]
        return self.inner.get_submodule("head").bias if self._is_fused else None  # type: ignore[return-value]

    def own_blocks(self) -> list[nn.Module]:
        return self._blocks

    def new_cache(self) -> Cache:
        return Cache([History(limit=self._longest_row)])

    def forward(
        self,
        ids: Tensor,
        starts: Tensor | None = None,
        cache: Cache | None = None,
        keys: Tensor | None = None,
        hidden: Tensor | None = None,
    ) -> Tensor:
        if cache is not None:
            return cache.mixers[0].run(self._run, ids)
        return _isolating(self._run, self._takes_starts, ids, starts)

    @property
    def _entry(self) -> Any:
        return self.inner.hidden_states if self._is_fused else self.inner

    def _run(self, ids: Tensor, **starts: Tensor) -> Tensor:
        return logits_in(self._entry(ids, **starts))


def _blocks_of(model: nn.Module) -> list[nn.Module]:
    """The entries of its largest `ModuleList`, if they share no weight."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        return []
    blocks = max(lists, key=lambda found: sum(x.numel() for x in found.parameters()))
    inside = [id(weight) for block in blocks for weight in block.parameters()]
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    are_apart = all(uses[weight] == 1 for weight in inside)
    have_forward = not any(isinstance(block, nn.ModuleList | nn.ModuleDict) for block in blocks)
    return list(blocks) if are_apart and have_forward else []


def logits_in(result: Any) -> Any:
    """Models also return them as `.logits`, or first in a tuple."""
    if hasattr(result, "logits"):
        return result.logits
    return result[0] if isinstance(result, tuple) else result
