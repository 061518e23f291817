"""A step's loss by source, gathered beside the passes without touching their gradients."""

import torch
from torch import Tensor

from lehr.values import IGNORED


def tallied(losses: Tensor, labels: Tensor, sources: Tensor) -> Tensor:
    """[sources, 2]: summed loss and targets. `losses` are of all positions, or of the targets alone."""
    counted = labels != IGNORED
    if losses.numel() != labels.numel():
        losses = torch.zeros(labels.shape, device=labels.device).masked_scatter(counted, losses)
    return sources.T @ torch.stack([losses.view(labels.shape).sum(1), counted.sum(1)], 1)
