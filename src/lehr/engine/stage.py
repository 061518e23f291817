"""The layers that a rank runs in a row, in the run's precision: without a pipeline, the whole model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.profiler import record_function

from lehr.data.batch import Batch
from lehr.kernels.native import library
from lehr.kernels.products import row_multiple
from lehr.model.network import Network
from lehr.model.prefixes import PrefixTree
from lehr.model.routing import Tally
from lehr.model.transformer import Transformer
from lehr.objectives.head import Head, HeadKernels
from lehr.values import IGNORED

Result = TypeVar("Result")


class Rows(NamedTuple):
    """A batch or a micro-batch on the device. See `Batch`."""

    ids: Tensor
    labels: Tensor
    starts: Tensor | None
    keys: Tensor | None
    sources: Tensor | None
    counted: Tensor | None  # only where experts are balanced
    given: Mapping[str, Tensor]

    @classmethod
    def of(cls, batch: Batch, device: torch.device, is_counted: bool = False) -> "Rows":
        def placed(array: np.ndarray) -> Tensor:
            tensor = torch.from_numpy(array)
            if device.type == "cuda":
                return tensor.pin_memory().to(device, non_blocking=True)
            return tensor.to(device)

        counted = batch.counted if is_counted else None
        arrays = (
            batch.input_ids,
            batch.labels,
            batch.starts,
            batch.keys,
            batch.sources,
            counted,
            batch.given,
        )
        return cls._make(arrays)._mapped(placed)

    def split(self, size: int) -> list["Rows"]:
        return [
            self._mapped(itemgetter(slice(first, first + size))) for first in range(0, len(self.ids), size)
        ]

    def padded(self, rows: int) -> "Rows":
        """To this many, with rows that have no target and no token that counts."""

        def pad(x: Tensor, value: int = 0) -> Tensor:
            return torch.cat([x, x.new_full((rows - len(x), *x.shape[1:]), value)])

        return self._mapped(pad)._replace(labels=pad(self.labels, IGNORED))

    def for_head(self, own_targets: Callable[[Tensor, int], Tensor]) -> "Rows":
        """With the labels, and all else that goes by position, cut to what this rank's head sees."""
        given = {name: own_targets(x, 0) if x.ndim > 1 else x for name, x in self.given.items()}
        return self._replace(labels=own_targets(self.labels, IGNORED), given=given)

    def _mapped(self, change: Callable[[Any], Tensor]) -> "Rows":
        tensors = [None if x is None else change(x) for x in self[:-1]]
        return Rows._make([*tensors, {name: change(x) for name, x in self.given.items()}])


# What the last stage makes of its hidden states.
Finish = Callable[[Tensor, Head, Rows], Result]


class Stage(nn.Module):
    new_tallies: Callable[[range], dict[int, Tally]]  # the engine's, for rows that are counted

    def __init__(self, model: Network, head_kernels: HeadKernels, index: int = 0) -> None:
        super().__init__()
        self.model = model
        self.index = index
        self.head_kernels = head_kernels
        self.compiles = False
        self._was_compiled = False

    def forward(self, hidden: Tensor | None, rows: Rows, finish: Finish[Result]) -> Tensor | Result:
        """The first stage embeds the ids. The last ends in the loss, while FSDP has the head at hand."""
        model = self.model
        is_as_in_training = torch.is_grad_enabled() or library.is_in_use()
        given: dict[str, Any] = {"keys": rows.keys, "hidden": None if model.is_first else hidden}
        if rows.counted is not None and isinstance(model, Transformer):
            given |= {"counted": rows.counted, "tallies": self.new_tallies(model.layers)}
        with record_function("lehr.forward"), self._precision(rows.ids.device):
            if model.kernels.prefixes == "shared" and isinstance(model, Transformer) and is_as_in_training:
                multiple = row_multiple(self.head_kernels.scoring.dtype)
                hidden = model.forward_tree(PrefixTree.of(rows.ids, rows.starts, rows.labels, multiple))
            else:
                hidden = model(rows.ids, rows.starts, **given)
        if not model.is_last:
            return hidden.contiguous()
        with record_function("lehr.head"):
            return finish(hidden, Head.of(model, self.head_kernels), rows)

    def use_compiler(self, compiles: bool) -> None:
        """Block by block: equal blocks share one graph, so the wait does not grow with depth."""
        self.compiles = compiles
        if self._was_compiled or not compiles:
            return
        import torch._dynamo

        torch._dynamo.config.recompile_limit = 256  # each shape of micro-batch is one; past it torch gives up
        # torch's cache would hand a graph that was cut for one width of vectors to a CPU with another.
        tag = torch.compiler.config.cache_key_tag
        instructions = torch.backends.cpu.get_cpu_capability()
        torch.compiler.config.cache_key_tag = tag.removesuffix(instructions) + instructions
        for block in self.model.own_blocks():
            block.compile(dynamic=False, fullgraph=not self.model.spec.custom_layers)
        if self.model.device.type != "cpu":
            self.head_kernels = self.head_kernels.compiled()
        self._was_compiled = True

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        """For work that is too short to earn graphs of its own. FlexAttention is fast only when compiled."""
        kernels = self.model.kernels
        self.model.kernels = replace(kernels, masked_attention="portable")
        try:
            with torch.compiler.set_stance("force_eager") if self._was_compiled else nullcontext():
                yield
        finally:
            self.model.kernels = kernels

    def _precision(self, device: torch.device) -> AbstractContextManager:
        dtype = self.head_kernels.scoring.dtype
        if dtype == torch.float32:
            return nullcontext()
        # A micro-batch uses each weight once, and threads would share the cache.
        return torch.autocast(device.type, dtype, cache_enabled=False)
