"""What the engine needs of any model: hidden states for a batch, the head, its blocks and its weights."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.config.run import Kernels
from lehr.kernels.frozen_products import Frozen, frozen_product
from lehr.kernels.head_loss import scaled_and_capped
from lehr.model.layers import in_product_type
from lehr.spec.model import ModelSpec
from lehr.spec.parameters import Parameter

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Cache:
    """What generation keeps of the tokens so far. Each mixer decides what its entry holds."""

    mixers: list[Any]
    length: int = 0
    ids: Tensor | None = None  # the tokens themselves, for a model that may have to read them again
    last: Tensor | None = None  # [rows, 1]: the latest of them

    @property
    def can_keep_rows(self) -> bool:
        return all(getattr(mixer, "can_keep_rows", True) for mixer in self.mixers)

    def keep(self, rows: Tensor) -> None:
        """Those rows, in that order and as often as they are named."""
        for mixer in self.mixers:
            mixer.keep(rows)
        if self.ids is not None:
            self.ids = self.ids[rows]
        if self.last is not None:
            self.last = self.last[rows]


def type_of(parameter: Parameter, floating: torch.dtype = torch.float32) -> torch.dtype:
    return getattr(torch, parameter.exact_type) if parameter.exact_type else floating


def distinct_weights(module: nn.Module) -> dict[str, Tensor]:
    """Each parameter and each buffer that is saved, live, and once even if it is tied."""
    first_names: dict[int, str] = {}
    tensors = module.state_dict(keep_vars=True)
    return {name: x for name, x in tensors.items() if first_names.setdefault(id(x), name) == name}


class Network(nn.Module, ABC):
    """`forward` stops before the head, so that the loss can be fused with it."""

    head_bias: Tensor | None
    is_first = True  # of a pipeline's stages: it embeds the ids
    is_last = True  # it ends in the head

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.kernels = Kernels()

    @abstractmethod
    def forward(
        self,
        ids: Tensor,
        starts: Tensor | None = None,
        cache: Cache | None = None,
        keys: Tensor | None = None,
        hidden: Tensor | None = None,
    ) -> Tensor:
        """Hidden states for [rows, length] ids.

        `starts` marks where isolated documents begin. `keys`, one for each row, turn dropout on and seed it.
        `hidden` comes from the stage before, where there is one.
        """

    @property
    @abstractmethod
    def head_weight(self) -> Tensor | None:
        """None where the hidden states are logits already."""

    @abstractmethod
    def own_blocks(self) -> Sequence[nn.Module]:
        """The units that are compiled, recomputed and sharded."""

    @abstractmethod
    def new_cache(self) -> Cache: ...

    @property
    def module(self) -> nn.Module:
        """The model as its author wrote it, whose names the checkpoints have."""
        return self

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def weights(self) -> dict[str, Tensor]:
        return distinct_weights(self.module)

    def logits(self, hidden: Tensor) -> Tensor:
        weight = self.head_weight
        if weight is None:
            return hidden
        if weight.dtype == hidden.dtype or weight.dtype == torch.float32:
            logits = F.linear(hidden, weight, self.head_bias)
        else:
            logits = frozen_product(in_product_type(hidden), Frozen.of(weight), transposed=True)
            logits = logits if self.head_bias is None else logits + self.head_bias
        return scaled_and_capped(logits, self.spec.logit_scale, self.spec.logit_cap)
