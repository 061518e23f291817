"""GRPO's loss: each token of an answer is made more or less likely, by that answer's advantage.

The policy is the model at the temperature of sampling. A ratio compares it with what the same pass gave in
the step's first update, so it starts at exactly 1, however the sampler has rounded.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from lehr.objectives.head import Head
from lehr.objectives.objective import Forward, Loss, Objective

# In `Forward.given`.
ADVANTAGE = "advantage"  # [rows]
ROW = "row"  # [rows]: 1 + its place among this rank's rows, which only several updates need
REFERENCE = "reference"  # like the labels: the starting model's log-probabilities, for the KL term


class Policy(NamedTuple):
    """What gives the logits over the temperature."""

    head: Head
    hidden: Tensor

    @classmethod
    def of(cls, head: Head, hidden: Tensor, temperature: float) -> "Policy":
        if head.kernels.z_loss:  # an advantage below 0 would reward large logits
            head = replace(head, kernels=replace(head.kernels, training=head.kernels.scoring, z_loss=None))
        if head.table is None:
            return cls(head, hidden.float() / temperature)
        return cls(replace(head, scale=head.scale / temperature, cap=head.cap / temperature), hidden)

    def log_probabilities(self, labels: Tensor) -> Tensor:
        return -self.head.token_losses(self.hidden, labels)


@dataclass(frozen=True)
class Clipping:
    """How far a token's probability may fall and rise within a step before it gets no more gradient."""

    low: float
    high: float


class PolicyGradient(Objective):
    """`clipping` is for several updates on the same rows. `begin_update` then precedes each."""

    uses_dropout = False  # the answers were sampled without it

    def __init__(self, temperature: float = 1.0, kl: float = 0.0, clipping: Clipping | None = None) -> None:
        self._temperature = temperature
        self._kl = kl
        self._clipping = clipping
        self._sampled = torch.zeros(0, 0)  # by ROW: the log-probabilities before the step's first update
        self._is_first_update = True
        wanted = {"kl": kl > 0, "clipped": clipping is not None}
        self.metric_names = tuple(name for name in wanted if wanted[name])

    def begin_update(self, index: int, shape: tuple[int, ...], device: torch.device) -> None:
        """`shape` is that of this rank's rows."""
        self._is_first_update = index == 0
        if self._clipping and self._is_first_update:
            self._sampled = torch.zeros(1 + shape[0], shape[1], device=device)

    def loss(self, forward: Forward) -> Loss:
        policy = Policy.of(forward.head, forward.hidden, self._temperature)
        advantages = forward.given[ADVANTAGE][:, None] * forward.mask
        if self._is_first_update and not self._kl:
            return self._fused(policy, advantages, forward)

        current = policy.log_probabilities(forward.labels)
        ratios = (current - self._before_updates(current.detach(), forward)).exp()
        gains = ratios * advantages
        metrics = {}
        if self._clipping:
            bounded = ratios.clamp(1 - self._clipping.low, 1 + self._clipping.high) * advantages
            metrics["clipped"] = (bounded < gains).sum()
            gains = torch.minimum(gains, bounded)
        total = -gains.sum()
        if self._kl:
            gap = forward.given[REFERENCE] - current
            # Without the ratio, the gradient would be that of the divergence in the other direction.
            metrics["kl"] = ((gap.expm1() - gap) * ratios).where(forward.mask, 0.0).sum()
            total = total + self._kl * metrics["kl"]
        return Loss(total, metrics)

    def _fused(self, policy: Policy, advantages: Tensor, forward: Forward) -> Loss:
        """With ratios of 1, the gradient is the weighted cross-entropy's: one pass over the head."""
        weighted, losses = policy.head.loss(policy.hidden, forward.labels, advantages)
        self._before_updates(-losses, forward)
        return Loss(weighted - weighted.detach() - advantages.sum())

    def _before_updates(self, current: Tensor, forward: Forward) -> Tensor:
        if not self._clipping:
            return current
        sampled = self._sampled[:, : current.shape[1]]  # under context parallelism, a part of each row
        if self._is_first_update:
            sampled[forward.given[ROW]] = current
            return current
        return sampled[forward.given[ROW]].where(forward.mask, 0.0)
