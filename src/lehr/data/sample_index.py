"""Where each sample of some stores lies, how many targets it has, and whether it is held out."""

from collections.abc import Callable, Sequence

import numpy as np

from lehr.config.run import HOLDOUT_BUCKETS, USUAL_HOLDOUT
from lehr.data.samples import SAMPLE
from lehr.data.store import ANSWER, Store

SCAN_SAMPLES = 2**14
ENOUGH_HELD_OUT = 8


def split_samples(
    stores: Sequence[Store], buckets: int, tops_up: bool, index_of: Callable[[Store, int], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The index of those to train on, and of those that are held out.

    With `tops_up`, a share that gives too few to measure is raised.
    """
    index = np.concatenate([index_of(store, number) for number, store in enumerate(stores)])
    own = np.concatenate([store.documents(0, store.manifest.documents)["bucket"] for store in stores])
    held = held_out_among(own, index["targets"] > 0, buckets, tops_up)
    return index[~held], index[held]


def held_out_among(own: np.ndarray, answered: np.ndarray, buckets: int, tops_up: bool) -> np.ndarray:
    """`own` has each sample's bucket."""
    held = own < buckets
    held &= len(own) * buckets >= HOLDOUT_BUCKETS and not held.all()
    is_usual = buckets == USUAL_HOLDOUT * HOLDOUT_BUCKETS
    if tops_up and buckets and (is_usual or not held[answered].any()):
        held |= answered & np.isin(own, _lowest_buckets(own[answered]))
    return held


def _lowest_buckets(buckets: np.ndarray) -> np.ndarray:
    """As many as hold enough samples. Copies of a sample share one, which is spared if they are many."""
    values, counts = np.unique(buckets, return_counts=True)
    is_small = counts <= len(buckets) // 4
    wanted = min(ENOUGH_HELD_OUT, max(1, len(buckets) // 20))
    return values[is_small][: counts[is_small].cumsum().searchsorted(wanted) + 1]


def places_in(store: Store, number: int, entry: np.dtype) -> np.ndarray:
    """An index that only says where each sample lies. `number` is the store's."""
    ends = store.documents(0, store.manifest.documents)["end"]
    index = np.zeros(len(ends), entry)
    index["store"] = number
    index["document"] = np.arange(len(ends))
    index["start"][1:] = ends[:-1]
    index["length"] = ends - index["start"]
    return index


def sample_index(store: Store, number: int) -> np.ndarray:
    index = places_in(store, number, SAMPLE)
    if not store.manifest.has_answers:
        index["targets"] = (index["length"] - 1) * (index["length"] > store.manifest.separators)
        return index
    for scanned in range(0, len(index), SCAN_SAMPLES):
        part = index[scanned : scanned + SCAN_SAMPLES]
        first = part["start"] - part["start"][0]
        last = first + part["length"]
        marks = store.answers(part["start"][0], part["start"][0] + last[-1])
        counts = np.concatenate([[0], (marks == ANSWER).cumsum()])
        part["targets"] = counts[last] - counts[np.minimum(first + 1, last)]  # nothing predicts a first token
    return index
