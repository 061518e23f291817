"""The seam between the engine and a loss.

A loss is a sum over a micro-batch. The engine divides it by the whole step's count, so that neither
micro-batches nor ranks change the result.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from lehr.data.batch import Batch
from lehr.objectives.head import Head
from lehr.values import IGNORED


@dataclass(frozen=True)
class Loss:
    total: Tensor  # summed over the micro-batch
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # sums too, which are logged as means
    token_losses: Tensor | None = None  # [rows, length], for the loss of each source


@dataclass(frozen=True)
class Forward:
    """A micro-batch after the forward pass. Tensors are [rows, length] and, for `hidden`, channels."""

    ids: Tensor
    labels: Tensor  # each position's target, or -100
    hidden: Tensor
    head: Head
    model: nn.Module
    step: int
    starts: Tensor | None = None  # where isolated documents begin
    given: Mapping[str, Tensor] = field(default_factory=dict)  # what the phase's feed has added to the rows

    @property
    def mask(self) -> Tensor:
        """Where there is a target."""
        return self.labels != IGNORED

    def cross_entropy(self, weights: Tensor | None = None) -> Loss:
        """Fused with the head. `weights` has a factor for each position, through which no gradient flows."""
        loss = self.head.loss(self.hidden, self.labels, weights)
        return Loss(loss.total, token_losses=loss.token_losses)

    def token_losses(self) -> Tensor:
        """Each position's cross-entropy, or 0, with a gradient. It never holds all logits either."""
        return self.head.token_losses(self.hidden, self.labels)

    def logits(self) -> Tensor:
        """All of them, in fp32. They take rows x length x vocabulary x 4 bytes."""
        return self.head.logits(self.hidden)


class Objective(ABC):
    rows_together = 1  # so many neighbouring rows always share a micro-batch
    # Where they are known in advance, ranks need not tell each other at every step.
    metric_names: tuple[str, ...] | None = None
    uses_dropout = True  # else the model computes as it does in an evaluation

    def count(self, batch: Batch) -> int:
        """What these rows add to the number by which the step's sum is divided."""
        return batch.supervised

    def per_target(self, forward: Forward) -> Tensor | float:
        """The step's count over its targets. With it, a sum over targets becomes their mean."""
        return 1.0

    @abstractmethod
    def loss(self, forward: Forward) -> Loss: ...

    def __call__(self, forward: Forward) -> Loss:
        return self.loss(forward)
