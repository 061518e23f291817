"""Judges each step on the device, so that the host never waits for it.

A spike is a loss far above the running mean of the losses before it. The statistics are saved with the
optimizer, so a resumed run judges as the unbroken one does.
"""

import torch
from torch import Tensor

SETTLING_STEPS = 20  # no verdict of a spike before this many losses are known
MEMORY = 0.1  # the newest loss's weight in the running statistics
SPIKE_DEVIATIONS = 8.0
SPIKE_MARGIN = 0.5  # nats; a very steady loss would otherwise make a spike of any bump


class Guard:
    def __init__(self, skip_spikes: bool, device: torch.device) -> None:
        self.skip_spikes = skip_spikes
        names = ("mean", "deviation", "losses_seen", "rejected_in_a_row")
        self.state = {name: torch.zeros((), device=device) for name in names}

    def judge(self, loss: Tensor, gradient_norm: Tensor) -> tuple[Tensor, Tensor]:
        """Whether the step is accepted, and whether it is a spike."""
        mean, deviation, seen, rejected = self.state.values()
        finite = loss.isfinite() & gradient_norm.isfinite()
        margin = (SPIKE_DEVIATIONS * deviation).clamp(min=SPIKE_MARGIN)
        spike = finite & (seen >= SETTLING_STEPS) & (loss > mean + margin)
        accepted = finite & ~spike if self.skip_spikes else finite

        # The mean starts at the first loss. Only rises count as deviation, or the steep fall of the first
        # steps would hide every early spike.
        surprise = torch.where(accepted, loss - mean, 0.0)
        deviation += torch.where(accepted & (seen > 0), MEMORY * (2 * surprise.relu() - deviation), 0.0)
        mean += torch.where(seen > 0, MEMORY, 1.0) * surprise
        seen += accepted
        rejected.add_(1).mul_(~accepted)
        return accepted, spike

    def excuse(self, is_excused: Tensor) -> Tensor:
        """Leaves the step that was just rejected out of those in a row, and returns their number."""
        return self.state["rejected_in_a_row"].sub_(is_excused.float()).clone()

    def forget_losses(self) -> None:
        """A new phase may have other data, and so another level of loss."""
        for name in ("mean", "deviation", "losses_seen"):
            self.state[name].zero_()
