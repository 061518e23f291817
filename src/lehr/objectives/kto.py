"""KTO (Ethayarajh et al., 2024), on single answers that are labelled as desirable or not."""

import math

import numpy as np
import torch

from lehr.objectives.objective import Loss
from lehr.objectives.preference import TIE, Answers, Arrays, Preference


class Kto(Preference):
    """An answer gains or loses against the step's estimate of the KL divergence from the reference."""

    metric_names = (*Preference.metric_names, "kl")  # type: ignore[assignment]
    needs_reference = True
    needs_drift = True

    def __init__(self, beta: float, desirable_weight: float, undesirable_weight: float) -> None:
        self._beta = beta
        self._desirable_weight = desirable_weight
        self._undesirable_weight = undesirable_weight

    def over_step(self, given: Arrays) -> dict[str, np.ndarray]:
        drift = given["drift"]
        desirable = int(np.count_nonzero(given["desirable"]))

        def per_answer(count: int) -> np.ndarray:
            """Without any such answer there is no mean."""
            return np.full_like(drift, len(drift) / count if count else math.nan)

        return super().over_step(given) | {
            "kl": np.full_like(drift, max(drift.mean(dtype=np.float64), 0.0)),
            "per_desirable": per_answer(desirable),
            "per_undesirable": per_answer(len(drift) - desirable),
        }

    def of_answers(self, answers: Answers) -> Loss:
        given = answers.given
        is_desirable = given["desirable"] > 0
        above = self._beta * (answers.log_ratios - given["kl"])
        gains = torch.where(is_desirable, above, -above)
        weights = torch.where(is_desirable, self._desirable_weight, self._undesirable_weight)
        rewards = self._beta * answers.log_ratios.detach()
        chosen = (rewards * is_desirable * given["per_desirable"]).sum()
        rejected = (rewards * ~is_desirable * given["per_undesirable"]).sum()
        metrics = {
            "accuracy": (gains > TIE).sum(),
            "margin": chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
            "kl": given["kl"].sum(),
        }
        return Loss((weights * torch.sigmoid(-gains) * answers.is_real).sum(), metrics)
