"""Whole samples → rows, and a sample that is too long for a row → the tokens of it that stay."""

from bisect import bisect_right
from collections import defaultdict
from functools import reduce
from operator import or_

import numpy as np

PROMPT_FLOOR = 8  # a prompt is never cut to less than this part of a row
ENDGAME_SAMPLES = 2  # with room left for so many of the mean length, a row looks ahead
MANY_SIZES = 128


def kept_tokens(answers: np.ndarray, length: int) -> np.ndarray:
    """The indices that stay of a sample with this mask.

    What follows the last answer goes first. Then the longest prompts lose their middles, which spares the
    template's tokens on both sides. Only if that is not enough does the sample lose its end.
    """
    end = int(np.flatnonzero(answers)[-1]) + 1 if answers.any() else len(answers)
    edges = np.flatnonzero(np.diff(answers[:end], prepend=True, append=True))
    starts = edges[::2]
    ends = edges[1::2]
    room = length - int(answers.sum())
    floor = max(1, length // PROMPT_FLOOR)
    fitting = bisect_right(range(length + 1), room, key=lambda cap: np.minimum(ends - starts, cap).sum()) - 1
    cap = max(floor, fitting)
    keep = np.arange(len(answers)) < end
    for start, stop in zip(starts, ends, strict=True):
        if stop - start > cap:
            keep[start + cap // 2 : stop - (cap - cap // 2)] = False
    return np.flatnonzero(keep)[:length]


def kept_in_proportion(answers: np.ndarray, length: int) -> np.ndarray:
    """Prompt and answer lose their ends: only the longer, if the other takes under half of the row.

    The token that ends a whole answer comes on top, as it is a target and need not be an input.
    """
    if not len(places := np.flatnonzero(answers)):
        return np.arange(length)
    prompt = int(places[0])
    answer = int(places[-1] - places[0])
    allowed = length - prompt if 2 * prompt < length else int(length * (answer / (prompt + answer)))
    kept = answer if 2 * answer < length else min(answer, allowed)
    return np.r_[: min(prompt, length - kept), prompt : prompt + kept + (kept == answer)]


def pack_in_order(lengths: list[int], length: int) -> list[list[int]]:
    rows: list[list[int]] = []
    room = 0
    for sample, size in enumerate(lengths):
        if size > room:
            rows.append([])
            room = length
        rows[-1].append(sample)
        room -= size
    return rows


def pack_best_fit(lengths: list[int], length: int, order: list[int]) -> list[list[int]]:
    """A row takes samples in `order` and, for its last few, those that fill it best.

    Sorted by length alone, rows would be as full, but each would hold only samples of one length.
    """
    waiting: dict[int, list[int]] = defaultdict(list)  # by length, the next in order last
    for sample in reversed(order):
        waiting[lengths[sample]].append(sample)
    sizes = sorted(waiting)
    taken = [False] * len(lengths)
    place = 0
    rows: list[list[int]] = []
    room = 0
    endgame = ENDGAME_SAMPLES * sum(lengths) // max(1, len(lengths))
    while sizes:
        if room < sizes[0]:
            rows.append([])
            room = length
        while taken[order[place]]:
            place += 1
        size = lengths[order[place]]
        if room == length and 2 * sizes[-1] > length:
            size = sizes[-1]  # while there are short ones left to go with it
        elif size > room or room - size < max(endgame, sizes[0]):
            size = _best_fit(sizes, room, size)
        rows[-1].append(sample := waiting[size].pop())
        taken[sample] = True
        room = room - size
        if not waiting[size]:
            sizes.remove(size)
    return rows


def _best_fit(sizes: list[int], room: int, wanted: int) -> int:
    """The size after which up to two more can leave the smallest gap: the wanted one, or else the longest."""
    fitting = sizes[: bisect_right(sizes, room)]
    if fitting[-1] == room or len(fitting) > MANY_SIZES:  # among many, one nearly always fits
        return fitting[-1]
    within = (1 << room + 1) - 1  # bit n of a number says that n tokens can be filled
    one = reduce(or_, (1 << size for size in fitting), 1)
    two = reduce(or_, (one << size for size in fitting), one) & within

    def filled(size: int) -> int:
        return (two << size & within).bit_length()

    best = (reduce(or_, (two << size for size in fitting)) & within).bit_length()
    return next(size for size in (wanted, *reversed(fitting)) if size <= room and filled(size) == best)
