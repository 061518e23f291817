"""Progress while training: a live panel with a curve in a terminal, plain lines anywhere else."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile

from rich.console import Group
from rich.progress_bar import ProgressBar
from rich.text import Text

from lehr.config import Plan
from lehr.report import terminal
from lehr.report.metrics import Metrics
from lehr.report.tables import choices_line
from lehr.report.terminal import duration
from lehr.report.views import PLAIN, View, shown
from lehr.text import printable

LINE_SECONDS = 10
FRAME_SECONDS = 0.25
CURVE_ROWS = 6
CURVE_POINTS = 512
_BLOCKS = " ▁▂▃▄▅▆▇█"
_HELD_OUT = ("eval_reward", "eval_exact_match", "eval_loss", "eval_accuracy", "eval_margin")


class Curve:
    """Means over ever longer stretches of steps, so that any run fits in bounded memory."""

    def __init__(self) -> None:
        self._points: list[list[float]] = []  # sum and count
        self._stride = 1

    def add(self, value: float) -> None:
        if self._points and self._points[-1][1] < self._stride:
            self._points[-1] = [self._points[-1][0] + value, self._points[-1][1] + 1]
            return
        if len(self._points) == CURVE_POINTS:
            pairs = zip(self._points[::2], self._points[1::2], strict=True)
            self._points = [[a[0] + b[0], a[1] + b[1]] for a, b in pairs]
            self._stride = 2 * self._stride
        self._points.append([value, 1])

    def draw(self, width: int) -> list[str]:
        points = self._points
        columns = min(max(1, width - 7), len(self._points))
        parts = (
            points[n * len(points) // columns : (n + 1) * len(points) // columns] for n in range(columns)
        )
        means = [sum(total for total, _ in part) / sum(number for _, number in part) for part in parts]
        if not means:
            return []
        # The first steps fall so steeply that they would flatten the rest.
        low = min(means)
        high = max(means[len(means) // 10 :])
        eighths = [1 + round((mean - low) / ((high - low) or 1) * (8 * CURVE_ROWS - 1)) for mean in means]
        decimals = 3 if max(abs(low), abs(high)) < 1 else 2
        labels = {CURVE_ROWS - 1: f"{high:6.{decimals}f} ", 0: f"{low:6.{decimals}f} "}
        return [
            labels.get(row, " " * 7)
            + "".join(_BLOCKS[min(8, max(0, height - 8 * row))] for height in eighths)
            for row in reversed(range(CURVE_ROWS))
        ]


class Progress:
    def __init__(
        self, plan: Plan, views: Mapping[str, View], peak_speed: Callable[[int], float] | None = None
    ) -> None:
        """`peak_speed` gives the tokens a second at the devices' full rate, by the length of a row."""
        self._peak_speed = peak_speed
        self._plan = plan
        self._views = views
        self._view = PLAIN
        self._console = terminal.console()
        self._curve = Curve()
        self._speeds: deque[float] = deque(maxlen=50)
        self._paces: deque[float] = deque(maxlen=50)  # seconds for a planned token, which may be padding
        self._stepped_at: float | None = None
        self._shown_at = -math.inf
        self._live = terminal.panel(self._console) if self._console.is_interactive else None

    def show(self, metrics: Metrics, figures: Sequence[str] = ()) -> None:
        """`figures` names those of the objective."""
        self._take_in(metrics)
        for line in self._evaluation(metrics):
            self._print(f"step {metrics['step']:,}  {line}")
        due = time.monotonic() - self._shown_at >= (FRAME_SECONDS if self._live else LINE_SECONDS)
        if not due and metrics["step"] != self._plan.phase(metrics["step"]).last_step:
            return
        self._shown_at = time.monotonic()
        parts = self._parts(metrics, figures)
        if self._live is None:
            self._print("  ".join(parts))
            return
        width = min(self._console.width, 78)
        curve = [] if self._console.options.ascii_only else self._curve.draw(width)
        drawn = [Text("\n".join(curve), "cyan")]
        if curve and any(view.label != PLAIN.label for view in self._views.values()):
            drawn.insert(
                0, Text(printable(f"{self._view.label}: {self._name(self._view.leading[0])}"), "dim")
            )
        bar = ProgressBar(self._plan.steps, metrics["step"], width)
        lines = "\n".join(_wrapped(parts, self._console.width))
        self._live.update(Group(*drawn, bar, Text("\n" + printable(lines))))
        self._live.start()
        self._live.refresh()

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def _take_in(self, metrics: Metrics) -> None:
        view = self._views[metrics["phase"]]
        if view.label != self._view.label:  # which has another loss, and another speed
            self._curve = Curve()
            self._speeds.clear()
            self._paces.clear()
            self._stepped_at = None
        self._view = view
        if (value := metrics.get(view.leading[0])) is not None:
            self._curve.add(value)
        now = time.monotonic()
        if metrics["loss"] is not None and metrics["tokens_per_second"]:
            self._speeds.append(metrics["tokens_per_second"])
        if metrics["loss"] is not None and self._stepped_at is not None:
            self._paces.append((now - self._stepped_at) / self._plan.phase(metrics["step"]).tokens_per_step)
        self._stepped_at = now

    def _evaluation(self, metrics: Metrics) -> list[str]:
        lines = [
            f"{name}: {choices_line(result)}" for name, result in metrics.get("eval_choices", {}).items()
        ]
        by_source = {
            "eval_loss": self._view.held_out_parts(metrics),
            "eval_reward": {name: own["reward"] for name, own in metrics.get("eval_answers", {}).items()},
        }
        parts = []
        for figure in _HELD_OUT:
            if metrics.get(figure) is None and not (figure in by_source and figure in metrics):
                continue
            each = [f"{name} {shown(figure, value)}" for name, value in by_source.get(figure, {}).items()]
            details = f" ({', '.join(each)})" if len(each) > 1 else ""
            is_unlike = figure == "eval_loss" and self._view.measure(figure, metrics) != self._view.label
            title = "cross-entropy" if is_unlike else figure.removeprefix("eval_")
            parts.append(f"{title} {shown(figure, metrics[figure])}{details}")
        for name, value in metrics.get("eval_losses", {}).items():
            if name not in by_source["eval_loss"]:
                lines.append(f"held-out cross-entropy of {name} {shown('loss', value)}")
        return [*lines, f"held-out {'  '.join(parts)}"] if parts else lines

    def _parts(self, metrics: Metrics, figures: Sequence[str]) -> list[str]:
        plan = self._plan
        view = self._view
        parts = [f"step {metrics['step']:,}/{plan.steps:,}"]
        for name in dict.fromkeys([*view.leading, "loss", *figures]):
            value = metrics.get(name)
            if value is None and name != "loss":
                continue
            is_known = bool(view.measure(name, metrics))  # a plugin's `accuracy` need be no share
            parts.append(f"{self._name(name)} {shown(name, value) if is_known else format(value, '.4g')}")
        parts.append(f"lr {metrics['lr']:.2e}")
        if len(plan.phases) > 1:
            parts.append(metrics["phase"])
        if self._speeds:
            speed = statistics.median(self._speeds)  # which a compilation does not move
            parts.append(f"{speed:,.0f} tokens/s")
            if self._peak_speed and view.has_usual_cost:
                parts.append(f"MFU {speed / self._peak_speed(plan.phase(metrics['step']).seq_len):.0%}")
            parts.append(self._time_left(metrics, statistics.median(self._paces or [1 / speed])))
        return parts

    def _time_left(self, metrics: Metrics, pace: float) -> str:
        """Up to the next objective, whose speed is not known yet."""
        plan = self._plan
        ahead = (phase for phase in plan.phases if phase.last_step >= metrics["step"])
        *_, last = takewhile(lambda phase: self._views[phase.name].label == self._view.label, ahead)
        left = duration(pace * (plan.tokens(last.last_step) - metrics["tokens"]))
        return f"{left} left" if last.last_step == plan.steps else f"{left} to the end of {last.name}"

    def _name(self, figure: str) -> str:
        return self._view.loss_name if figure == "loss" else figure

    def _print(self, line: str) -> None:
        self._console.print(printable(line), soft_wrap=True)


def _wrapped(parts: list[str], width: int) -> list[str]:
    """A figure stays beside its name."""
    lines = parts[:1]
    for part in parts[1:]:
        if len(joined := f"{lines[-1]}  {part}") <= width:
            lines[-1] = joined
        else:
            lines.append(part)
    return lines
