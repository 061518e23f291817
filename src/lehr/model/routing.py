"""Which experts each token goes to, and with what weights. All of it is in fp32."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.model.layers import empty
from lehr.spec.experts import ExpertsSpec


class Route(NamedTuple):
    experts: Tensor  # [tokens, active]
    weights: Tensor  # [tokens, active]


class Projection(nn.Module):
    """In fp32 whatever the run's precision, as rounding would flip close choices."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = empty(outputs, inputs)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_meta:
            return F.linear(x.float(), self.weight.float())
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x.float(), self.weight.float())


class Router(Projection):
    def __init__(self, spec: ExpertsSpec, width: int) -> None:
        super().__init__(width, spec.experts)
        self.spec = spec

    def forward(self, x: Tensor, bias: Tensor | None, counted: Tensor | None) -> Route:  # type: ignore[override]
        """`bias` steers the choice, but not the weights. Of equal scores the lower index wins."""
        spec = self.spec
        logits = super().forward(x)
        scores = logits.sigmoid() if spec.router == "sigmoid" else logits.softmax(-1)
        steered = scores.detach() if bias is None else scores.detach() + bias
        chosen = steered.argsort(dim=-1, descending=True, stable=True)[:, : spec.active]
        weights = scores.gather(1, chosen)
        if spec.normalises:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return Route(chosen, weights * spec.scale)
