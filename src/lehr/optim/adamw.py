"""AdamW for parameters that share a rate and a decay, in torch's fused kernel.

It calls the function and not `torch.optim.AdamW`, whose first step imports the whole compiler stack.
"""

from collections.abc import Callable
from functools import partial
from typing import cast

from torch import Tensor
from torch.optim.adamw import adamw

from lehr.optim.moments import ResidentMoment, rows_of
from lehr.optim.update import Members


class AdamW:
    def __init__(self, members: Members) -> None:
        self.parameters = members.parameters
        self.weight_decay = members.group.weight_decay
        self.betas = members.settings.betas
        self.eps = members.settings.eps
        self.moments = {
            name: {"mean": members.moment(name), "mean_square": members.moment(name, is_square=True)}
            for name in self.parameters
        }
        self.steps = {name: weight.new_zeros(()) for name, weight in self.parameters.items()}
        self._resident = None  # the means and the mean squares, if one call can take them all
        if members.settings.storage.is_resident:
            self._resident = [
                [cast(ResidentMoment, own[key]).values for own in self.moments.values()]
                for key in ("mean", "mean_square")
            ]

    def step(self, gradients: list[Tensor], rate: float, accepted: Tensor) -> None:
        found_inf: Tensor | None = (~accepted).float()
        if accepted.device.type == "mps":  # its kernel cannot skip a step by itself
            if not accepted:
                return
            found_inf = None
        update = partial(
            adamw,
            max_exp_avg_sqs=[],
            fused=True,
            found_inf=found_inf,
            amsgrad=False,
            beta1=self.betas[0],
            beta2=self.betas[1],
            lr=rate,
            weight_decay=self.weight_decay,
            eps=self.eps,
            maximize=False,
        )
        if self._resident:
            weights = list(self.parameters.values())
            update(weights, gradients, *self._resident, state_steps=list(self.steps.values()))
            return
        for name, gradient in zip(self.parameters, gradients, strict=True):
            self._step_in_slices(name, gradient, update, accepted)

    def _step_in_slices(
        self, name: str, gradient: Tensor, update: Callable[..., None], accepted: Tensor
    ) -> None:
        mean, mean_square = self.moments[name].values()
        for rows in mean.slices():
            steps = self.steps[name].clone()  # each call counts one
            means = mean.read(rows)
            squares = mean_square.read(rows)
            weights = rows_of(self.parameters[name], rows)
            update([weights], [rows_of(gradient, rows)], [means], [squares], state_steps=[steps])
            mean.write(rows, means, steps, accepted)
            mean_square.write(rows, squares, steps, accepted)
        self.steps[name] += accepted
