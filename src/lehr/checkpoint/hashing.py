"""Checksums of many files, taken by all processes of a team and by threads within each.

A checksum covers a whole file, so a file is the smallest share.
"""

from collections import ChainMap
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from lehr.distributed.dealing import deal_by_cost

if TYPE_CHECKING:
    from lehr.distributed.team import Team

T = TypeVar("T")


class Stamp(NamedTuple):
    """Tells a file on a shared disk from a copy that a node has of its own."""

    size: int
    changed_at: int  # which, unlike the time of the last write, no copy takes along

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(status.st_size, status.st_ctime_ns)


def hash_files(checksum: Callable[[Path], T], paths: Sequence[Path], team: "Team | None" = None) -> list[T]:
    """With a team, for its first process within `run_on_first`.

    What another process cannot read is left to the first, so results and errors are those of its own files.
    """
    found: dict[Path, T] = {}
    if team and team.size > 1:
        stamps = {path: Stamp.of(path) for path in paths}
        dealt = deal_by_cost(stamps.items(), team.size, lambda file: file[1].size)
        found |= ChainMap(*team.share_out([partial(_of_same, checksum, dict(own)) for own in dealt]))
    rest = [path for path in paths if path not in found]
    with ThreadPoolExecutor() as pool:
        found |= zip(rest, pool.map(checksum, rest), strict=True)
    return [found[path] for path in paths]


def _of_same(checksum: Callable[[Path], T], stamps: dict[Path, Stamp]) -> dict[Path, T]:
    with suppress(OSError):
        same = [path for path, stamp in stamps.items() if Stamp.of(path) == stamp]
        return dict(zip(same, hash_files(checksum, same), strict=True))
    return {}
