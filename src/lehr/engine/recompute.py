"""Activation checkpointing: a block lets activations go, and recomputes the same bits going backward."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from lehr.config.run import Recompute
from lehr.model.layers import extend
from lehr.model.network import Network

# What `selective` keeps: the results of products, attention and scans, and of exchanges between devices.
# And the order of a mixture's tokens, which the kept products are in: a compiler may round a score otherwise
# when it recomputes it.
_COSTLY = (
    "mm",
    "grouped_product",
    "frozen_product",
    "adapted_linear",
    "sort",
    "addmm",
    "_scaled_mm",
    "_linear_pointwise",
    "attention",
    "scan",
    "delta_carry",
    "fla_delta_rule",
    "flex_attention",
    "reduce_scatter_tensor",
    "all_to_all_single",
)


def _policy(
    lora_rank: int, context: Any, operator: Any, *arguments: Any, **keywords: Any
) -> CheckpointPolicy:
    name = operator.__name__.partition(".")[0]
    if name in ("mm", "grouped_product") and arguments[0].shape[-1] == lora_rank:
        return CheckpointPolicy.PREFER_RECOMPUTE  # an adapter's output is cheap, and as large as its layer's
    is_costly = name in _COSTLY or name.startswith("_scaled_dot_product")
    return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE


class Recomputed(nn.Module):
    """Extends any block."""

    checkpoint_options: dict[str, Any]

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return super().forward(*inputs, **keywords)
        return checkpoint(super().forward, *inputs, **self.checkpoint_options, **keywords)


def recompute(model: Network, how: Recompute, lora_rank: int = 0) -> None:
    """`full` keeps only each block's input."""
    if how == "none":
        return
    # lehr's dropout is keyed, so only for a plain module must a generator be wound back.
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": bool(model.spec.custom_layers)}
    if how == "selective":
        options["context_fn"] = partial(create_selective_checkpoint_contexts, partial(_policy, lora_rank))
    for block in model.own_blocks():
        extend(block, Recomputed, checkpoint_options=options)
