"""What DPO, ORPO, SimPO and KTO share: each is a function of one log-probability for each answer.

Whatever goes by more than one sample is taken over the whole step beforehand, and travels with each row.
So neither micro-batches nor ranks change a loss.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lehr.data.batch import Batch
from lehr.objectives.objective import Forward, Loss, Objective
from lehr.values import IGNORED

TIE = 1e-5  # a margin up to this is rounding, as in the first step, and counts as no win

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Answers:
    """Tensors are [rows]. All are 0 in a row that only fills up."""

    log_probabilities: Tensor  # of each answer, summed over its tokens
    of_prompts: Tensor  # the same of a prompt whose tokens are targets too
    given: Mapping[str, Tensor]

    @property
    def is_real(self) -> Tensor:
        return self.given["length"] > 0

    @property
    def log_ratios(self) -> Tensor:
        """To the reference."""
        return self.log_probabilities - self.given["reference"]

    def per_token(self, values: Tensor) -> Tensor:
        return values / self.given["length"].clamp(min=1)


class Preference(Objective):
    """Its rows come with `desirable` and, where it needs them, `reference` and `drift`."""

    metric_names = ("accuracy", "margin", "chosen_reward", "rejected_reward")
    uses_dropout = False  # it would add noise to every margin
    needs_reference = False
    needs_drift = False  # the log-ratio of another sample's answer to each row's prompt

    def count(self, batch: Batch) -> int:
        return int((batch.given["length"] > 0).sum()) // self.rows_together

    def per_target(self, forward: Forward) -> Tensor:
        return forward.given["per_target"][:, None]

    def with_targets(self, batch: Batch) -> Batch:
        """From rows whose targets are their answers."""
        lengths = (batch.labels != IGNORED).sum(1).astype(np.float32)
        return replace(batch, given={**batch.given, "length": lengths, "targets": lengths})

    def over_step(self, given: Arrays) -> dict[str, np.ndarray]:
        """From what is given for all rows of a step, on all ranks: what each of them is given besides."""
        targets = given["targets"]
        return {"per_target": np.full_like(targets, len(targets) / self.rows_together / targets.sum())}

    def loss(self, forward: Forward) -> Loss:
        row = forward.head.kernels.row_parts
        by_token = -forward.token_losses()
        in_prompt = forward.given.get("in_prompt")
        of_prompts = torch.zeros_like(by_token) if in_prompt is None else by_token * in_prompt
        sums = row.sum(torch.stack([(by_token - of_prompts).sum(1), of_prompts.sum(1)]))
        loss = self.of_answers(Answers(sums[0], sums[1], forward.given))
        # The ranks that share a row all come to the same loss, and their results are added up.
        return Loss(loss.total / row.size, {name: value / row.size for name, value in loss.metrics.items()})

    def means(self, rows: Arrays) -> dict[str, float]:
        """The loss and the metrics of rows that have been scored: their `log_probabilities` are given too."""
        given = {name: torch.from_numpy(x) for name, x in {**rows, **self.over_step(rows)}.items()}
        of_answers = given["log_probabilities"]
        loss = self.of_answers(
            Answers(of_answers, given.get("of_prompts", torch.zeros_like(of_answers)), given)
        )
        count = len(of_answers) // self.rows_together
        return {name: total.item() / count for name, total in {"loss": loss.total, **loss.metrics}.items()}

    @abstractmethod
    def of_answers(self, answers: Answers) -> Loss:
        """Sums over their samples."""
