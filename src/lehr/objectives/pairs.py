"""The losses on a chosen and a rejected answer to one prompt, which are neighbouring rows."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lehr.data.batch import Batch
from lehr.objectives.objective import Loss
from lehr.objectives.preference import TIE, Answers, Arrays, Preference
from lehr.values import IGNORED

CHOSEN = slice(0, None, 2)
REJECTED = slice(1, None, 2)
SUREST = -1e-7  # a mean log-probability; that of 0 would have infinite odds


class Paired(Preference):
    """A loss on each pair, plus `sft_weight` times the mean cross-entropy of the step's chosen rows."""

    rows_together = 2

    def __init__(self, beta: float, sft_weight: float) -> None:
        self.beta = beta
        self._sft_weight = sft_weight
        if sft_weight:
            self.metric_names = (*Preference.metric_names, "sft_loss")  # type: ignore[assignment]

    def over_step(self, given: Arrays) -> dict[str, np.ndarray]:
        chosen = given["targets"][CHOSEN]
        per_chosen_target = np.full_like(given["targets"], len(chosen) / chosen.sum())
        return super().over_step(given) | {"per_chosen_target": per_chosen_target}

    def of_answers(self, answers: Answers) -> Loss:
        is_real = answers.is_real[CHOSEN]
        total = (self.pair_losses(answers) * is_real).sum()
        rewards = self.rewards(answers).detach()
        margins = lead(rewards)
        metrics = {
            "accuracy": (margins > TIE).sum(),
            "margin": margins.sum(),
            "chosen_reward": rewards[CHOSEN].sum(),
            "rejected_reward": rewards[REJECTED].sum(),
        }
        if not self._sft_weight:
            return Loss(total, metrics)
        of_rows = answers.log_probabilities + answers.of_prompts
        sft_loss = -(of_rows * answers.given["per_chosen_target"])[CHOSEN].sum()
        return Loss(total + self._sft_weight * sft_loss, metrics | {"sft_loss": sft_loss})

    @abstractmethod
    def pair_losses(self, answers: Answers) -> Tensor: ...

    def rewards(self, answers: Answers) -> Tensor:
        """Of each row, as they are logged."""
        return self.beta * answers.per_token(answers.log_probabilities)


class Dpo(Paired):
    """Rafailov et al., 2023, and its variants."""

    needs_reference = True

    def __init__(self, beta: float, variant: str, label_smoothing: float, sft_weight: float) -> None:
        super().__init__(beta, sft_weight)
        self._variant = variant
        self._label_smoothing = label_smoothing

    def rewards(self, answers: Answers) -> Tensor:
        return self.beta * answers.log_ratios

    def pair_losses(self, answers: Answers) -> Tensor:
        rewards = self.rewards(answers)
        if self._variant in ("sigmoid_norm", "ipo"):
            rewards = answers.per_token(rewards)
        return smoothed(self._of_margins, lead(rewards), self._label_smoothing)

    def _of_margins(self, margins: Tensor) -> Tensor:
        if self._variant == "ipo":
            return ((margins - 0.5) / self.beta).square()
        if self._variant == "hinge":
            return (1 - margins).relu()
        return logistic(margins)


class SimPo(Paired):
    """Meng et al., 2024."""

    def __init__(self, beta: float, gamma: float, label_smoothing: float, sft_weight: float) -> None:
        super().__init__(beta, sft_weight)
        self._gamma = gamma
        self._label_smoothing = label_smoothing

    def pair_losses(self, answers: Answers) -> Tensor:
        return smoothed(logistic, lead(self.rewards(answers)) - self._gamma, self._label_smoothing)


class Orpo(Paired):
    """Hong et al., 2024."""

    def __init__(self, beta: float, learn_prompts: bool) -> None:
        super().__init__(beta, sft_weight=1.0)
        self._learns_prompts = learn_prompts

    def with_targets(self, batch: Batch) -> Batch:
        batch = super().with_targets(batch)
        if not self._learns_prompts:
            return batch
        in_prompt = (batch.labels != IGNORED).cumsum(1) == 0
        in_prompt[REJECTED] = False
        labels = np.where(in_prompt, np.roll(batch.input_ids, -1, 1), batch.labels)
        targets = (labels != IGNORED).sum(1).astype(np.float32)
        return replace(
            batch, labels=labels, given={**batch.given, "in_prompt": in_prompt, "targets": targets}
        )

    def pair_losses(self, answers: Answers) -> Tensor:
        means = answers.per_token(answers.log_probabilities).clamp(max=SUREST)
        log_odds = means - torch.log(-torch.expm1(means))
        return self.beta * logistic(lead(log_odds))


def lead(values: Tensor) -> Tensor:
    """Of each chosen row over its rejected one."""
    return values[CHOSEN] - values[REJECTED]


def logistic(margins: Tensor) -> Tensor:
    return -F.logsigmoid(margins)


def smoothed(loss: Callable[[Tensor], Tensor], margins: Tensor, share: float) -> Tensor:
    """The loss to be expected if this share of the pairs had their answers the wrong way round."""
    return (1 - share) * loss(margins) + share * loss(-margins) if share else loss(margins)
