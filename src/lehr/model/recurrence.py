"""What the recurrent mixers share: a short causal convolution, and a cache that never grows."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lehr.model.sequence import SequenceInfo


@dataclass
class RecurrentState:
    """All that generation keeps, however long the text."""

    recent: Tensor | None = None  # [rows, conv_size - 1, channels]: the convolution's last inputs
    scan: Tensor | None = None  # the mixer's own state

    @classmethod
    def joined(cls, states: Sequence["RecurrentState"]) -> "RecurrentState":
        """The rows of all that have read something."""
        recent = [state.recent for state in states if state.recent is not None]
        return cls(torch.cat(recent), torch.cat([state.scan for state in states if state.scan is not None]))

    def keep(self, rows: Tensor) -> None:
        if self.recent is not None and self.scan is not None:
            self.recent = self.recent[rows]
            self.scan = self.scan[rows]


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, sequence: SequenceInfo, cache: RecurrentState | None
) -> Tensor:
    """As a sum of shifted copies, so that each can stop at a document's start."""
    length = x.shape[1]
    taps = weight[:, 0].T.contiguous()
    reach = len(taps) - 1
    if cache is None or cache.recent is None:
        padded = F.pad(x, (0, 0, reach, 0))
    else:
        padded = torch.cat([cache.recent, x], 1)
    if cache is not None:
        cache.recent = padded[:, length:].clone()
    total = x * taps[reach] if bias is None else torch.addcmul(bias, x, taps[reach])
    for tap in range(reach):
        earlier = padded[:, tap : tap + length]
        if sequence.documents is not None:
            earlier = earlier * (sequence.positions >= reach - tap)[..., None]
        total = torch.addcmul(total, earlier, taps[tap])
    return total
