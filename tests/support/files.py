"""Where the checkout is, and what a folder holds."""

from pathlib import Path

REPOSITORY = Path(__file__).parents[2]


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}
