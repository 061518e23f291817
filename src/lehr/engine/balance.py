"""Keeps the experts' load even, by what the whole step has routed to each on all ranks together.

The counts are whole numbers and leave out padding, so micro-batches and layouts cannot change them. Every
rank has those of every layer.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from lehr.engine.placement import Placement
from lehr.engine.setup import Setup
from lehr.model.routing import Tally

Loads = Mapping[int, Tensor]  # by layer: the tokens that each expert got


class Balance:
    def __init__(self, setup: Setup, placement: Placement) -> None:
        self._mixtures = setup.spec.mixtures
        self._placement = placement
        self._ranks_with_the_same_rows = setup.execution.mesh.count("pipeline", "context", "tensor")
        self._shares = {  # of the last accepted step; before the first, zeros give no loss
            layer: torch.zeros(spec.experts, device=placement.device)
            for layer, spec in self._mixtures.items()
            if spec.balance == "loss"
        }
        self._priced = setup.balanced & self._shares.keys()
        weights = placement.weights()
        names = {layer: f"blocks.{layer}.ffn.balance_bias" for layer in setup.balanced}
        self._biases = {layer: weights[name] for layer, name in names.items() if name in weights}
        self._prices: dict[int, Tensor] = {}
        self._tallies: dict[int, list[Tally]] = {}

    def state(self) -> dict[str, Tensor]:
        """The live tensors, to be saved or loaded into with the optimizer's."""
        return {f"blocks.{layer}.ffn/shares": shares for layer, shares in self._shares.items()}

    def reset(self) -> None:
        for shares in self._shares.values():
            shares.zero_()

    def begin_step(self, counted: Tensor, loss_scale: Tensor | float = 1.0) -> None:
        """With the mask of this rank's rows. What a failed attempt at the step has counted is dropped.

        The auxiliary loss joins the backward pass within its block, so its prices carry the loss scale.
        """
        self._tallies = {layer: [] for layer in self._mixtures}
        if not self._priced:
            return
        tokens = self._placement.sum_counts(counted.sum()) // self._ranks_with_the_same_rows
        for layer in self._priced:
            spec = self._mixtures[layer]
            self._prices[layer] = (
                self._shares[layer] * (spec.balance_weight * spec.experts / tokens) * loss_scale
            )

    def new_tallies(self, layers: range) -> dict[int, Tally]:
        """For one micro-batch in a stage's layers. Each has its own, so lanes need no lock."""
        own = [layer for layer in layers if layer in self._mixtures]
        new = {layer: Tally(self._no_load(layer), self._prices.get(layer)) for layer in own}
        for layer, tally in new.items():
            self._tallies[layer].append(tally)
        return new

    def loads(self) -> Loads:
        """The whole step's, once its micro-batches are through."""
        if not self._mixtures:
            return {}
        own = [
            torch.stack([self._no_load(layer), *(tally.loads for tally in tallies)]).sum(0)
            for layer, tallies in self._tallies.items()
        ]
        summed = self._placement.sum_counts(torch.cat(own))
        return dict(zip(self._tallies, summed.split([len(part) for part in own]), strict=True))

    def update(self, loads: Loads, accepted: Tensor) -> None:
        """A step that was not accepted changes nothing."""
        for layer, shares in self._shares.items():
            shares.copy_(torch.where(accepted, loads[layer] / loads[layer].sum(), shares))
        for layer, bias in self._biases.items():
            lack = loads[layer].sum() - len(bias) * loads[layer]  # against the mean, in whole numbers
            bias.add_(lack.sign() * accepted * self._mixtures[layer].balance_rate)

    def _no_load(self, layer: int) -> Tensor:
        return torch.zeros(self._mixtures[layer].experts, dtype=torch.int64, device=self._placement.device)
