"""A frozen model, whole on this rank, that reads the student's rows."""

import threading
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from lehr.kernels.frozen_products import Frozen, times
from lehr.kernels.head_loss import scaled_and_capped
from lehr.kernels.products import row_multiple
from lehr.model.network import Network
from lehr.model.prefixes import PrefixTree
from lehr.model.transformer import Transformer


class Teacher:
    def __init__(self, model: Network, dtype: torch.dtype, shares_prefixes: bool = False) -> None:
        self._model = model
        self._dtype = dtype
        self._shares_prefixes = shares_prefixes
        # A CPU may run two micro-batches at once, and only lehr's own layers are known to keep no state.
        is_own = isinstance(model, Transformer) and not model.spec.custom_layers
        self._turn: AbstractContextManager = nullcontext() if is_own else threading.Lock()

    def read(self, ids: Tensor, starts: Tensor | None, labels: Tensor) -> Tensor:
        """Hidden states, at least where there is a target. They round as the student's do in training."""
        model = self._model
        is_narrow = self._dtype != torch.float32
        precision = torch.autocast(ids.device.type, self._dtype, cache_enabled=False) if is_narrow else None
        with self._turn, precision or nullcontext():
            if self._shares_prefixes and isinstance(model, Transformer):
                return model.forward_tree(PrefixTree.of(ids, starts, labels, row_multiple(self._dtype)))
            return model(ids, starts)

    def logits(self, hidden: Tensor, ids: slice) -> Tensor:
        """For [rows, channels], and those of these ids that it has."""
        model = self._model
        if model.head_weight is None:
            return hidden[:, ids].to(self._dtype).contiguous()
        logits = times(hidden.to(self._dtype), Frozen.of(model.head_weight[ids]), transposed=True)
        if model.head_bias is not None:
            logits.add_(model.head_bias[ids])
        return scaled_and_capped(logits, model.spec.logit_scale, model.spec.logit_cap)
