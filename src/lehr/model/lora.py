"""LoRA (Hu et al., 2021): a frozen matrix learns through two thin ones, whose product an export adds in."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from lehr.config import ModelSpec
from lehr.config.run import Lora
from lehr.config.trainable import adapted
from lehr.model.layers import Linear, empty, merged
from lehr.model.transformer import Transformer


def add_adapters(model: Transformer, lora: Lora | None) -> None:
    for name in adapted(lora, model.spec):
        layer = model.get_submodule(name)
        assert lora and isinstance(layer, Linear)
        outputs, inputs = layer.weight.shape
        with layer.weight.device:
            layer.lora_a, layer.lora_b = empty(lora.rank, inputs), empty(outputs, lora.rank)
        layer.lora_scale = lora.scale


class MergedWeights(Mapping[str, Tensor]):
    """Those of the plain model that computes the same, each made when it is asked for."""

    def __init__(self, spec: ModelSpec, lora: Lora | None, fetch: Callable[[str], Tensor]) -> None:
        self._names, self._fetch = spec.parameters(), fetch
        self._adapted, self._scale = set(adapted(lora, spec)), lora.scale if lora else 0.0

    def __getitem__(self, name: str) -> Tensor:
        if (layer := name.removesuffix(".weight")) not in self._adapted:
            return self._fetch(name)
        lora_a, lora_b = (self._fetch(f"{layer}.lora_{part}") for part in "ab")
        return merged(self._fetch(name), lora_a, lora_b, self._scale)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@torch.no_grad()
def merged_weights(model: Transformer) -> dict[str, Tensor]:
    """Those of the plain model that computes the same. Merged ones are in main memory."""
    weights = {name: weight for name, weight in model.state_dict().items() if ".lora_" not in name}
    for name, layer in model.named_modules():
        if isinstance(layer, Linear) and layer.lora_a is not None:
            weights[f"{name}.weight"] = layer.merged().cpu()
    return weights
