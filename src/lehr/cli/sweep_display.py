"""What `lehr sweep` shows: the runs to come, a line for each that ends, and the ranking."""

import time
from collections.abc import Callable, Sequence

from rich.console import Group
from rich.text import Text

from lehr.cli.jobs import Watcher
from lehr.report import metrics, terminal
from lehr.report.ranking import Column, Summary, Table
from lehr.report.views import shown
from lehr.sweep.checks import Checked
from lehr.sweep.folder import Member
from lehr.sweep.measure import FIGURES
from lehr.sweep.standing import Standing
from lehr.sweep.summary import value_columns
from lehr.text import printable

FRAME_SECONDS = 0.5
LINE_SECONDS = 60


def print_runs(members: Sequence[Member], checked: Sequence[Checked]) -> None:
    def left(each: Checked) -> str:
        if each.is_over:
            return "none"
        return f"{each.steps - each.step:,}" + (f" of {each.steps:,}" if each.step else "")

    columns = [
        *value_columns([member.combination.values for member in members]),
        Column("parameters", [terminal.count(each.parameters) for each in checked]),
        Column("steps to go", list(map(left, checked))),
        Column("estimate", ["" if each.is_over else terminal.duration(each.seconds) for each in checked]),
    ]
    Table("", columns).print()


def print_summary(summary: Summary) -> None:
    for table in summary.tables:
        table.print()
    console = terminal.console()
    for line in (*summary.reasons, *summary.caveats):
        console.print(printable(line), end="\n\n", soft_wrap=not console.is_terminal)


class SweepProgress(Watcher):
    """In a terminal, the runs under way stay at the bottom. Elsewhere each gets a line a minute."""

    def __init__(self, steps: dict[str, int], read: Callable[[Member, str | None], Standing]) -> None:
        """`steps` has those of each run that is to train, by its name."""
        self._steps = steps
        self._read = read
        self._ended = 0
        self._console = terminal.console()
        self._live = terminal.panel(self._console) if self._console.is_interactive else None
        self._shown_at = time.monotonic()

    def on_wait(self, running: Sequence[Member], is_stopping: bool) -> None:
        if time.monotonic() - self._shown_at < (FRAME_SECONDS if self._live else LINE_SECONDS):
            return
        self._shown_at = time.monotonic()
        lines = [printable(f"{self._progress(member)}  {member.label}") for member in running]
        if self._live is None:
            self._console.print("\n".join(lines), soft_wrap=True)
            return
        if is_stopping:
            lines.append("Saving and stopping.")
        self._live.update(Group(*(Text(line, "cyan", no_wrap=True, overflow="ellipsis") for line in lines)))
        self._live.start()
        self._live.refresh()

    def on_end(self, member: Member, failure: str | None) -> None:
        self._ended += 1
        standing = self._read(member, failure)
        figure = standing.measure.figure
        outcome: str = standing.state
        if standing.state == "finished":
            outcome = f"{FIGURES[figure]} {shown(figure, standing.score(figure))}"
        if self._live:
            self._live.update(Group())
        line = f"{self._ended}/{len(self._steps)}  {member.label}: {outcome}"
        self._console.print(printable(line), soft_wrap=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()
        if self._ended:
            self._console.print()

    def _progress(self, member: Member) -> str:
        line = metrics.last_line(member.folder.metrics)
        if not line:
            return "starting"
        figure = "reward" if "reward" in line else "loss"
        steps = f"{self._steps[member.name]:,}"
        return f"step {line['step']:>{len(steps)},}/{steps}  {figure} {shown(figure, line.get(figure))}"
