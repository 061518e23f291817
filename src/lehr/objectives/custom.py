"""A user's objective that is a plain function, and extra loss terms on top of any objective."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from lehr.data.batch import Batch
from lehr.errors import Failure
from lehr.objectives.objective import Forward, Loss, Objective

# What a line of metrics.jsonl has besides an objective's own figures.
_RESERVED = (
    "step",
    "phase",
    "loss",
    "losses",
    "lr",
    "grad_norm",
    "tokens",
    "tokens_per_second",
    "skipped",
    "spike",
    "bad_steps_in_a_row",
)


def is_reserved(name: str) -> bool:
    return name in _RESERVED or name.startswith("eval_")


def checked(loss: object) -> Loss:
    """A bare tensor might be a mean, which would give each micro-batch the same weight whatever its size."""
    if not isinstance(loss, Loss) or not isinstance(loss.total, Tensor) or loss.total.ndim:
        raise Failure(
            "An objective must return lehr.Loss(total), with one sum over the micro-batch's targets."
        )
    for name in loss.metrics:
        if is_reserved(name):
            raise Failure(f"The metrics have a figure `{name}` already. Rename the objective's.")
    return loss


class FromFunction(Objective):
    def __init__(self, function: Callable[[Forward], Loss]) -> None:
        self._function = function

    def loss(self, forward: Forward) -> Loss:
        return self._function(forward)


class WeightedTerm(NamedTuple):
    function: Callable[[Forward], Tensor]  # a value for each position, or one that holds for them all
    weight: float


class WithTerms(Objective):
    """Each term is averaged over the targets, and logged under its name without its weight."""

    def __init__(self, objective: Objective, terms: Mapping[str, WeightedTerm]) -> None:
        self._objective = objective
        self._terms = terms
        self.rows_together = objective.rows_together
        self.uses_dropout = objective.uses_dropout
        if objective.metric_names is not None:
            self.metric_names = (*objective.metric_names, *terms)

    def count(self, batch: Batch) -> int:
        return self._objective.count(batch)

    def loss(self, forward: Forward) -> Loss:
        loss = checked(self._objective.loss(forward))
        for name, term in self._terms.items():
            values = term.function(forward)
            if not isinstance(values, Tensor) or values.shape not in ((), forward.labels.shape):
                shape = tuple(forward.labels.shape)
                raise Failure(
                    f"The loss term `{name}` must return a tensor of the shape {shape}, or a scalar."
                )
            total = (values.float().where(forward.mask, 0.0) * self._objective.per_target(forward)).sum()
            loss = replace(
                loss, total=loss.total + term.weight * total, metrics={**loss.metrics, name: total}
            )
        return loss
