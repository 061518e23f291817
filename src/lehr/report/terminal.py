"""The console, and numbers as people read them."""

from rich.console import Console
from rich.live import Live

_panels: list[Live] = []


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # rich would end the process


def console() -> Console:
    """Takes no text for markup. In a log file, tables are not squeezed into 80 columns."""
    if _panels and _panels[0].is_started:
        return _panels[0].console  # any other would write over the panel
    width = None if Console().is_terminal else 160
    return _Console(markup=False, emoji=False, highlight=False, width=width)


def panel(console: Console) -> Live:
    """Stays at the bottom of the screen, and all that is printed meanwhile goes above it."""
    _panels[:] = [Live(console=console, auto_refresh=False)]
    return _panels[0]


def count(value: float) -> str:
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if value >= size:
            return f"{value / size:,.2f}{unit}"
    return f"{value:,.0f}"


def size(value: float) -> str:
    if value >= 1e9:
        return f"{value / 1e9:,.1f} GB"
    decimals = 0 if value >= 1e7 else 1
    return f"{value / 1e6:,.{decimals}f} MB"


def duration(seconds: float) -> str:
    minutes = seconds / 60
    hours = seconds / 3600
    if seconds < 90:
        return f"{seconds:.0f} s"
    if minutes < 90:
        return f"{minutes:.0f} min"
    if hours < 48:
        return f"{hours:.1f} h"
    return f"{hours / 24:,.1f} days"


def loss(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"
