"""Curves → the coordinates of an SVG chart. The page's template draws them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

WIDTH = 560
HEIGHT = 250
LEFT = 58
RIGHT = 545
TOP = 16
BOTTOM = 224
FEW_POINTS = 40  # up to here, each is drawn as a dot too
UNSETTLED = 0.03  # of a curve's first points, which may lie above the chart


class Curve(NamedTuple):
    name: str
    colour: int
    points: Sequence[tuple[float, float, float, float]]  # x, mean, lowest, highest
    is_wrecked: bool = False  # so it may leave the chart, in which it would flatten the others


class Mark(NamedTuple):
    x: float
    kind: str  # phase, resume or skip
    text: str


@dataclass(frozen=True)
class Line:
    name: str
    colour: int
    path: str
    band: str  # from the lowest to the highest values
    dots: list[tuple[float, float, str]]
    last: str


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    marks: list[Mark]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(
    title: str, curves: list[Curve], marks: list[Mark], span: tuple[float, float], from_zero: bool
) -> Chart:
    """`span` is that of the x axis, which all charts of a page share."""
    sound = [curve for curve in curves if not curve.is_wrecked] or curves
    points = [point for curve in sound for point in curve.points]
    low = 0.0 if from_zero else min(point[2] for point in points)
    high = max(point[3] for curve in sound for point in _settled(curve))
    room = 0.04 * ((high - low) or abs(high) or 1)
    if not from_zero:
        low -= room
    high += room
    x_of = _scale(*span, LEFT, RIGHT)
    y_of = _scale(low, high, BOTTOM, TOP)

    def line(curve: Curve) -> Line:
        def drawn(column: int) -> list[str]:
            return [f"{x_of(point[0])},{y_of(point[column])}" for point in curve.points]

        has_range = any(point[2] != point[3] for point in curve.points)
        few = curve.points if len(curve.points) <= FEW_POINTS else ()
        dots = [(x_of(x), y_of(mean), f"{short(x)}: {short(mean)}") for x, mean, *_ in few]
        band = " ".join([*drawn(2), *reversed(drawn(3))]) if has_range else ""
        return Line(curve.name, curve.colour, " ".join(drawn(1)), band, dots, short(curve.points[-1][1]))

    return Chart(
        title,
        [line(curve) for curve in curves],
        [mark._replace(x=x_of(mark.x)) for mark in marks],
        [(x_of(x), short(x)) for x in _ticks(*span) if x == int(x)],
        [(y_of(y), short(y)) for y in _ticks(low, high)],
    )


def short(value: float) -> str:
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if size <= abs(value) < 1e15:
            return f"{value / size:.4g}{unit}"
    return f"{value:.4g}"


def _settled(curve: Curve) -> Sequence[tuple[float, float, float, float]]:
    """Losses and gradients start so high that they would flatten the rest."""
    return curve.points[int(UNSETTLED * len(curve.points)) :]


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    """What lies far outside is brought near, where the chart cuts it off."""
    return lambda value: round(
        start + (end - start) * max(-1, min(2, (value - low) / ((high - low) or 1))), 1
    )


def _ticks(low: float, high: float) -> list[float]:
    """Three to seven round values."""
    if not 0 < high - low < math.inf:
        return [low]
    unit = 10 ** math.floor(math.log10((high - low) / 6))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (unit * factor) <= 6.5)
    return [gap * n for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
