"""Ids that lie in no file: seeded random ones, and an array that a Python program passes."""

from typing import Any

import numpy as np

from lehr.data.tokens.file import NO_STARTS
from lehr.errors import Refusal


class Unstored:
    documents: int | None = None
    vocab_size: int | None = None
    has_boundaries = has_mask = False

    def __init__(self, label: str, tokens: int) -> None:
        self.label = label
        self.tokens = tokens

    def starts(self, low: int, high: int) -> np.ndarray:
        return NO_STARTS

    def counted(self, low: int, high: int) -> np.ndarray:
        return np.ones(high - low, bool)

    def check_index(self, entries: int) -> None:
        """There is none."""


class RandomIds(Unstored):
    """Each is a hash of the seed and its position (SplitMix64), so any can be read without the others."""

    has_boundaries = True  # it is one document

    def __init__(self, tokens: int, seed: int, below: int = 1) -> None:
        super().__init__("random", tokens)
        self._below = below
        self._key = np.random.SeedSequence(seed).generate_state(1, np.uint64)

    def ids(self, low: int, high: int) -> np.ndarray:
        x = np.arange(low, high, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + self._key
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
        return (x % np.uint64(self._below)).astype(np.int64)


class GivenIds(Unstored):
    """Of anything with a length whose slices are ids."""

    def __init__(self, label: str, given: Any) -> None:
        super().__init__(label, len(given))
        self._given = given

    def ids(self, low: int, high: int) -> np.ndarray:
        try:
            ids = np.asarray(self._given[low:high])
        except (TypeError, ValueError):
            ids = np.zeros(())
        if ids.shape != (high - low,) or (len(ids) and ids.dtype.kind not in "iu"):
            raise Refusal(f"{self.label}: its slice {low}:{high} is not that many ids. Pass a flat array.")
        return ids
