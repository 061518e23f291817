"""Which experts each token goes to, and with what weights. All of it is in fp32."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.model.layers import empty
from lehr.spec.experts import ExpertsSpec


class Route(NamedTuple):
    experts: Tensor  # [tokens, active]
    weights: Tensor  # [tokens, active]


class Tally(NamedTuple):
    """One micro-batch's part in the balance of a layer."""

    loads: Tensor  # [experts], where the router puts its counts. Recomputation only puts the same again.
    prices: Tensor | None  # [experts]: the auxiliary loss of a token that gives one all its probability


class _WithLoss(torch.autograd.Function):
    """Adds a term to what is differentiated, without a way out of its block or its pipeline stage."""

    @staticmethod
    def forward(context: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones(())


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

    def forward(  # type: ignore[override]
        self, x: Tensor, bias: Tensor | None, counted: Tensor | None, tally: Tally | None = None
    ) -> Route:
        """`bias` steers the choice, but not the weights."""
        spec = self.spec
        logits = super().forward(x)
        scores = logits.sigmoid() if spec.router == "sigmoid" else logits.softmax(-1)
        chosen = _highest(scores.detach() if bias is None else scores.detach() + bias, spec.active)
        weights = scores.gather(1, chosen)
        if spec.normalises:
            weights = _normalised(weights)
        if tally is not None and counted is not None:
            ones = counted.long()[:, None].expand_as(chosen).flatten()
            tally.loads.copy_(torch.zeros_like(tally.loads).scatter_add_(0, chosen.flatten(), ones))
            if tally.prices is not None:
                probabilities = _normalised(scores) if spec.router == "sigmoid" else scores
                losses = (probabilities * tally.prices).sum(1)
                weights = _WithLoss.apply(weights, (losses * counted).sum())
        return Route(chosen, weights * spec.scale)


def _highest(scores: Tensor, count: int) -> Tensor:
    """Of equal scores the lower index wins, which `topk` does not promise. A sort is slower."""
    chosen = [scores.argmax(1, keepdim=True)]
    for _ in range(count - 1):
        scores = scores.scatter(1, chosen[-1], -torch.inf)
        chosen.append(scores.argmax(1, keepdim=True))
    return torch.cat(chosen, 1)


def _normalised(scores: Tensor) -> Tensor:
    return scores / (scores.sum(1, keepdim=True) + 1e-20)
