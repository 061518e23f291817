"""Next-token prediction, for pretraining and for supervised fine-tuning alike."""

from lehr.objectives.objective import Forward, Loss, Objective


class NextToken(Objective):
    metric_names = ()

    def loss(self, forward: Forward) -> Loss:
        return forward.cross_entropy()
