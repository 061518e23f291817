"""How much better each answer of a group is than the others."""

from collections.abc import Sequence

import numpy as np

LEAST_DEVIATION = 1e-4


def advantages_of(rewards: Sequence[float], scaled: bool = False) -> list[float]:
    """Each reward less their mean. Equal rewards give exactly 0, which the mean's rounding would not."""
    values = np.array(rewards, np.float64)
    if values.min() == values.max():
        return [0.0] * len(values)
    advantages = values - values.mean()
    return (advantages / (values.std(ddof=1) + LEAST_DEVIATION) if scaled else advantages).tolist()
