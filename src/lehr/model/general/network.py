"""A model of transformers as a `Network`. Its spec says which ways of calling it are right."""

from collections.abc import Callable, Mapping
from typing import Self

from torch import Tensor, nn

from lehr.config.optimizer import FrozenType
from lehr.model.custom import History, by_document
from lehr.model.frozen import hold_frozen
from lehr.model.general import library
from lehr.model.general.calls import Caller, OwnCache
from lehr.model.general.documents import by_length
from lehr.model.general.frozen import mixin_for
from lehr.model.general.kernels import WithCpuKernels
from lehr.model.layers import extend
from lehr.model.network import Cache, Network
from lehr.spec.general import GeneralSpec, config_of


class GeneralModel(Network):
    """Its weights are on the meta device, until `materialise`."""

    spec: GeneralSpec

    def __init__(self, spec: GeneralSpec, frozen: Mapping[str, FrozenType] | None = None) -> None:
        super().__init__(spec)
        self.inner = library.outline(config_of(spec))
        if frozen:
            hold_frozen(self.inner, spec.parameters(), frozen, mixin_for)
        self._caller = Caller(self.inner, spec.fuses_head)
        for block in self.own_blocks():
            extend(block, WithCpuKernels)

    @property
    def module(self) -> nn.Module:
        return self.inner

    @property
    def head_weight(self) -> Tensor | None:
        return self._caller.head.weight if self._caller.head else None

    @property
    def head_bias(self) -> Tensor | None:  # type: ignore[override]
        return self._caller.head.bias if self._caller.head else None

    def own_blocks(self) -> list[nn.Module]:
        return [self.inner.get_submodule(name) for name in self.spec.block_names]

    def new_cache(self) -> Cache:
        if self.spec.caching == "none":
            return Cache([History(limit=self.spec.position_table)])
        takes_positions = self.spec.caching == "own with positions"
        return Cache([OwnCache(takes_positions, self.spec.steady_positions)])

    def forward(
        self,
        ids: Tensor,
        starts: Tensor | None = None,
        cache: Cache | None = None,
        keys: Tensor | None = None,
        hidden: Tensor | None = None,
    ) -> Tensor:
        caller = self._caller
        if cache is not None:
            kept = cache.mixers[0]
            return kept.run(caller.plain, ids) if isinstance(kept, History) else caller.cached(ids, kept)
        if starts is None:
            return caller.plain(ids)
        if self.spec.packs:
            return caller.packed(ids, starts)
        # Under FSDP, all ranks must call a block equally often.
        is_sharded = any(hasattr(block, "unshard") for block in self.own_blocks())
        return (by_document if is_sharded else by_length)(caller.plain, ids, starts)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Off the meta device, torch gives a tied weight a tensor of its own in each module."""
        first_names: dict[int, str] = {}
        named = self.named_parameters(remove_duplicate=False)
        sources = {name: first_names.setdefault(id(weight), name) for name, weight in named}
        super()._apply(fn, recurse)
        for name, source in sources.items():
            path, _, key = name.rpartition(".")
            self.get_submodule(path).register_parameter(key, self.get_parameter(source))
        return self
