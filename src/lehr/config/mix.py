"""Which source each row of a phase comes from, in closed form.

The sources are the leaves of a balanced tree, and each node splits the rows that reach it by rounding.
So every count only ever grows, the counts add up to the rows, and each is within half a row per tree
level of its exact share, at any step and without replaying the steps before it.
"""

import math
from itertools import accumulate

from lehr.values import exact


class Mix:
    def __init__(self, weights: dict[str, float]) -> None:
        # Sorted, so that the order of lines in the run file changes nothing.
        shares = {name: exact(weights[name]) for name in sorted(weights) if weights[name]}
        scale = math.lcm(*(share.denominator for share in shares.values()))
        self.names = list(shares)
        self._edges = [0, *accumulate(int(share * scale) for share in shares.values())]

    @property
    def shares(self) -> dict[str, float]:
        edges = self._edges
        return {name: (edges[n + 1] - edges[n]) / edges[-1] for n, name in enumerate(self.names)}

    def counts(self, rows: int) -> dict[str, int]:
        """How many of the first `rows` rows each source gives."""
        return dict(zip(self.names, self._split(rows, 0, len(self.names)), strict=True))

    def _split(self, rows: int, low: int, high: int) -> list[int]:
        if high - low == 1:
            return [rows]
        middle = (low + high) // 2
        left = self._edges[middle] - self._edges[low]
        both = self._edges[high] - self._edges[low]
        taken = (2 * rows * left + both) // (2 * both)
        return self._split(taken, low, middle) + self._split(rows - taken, middle, high)
