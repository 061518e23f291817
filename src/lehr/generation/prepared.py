"""A twin of a model for one call's generation, whose matrices are cast or laid out once.

It shares all else with the model, and leaves that as it is.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from lehr.config.frozen import SCALES
from lehr.kernels.decoding import Adapter, FusedBlock, KeyValuePool, Matrix, PackedMatrix, can_pack
from lehr.kernels.head_loss import scaled_and_capped
from lehr.model.attention import Attention
from lehr.model.custom import CustomFeedForward
from lehr.model.experts import StackedLinear
from lehr.model.frozen import HoldsFrozen
from lehr.model.layers import Linear, RMSNorm
from lehr.model.lora import Adapted
from lehr.model.mamba import Mamba
from lehr.model.mlp import FeedForward
from lehr.model.transformer import Block, Transformer
from lehr.spec.decoding import copies_all_weights

Module = TypeVar("Module", bound=nn.Module)

MAMBA_CALLS = ("x", "z", "out")  # of its other linear layers it reads the weights


class PreparedLinear(nn.Module):
    def __init__(self, matrix: Matrix | PackedMatrix) -> None:
        super().__init__()
        self.matrix = matrix

    def forward(self, x: Tensor) -> Tensor:
        return self.matrix(x)


class Preparer:
    def __init__(self, model: Transformer, dtype: torch.dtype) -> None:
        self._model = model
        self._dtype = dtype
        self._copies_all = copies_all_weights(model.spec, dtype.itemsize)

    def twin(self, module: Module) -> Module:
        twin = copy.copy(module)
        twin._modules = dict(module._modules)
        for name, child in module.named_children():
            if isinstance(child, Linear):
                is_called = name in MAMBA_CALLS or not isinstance(module, Mamba)
                if is_called and self._copies(
                    child.frozen().held if isinstance(child, HoldsFrozen) else child.weight
                ):
                    setattr(twin, name, PreparedLinear(self._layer(child)))
            elif not isinstance(child, CustomFeedForward):
                setattr(twin, name, self.twin(child))
        if isinstance(module, StackedLinear):
            twin._parameters = dict(module._parameters)
            for name, weight in module.named_parameters():
                if weight.dtype == torch.float32 and not name.endswith(SCALES):
                    setattr(twin, name, nn.Parameter(weight.to(self._dtype), requires_grad=False))
        return twin

    def head(self, vocab_size: int) -> Callable[[Tensor], Tensor]:
        """From hidden states to logits."""
        model = self._model
        if not self._copies(model.head_weight):
            return model.logits
        bias = None if model.head_bias is None else model.head_bias[:vocab_size]
        product = partial(self._matrix(model.head_weight[:vocab_size], bias, None), is_wide=True)
        return lambda hidden: scaled_and_capped(product(hidden), model.spec.logit_scale, model.spec.logit_cap)

    def _copies(self, held: Tensor) -> bool:
        return self._copies_all or held.dtype.itemsize > self._dtype.itemsize

    def _layer(self, layer: Linear) -> Matrix | PackedMatrix:
        weight = layer.frozen().widened(self._dtype) if isinstance(layer, HoldsFrozen) else layer.weight
        adapter = (
            Adapter(layer.lora_a, layer.lora_b * layer.lora_scale) if isinstance(layer, Adapted) else None
        )
        return self._matrix(weight, layer.bias, adapter)

    def _matrix(self, weight: Tensor, bias: Tensor | None, adapter: Adapter | None) -> Matrix | PackedMatrix:
        kind = PackedMatrix if can_pack(weight.shape, weight.device, self._dtype) else Matrix
        return kind(weight.detach(), bias, adapter, self._dtype)


def fused(block: Block, pool: KeyValuePool) -> FusedBlock | None:
    """Of a twin's block, if it is of the kind that the native kernels have whole."""
    mixer = block.mixer
    ffn = block.ffn
    if pool.record is None or not (isinstance(mixer, Attention) and isinstance(ffn, FeedForward)):
        return None
    layers = (mixer.q, mixer.k, mixer.v, mixer.out, ffn.gate, ffn.up, ffn.down)
    prepared = (getattr(layer, "matrix", None) for layer in layers)
    matrices = [matrix for matrix in prepared if isinstance(matrix, PackedMatrix)]
    norms = (block.mixer_norm, block.ffn_norm, mixer.q_norm, mixer.k_norm)
    epsilons = {norm.eps for norm in norms if isinstance(norm, RMSNorm)}
    is_usual = (
        len(matrices) == len(layers)
        and ffn.activation == "silu"
        and not (
            mixer.gate or mixer.norm_across_heads or mixer.query_scale or pool.spec.rope_scaling.query_growth
        )
        and block.residual
        and block.residual_scale == 1
        and not block.post_norm
        and all(isinstance(norm, nn.Identity) for norm in (block.mixer_out_norm, block.ffn_out_norm))
        and all(isinstance(norm, RMSNorm) for norm in norms[:2])
        and all(isinstance(norm, RMSNorm | nn.Identity) for norm in norms[2:])
        and len(epsilons) == 1
    )
    if not is_usual:
        return None
    gains = [norm.gain.float().contiguous() if isinstance(norm, RMSNorm) else None for norm in norms]
    return FusedBlock(pool, matrices, gains, *epsilons)
