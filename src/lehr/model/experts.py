"""A mixture of experts: tokens are routed, sorted by expert, multiplied in groups and summed again."""

import torch
from torch import Tensor, nn

from lehr.kernels.grouped import grouped_linear
from lehr.kernels.permute import permuted
from lehr.model.layers import empty, in_product_type
from lehr.model.mlp import FeedForward, activated
from lehr.model.routing import Projection, Router
from lehr.model.sequence import SequenceInfo
from lehr.spec.experts import ExpertsSpec
from lehr.spec.layer import Surroundings


class StackedLinear(nn.Module):
    """One matrix for each expert."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = empty(experts, outputs, inputs)

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        return grouped_linear(x, self.weight, counts)


class Experts(nn.Module):
    def __init__(self, spec: ExpertsSpec, width: int) -> None:
        super().__init__()
        self.activation = spec.activation
        self.gate = StackedLinear(spec.experts, width, spec.size) if spec.gated else None
        self.up = StackedLinear(spec.experts, width, spec.size)
        self.down = StackedLinear(spec.experts, spec.size, width)

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        """`x` has `counts[0]` rows for the first expert, then those for the second, and so on."""
        gate = None if self.gate is None else self.gate(x, counts)
        return self.down(activated(self.activation, gate, self.up(x, counts)), counts)


class Mixture(nn.Module):
    balance_bias: Tensor | None

    def __init__(self, spec: ExpertsSpec, around: Surroundings) -> None:
        super().__init__()
        self.spec = spec
        self.router = Router(spec, around.width)
        self.experts = Experts(spec, around.width)
        self.register_buffer("balance_bias", torch.empty(spec.experts) if spec.balance == "bias" else None)
        self.shared = FeedForward(spec.shared, around) if spec.shared else None
        self.shared_gate = Projection(around.width, 1) if spec.shared_gate else None

    def forward(self, x: Tensor, sequence: SequenceInfo) -> Tensor:
        tokens = x.flatten(0, 1)
        counted = None if sequence.counted is None else sequence.counted.flatten()
        route = self.router(tokens, self.balance_bias, counted, sequence.tally)
        mixed = self._routed(tokens, route.experts, route.weights).view(x.shape)
        if self.shared is not None:
            shared = self.shared(x)
            mixed = mixed + (shared if self.shared_gate is None else shared * self.shared_gate(x).sigmoid())
        return mixed.to(x.dtype)

    def _routed(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.new_zeros(self.spec.experts).scatter_add_(0, chosen.flatten(), torch.ones_like(order))
        inverse = order.argsort()
        outputs = self.dispatch(permuted(in_product_type(tokens), order, inverse, self.spec.active), counts)
        by_token = permuted(outputs, inverse, order).unflatten(0, chosen.shape)
        return (by_token * weights[..., None]).sum(1)

    def dispatch(self, x: Tensor, counts: Tensor) -> Tensor:
        """Each row through its expert, wherever that lies."""
        return self.experts(x, counts)
