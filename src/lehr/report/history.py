"""A run's metrics in bounded size: each curve as a few hundred points, and the steps that stand out."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from lehr.report import metrics
from lehr.report.load import Loads, loads_in
from lehr.report.metrics import Metrics

FIGURES = (
    "loss",
    "eval_loss",
    "lr",
    "grad_norm",
    "tokens_per_second",
    "expert_load_max",
    "expert_idle_share",
)
BY_NAME = ("losses", "eval_losses", "eval_choices")


class Point(NamedTuple):
    """Of a stretch of steps. Its extremes keep a single spike in sight."""

    step: float
    mean: float
    low: float
    high: float


@dataclass
class History:
    # By figure, and by source for a figure that has them.
    curves: dict[str, dict[str, list[Point]]] = field(default_factory=lambda: defaultdict(dict))
    tokens: list[tuple[int, int]] = field(default_factory=list)  # at the end of each stretch
    phases: list[tuple[int, str]] = field(default_factory=list)  # with their first steps
    skipped: list[tuple[int, Counter[str]]] = field(default_factory=list)  # a stretch's first, and reasons
    latest: Metrics = field(default_factory=dict)  # each figure's last value
    stride: int = 1
    loads: Loads = field(default_factory=dict)  # the last that are known
    loads_step: int = 0

    @classmethod
    def read(cls, path: Path, points: int) -> "History":
        lines = metrics.count_lines(path)
        stride = max(1, -(-lines // points))
        history = cls(stride=stride)
        if not lines:
            return history
        for _, stretch in groupby(enumerate(metrics.read(path)), lambda pair: pair[0] // stride):
            history._add([line for _, line in stretch])
        return history

    def _add(self, lines: list[Metrics]) -> None:
        trained = [line for line in lines if "skipped" not in line]
        for figure in FIGURES:
            having = trained if figure == "tokens_per_second" else lines
            self._extend(figure, "", [(line["step"], line.get(figure)) for line in having])
        for figure in BY_NAME:
            by_name = defaultdict(list)
            for line in lines:
                for name, value in (line.get(figure) or {}).items():
                    by_name[name].append(
                        (line["step"], value.get("accuracy") if isinstance(value, dict) else value)
                    )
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
        self.curves[figure].setdefault(name, []).append(point)
        if not name:
            self.latest[figure] = values[-1]
