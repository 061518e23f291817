"""LoRA (Hu et al., 2021): a frozen matrix learns through two thin ones, whose product an export adds in."""

import torch
from torch import Tensor

from lehr.config.run import Lora
from lehr.config.trainable import adapted
from lehr.model.layers import Linear, empty
from lehr.model.transformer import Transformer


def add_adapters(model: Transformer, lora: Lora | None) -> None:
    for name in adapted(lora, model.spec):
        layer = model.get_submodule(name)
        assert lora and isinstance(layer, Linear)
        outputs, inputs = layer.weight.shape
        with layer.weight.device:
            layer.lora_a, layer.lora_b = empty(lora.rank, inputs), empty(outputs, lora.rank)
        layer.lora_scale = lora.scale


@torch.no_grad()
def merged_weights(model: Transformer) -> dict[str, Tensor]:
    """Those of the plain model that computes the same. Merged ones are in main memory."""
    weights = {name: weight for name, weight in model.state_dict().items() if ".lora_" not in name}
    for name, layer in model.named_modules():
        if isinstance(layer, Linear) and layer.lora_a is not None:
            weights[f"{name}.weight"] = layer.merged().cpu()
    return weights
