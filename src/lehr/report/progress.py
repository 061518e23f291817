"""Progress while training: a live panel with a loss curve in a terminal, plain lines anywhere else."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence

from rich.console import Group
from rich.progress_bar import ProgressBar
from rich.text import Text

from lehr.config import Plan
from lehr.report import terminal
from lehr.report.metrics import Metrics
from lehr.report.tables import choices_line
from lehr.report.terminal import duration, loss
from lehr.text import printable

LINE_SECONDS = 10
FRAME_SECONDS = 0.25
CURVE_ROWS = 6
CURVE_POINTS = 512
_BLOCKS = " ▁▂▃▄▅▆▇█"


class Curve:
    """Mean losses over ever longer stretches of steps, so that any run fits in bounded memory."""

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
        labels = {CURVE_ROWS - 1: f"{high:6.2f} ", 0: f"{low:6.2f} "}
        return [
            labels.get(row, " " * 7)
            + "".join(_BLOCKS[min(8, max(0, height - 8 * row))] for height in eighths)
            for row in reversed(range(CURVE_ROWS))
        ]


class Progress:
    def __init__(self, plan: Plan, peak_speed: Callable[[int], float] | None = None) -> None:
        """`peak_speed` gives the tokens a second at the devices' full rate, by the length of a row."""
        self._peak_speed = peak_speed
        self._plan = plan
        self._console = terminal.console()
        self._curve = Curve()
        self._speeds: deque[float] = deque(maxlen=50)
        self._shown_at = -math.inf
        self._live = terminal.panel(self._console) if self._console.is_interactive else None

    def show(self, metrics: Metrics, figures: Sequence[str] = ()) -> None:
        """`figures` names those of the objective."""
        if metrics["loss"] is not None:
            self._curve.add(metrics["loss"])
            self._speeds.append(metrics["tokens_per_second"])
        for name, result in metrics.get("eval_choices", {}).items():
            self._print(f"step {metrics['step']:,}  {name}: {choices_line(result)}")
        if "eval_loss" in metrics:
            by_source = [f"{name} {loss(value)}" for name, value in metrics["eval_losses"].items()]
            details = f" ({', '.join(by_source)})" if len(by_source) > 1 else ""
            self._print(f"step {metrics['step']:,}  held-out loss {loss(metrics['eval_loss'])}{details}")
        due = time.monotonic() - self._shown_at >= (FRAME_SECONDS if self._live else LINE_SECONDS)
        if not due and metrics["step"] != self._plan.phase(metrics["step"]).last_step:
            return
        self._shown_at = time.monotonic()
        if self._live is None:
            self._print(self._line(metrics, figures))
            return
        width = min(self._console.width, 78)
        curve = [] if self._console.options.ascii_only else self._curve.draw(width)
        bar = ProgressBar(self._plan.steps, metrics["step"], width)
        self._live.update(
            Group(Text("\n".join(curve), "cyan"), bar, Text("\n" + self._line(metrics, figures)))
        )
        self._live.start()
        self._live.refresh()

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def _line(self, metrics: Metrics, figures: Sequence[str]) -> str:
        plan = self._plan
        parts = [f"step {metrics['step']:,}/{plan.steps:,}", f"loss {loss(metrics['loss'])}"]
        parts += [f"{name} {metrics[name]:.4g}" for name in figures if metrics[name] is not None]
        parts.append(f"lr {metrics['lr']:.2e}")
        if len(plan.phases) > 1:
            parts.append(metrics["phase"])
        if self._speeds:
            speed = statistics.median(self._speeds)  # which a compilation does not move
            left = (plan.tokens(plan.steps) - metrics["tokens"]) / speed
            parts.append(f"{speed:,.0f} tokens/s")
            if self._peak_speed:
                parts.append(f"MFU {speed / self._peak_speed(plan.phase(metrics['step']).seq_len):.0%}")
            parts.append(f"{duration(left)} left")
        return "  ".join(parts)

    def _print(self, line: str) -> None:
        self._console.print(printable(line), soft_wrap=True)
