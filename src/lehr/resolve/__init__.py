"""An open run → a `Job` with nothing left open. Start at `resolver.py`."""

from lehr.planning import sizing as sizing  # where two tests still look for it
