"""A run's metrics in bounded size: each curve as a few hundred points, and the steps that stand out."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from lehr.report import metrics
from lehr.report.load import Loads, loads_in
from lehr.report.metrics import Metrics
from lehr.report.views import PLAIN, View

FIGURES = (
    "loss",
    "eval_loss",
    "eval_reward",
    "eval_exact_match",
    "lr",
    "grad_norm",
    "tokens_per_second",
    "expert_load_max",
    "expert_idle_share",
)
# Each with the key of its value, where a name has several.
BY_NAME = {"losses": "", "eval_losses": "", "eval_choices": "accuracy", "eval_answers": "reward"}


class Measured(NamedTuple):
    """A figure whose values are all alike."""

    figure: str
    measure: str = ""  # see `View.measure`


class Point(NamedTuple):
    """Of a stretch of steps. Its extremes keep a single spike in sight."""

    step: float
    mean: float
    low: float
    high: float


@dataclass
class History:
    # By figure, and by source for a figure that has them.
    curves: dict[Measured, dict[str, list[Point]]] = field(default_factory=lambda: defaultdict(dict))
    tokens: list[tuple[int, int]] = field(default_factory=list)  # at the end of each stretch
    phases: list[tuple[int, str]] = field(default_factory=list)  # with their first steps
    skipped: list[tuple[int, Counter[str]]] = field(default_factory=list)  # a stretch's first, and reasons
    latest: Metrics = field(default_factory=dict)  # each figure's last value, under the last objective
    figures: set[str] = field(default_factory=set)  # all that its lines name
    views: list[View] = field(default_factory=list)  # of the objectives in turn
    stride: int = 1  # the longest
    loads: Loads = field(default_factory=dict)  # the last that are known
    loads_step: int = 0

    @property
    def view(self) -> View:
        return self.views[-1] if self.views else PLAIN

    @classmethod
    def read(cls, path: Path, points: int, views: Mapping[str, View], steps: Mapping[str, int]) -> "History":
        """`views` and planned `steps` are by phase. A short objective after a long one keeps its detail."""
        lines = metrics.count_lines(path)
        planned = Counter[str]()
        for phase, view in views.items():
            planned[view.label] += steps[phase]
        history = cls()
        for view, own in groupby(metrics.read(path), lambda line: views.get(line.get("phase", ""), PLAIN)):
            most = min(lines, planned[view.label] or lines) if len(planned) > 1 else lines
            stride = max(1, -(-most // points))
            history.stride = max(history.stride, stride)
            history.views.append(view)
            history.latest = {}
            history.figures = set()
            while stretch := list(islice(own, stride)):
                history._add(stretch)
        return history

    def _add(self, lines: list[Metrics]) -> None:
        self.figures.update(*lines)
        trained = [line for line in lines if "skipped" not in line]
        for figure in dict.fromkeys([*FIGURES, *self.view.leading, *self.view.own]):
            if figure not in self.figures:
                continue
            having = trained if figure == "tokens_per_second" else lines
            self._extend(figure, "", [(line["step"], line.get(figure)) for line in having])
        for figure, key in BY_NAME.items():
            by_name = defaultdict(list)
            for line in lines:
                for name, value in (line.get(figure) or {}).items():
                    by_name[name].append((line["step"], value.get(key) if isinstance(value, dict) else value))
            for name, values in by_name.items():
                self._extend(figure, name, values)
        for name, own in groupby(lines, lambda line: str(line.get("phase", ""))):
            if not self.phases or self.phases[-1][1] != name:
                self.phases.append((next(own)["step"], name))
        if skipped := [line for line in lines if "skipped" in line]:
            self.skipped.append((skipped[0]["step"], Counter(str(line["skipped"]) for line in skipped)))
        if counted := next(filter(loads_in, reversed(trained)), None):
            self.loads = loads_in(counted)
            self.loads_step = counted["step"]
        self.tokens.append((lines[-1]["step"], lines[-1].get("tokens", 0)))
        self.latest["step"], self.latest["tokens"] = self.tokens[-1]

    def _extend(self, figure: str, name: str, pairs: Iterable[tuple[int, Any]]) -> None:
        known = [(step, y) for step, y in pairs if type(y) in (int, float) and math.isfinite(y)]
        if not known:
            return
        steps, values = zip(*known, strict=True)
        point = Point(sum(steps) / len(steps), sum(values) / len(values), min(values), max(values))
        measured = Measured(figure, self.view.measure(figure, self.figures, name))
        self.curves[measured].setdefault(name, []).append(point)
        if not name:
            self.latest[figure] = values[-1]
