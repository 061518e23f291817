"""An open run → a `Job` with nothing left open. Start at `resolver.py`."""
