"""Recomputation: a block lets activations go and makes them again in the backward pass, to the same bits."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from lehr.config.run import Recompute
from lehr.model import Layout, Transformer
from lehr.model.transformer import Block

# What `selective` keeps: the results of products, attention and scans, and of exchanges between devices.
_COSTLY = (
    "mm",
    "addmm",
    "_linear_pointwise",
    "attention",
    "scan",
    "delta_carry",
    "flex_attention",
    "reduce_scatter_tensor",
    "all_to_all_single",
)


def _policy(context: Any, operator: Any, *arguments: Any, **keywords: Any) -> CheckpointPolicy:
    name = operator.__name__.partition(".")[0]
    is_costly = name in _COSTLY or name.startswith("_scaled_dot_product")
    return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE


class FullyRecomputed(Block):
    """Keeps only its input."""

    def forward(self, x: Tensor, layout: Layout, cache: Any = None) -> Tensor:
        if not torch.is_grad_enabled() or cache is not None:
            return super().forward(x, layout, cache)
        # Dropout is keyed, so no generator has to be wound back.
        return checkpoint(
            Block.forward, self, x, layout, use_reentrant=False, preserve_rng_state=False, **self._keeping()
        )

    def _keeping(self) -> dict[str, Any]:
        return {}


_selective_contexts = partial(create_selective_checkpoint_contexts, _policy)


class SelectivelyRecomputed(FullyRecomputed):
    def _keeping(self) -> dict[str, Any]:
        return {"context_fn": _selective_contexts}


def recompute(model: Transformer, how: Recompute | None) -> None:
    for block in model.blocks if how in ("full", "selective") else ():
        block.__class__ = FullyRecomputed if how == "full" else SelectivelyRecomputed
