"""The runs of a sweep from best to worst, and the means over their seeds."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from lehr.sweep.measure import FIGURES, Measure, differences
from lehr.sweep.standing import Standing, State


@dataclass(frozen=True)
class Place:
    standing: Standing
    rank: int | None  # only a run that has finished with a score has one
    group: int | None  # scores compare within one, counted from 1
    behind: float | None  # the best of its group


@dataclass(frozen=True)
class Mean:
    """Of runs that differ only in their seeds."""

    values: dict[str, str]
    seeds: int
    scored: int  # of the seeds
    mean: float | None  # only if all have comparable scores, as a lost seed would flatter the rest
    deviation: float | None
    group: int | None


@dataclass(frozen=True)
class Ranking:
    figure: str
    places: list[Place]
    means: list[Mean]
    differences: list[str]  # the aspects in which the groups differ

    @classmethod
    def of(cls, standings: Sequence[Standing]) -> "Ranking":
        figure = leading_figure([each.measure for each in standings])
        measures = [each.measure for each in standings if each.measure.figure == figure]
        places = _places(standings, figure)
        return cls(figure, places, _means(places, figure), differences(measures))


def leading_figure(measures: Sequence[Measure]) -> str:
    return next(figure for figure in FIGURES if any(each.figure == figure for each in measures))


def _badness(score: float | None, figure: str) -> tuple[bool, float]:
    sign = -1 if figure.endswith("reward") else 1
    return score is None, sign * (score or 0.0)


def _places(standings: Sequence[Standing], figure: str) -> list[Place]:
    def order(each: Standing) -> tuple[object, ...]:
        progress = (each.evaluated_at or each.step) if each.state == "stopped" else 0
        return get_args(State).index(each.state), -progress, _badness(each.score(figure), figure)

    places: list[Place] = []
    groups: list[Measure] = []
    best: dict[int, float] = {}
    for each in sorted(standings, key=order):
        score = each.score(figure)
        if score is None:
            places.append(Place(each, rank=None, group=None, behind=None))
            continue
        if each.measure not in groups:
            groups.append(each.measure)
        group = groups.index(each.measure) + 1
        if each.state == "finished":
            behind = abs(score - best.setdefault(group, score))
            places.append(Place(each, len(places) + 1, group, behind))
        else:
            places.append(Place(each, rank=None, group=group, behind=None))
    return places


def _means(places: list[Place], figure: str) -> list[Mean]:
    alike: dict[tuple[tuple[str, str], ...], list[Place]] = defaultdict(list)
    for place in places:
        values = place.standing.member.combination.values
        alike[tuple(pair for pair in values.items() if pair[0] != "seed")].append(place)
    if len(alike) == len(places):
        return []
    means = [_mean(dict(values), own, figure) for values, own in alike.items()]
    return sorted(means, key=lambda each: _badness(each.mean, figure))


def _mean(values: dict[str, str], places: list[Place], figure: str) -> Mean:
    scores = [place.standing.figures[figure] for place in places if place.rank]
    is_whole = len(scores) == len(places) and len({place.group for place in places}) == 1
    return Mean(
        values=values,
        seeds=len(places),
        scored=len(scores),
        mean=statistics.fmean(scores) if is_whole else None,
        deviation=statistics.stdev(scores) if is_whole and scores[1:] else None,
        group=places[0].group,
    )
