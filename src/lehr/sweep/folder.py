"""A sweep's folder: a run folder for each combination, their logs, the report, and an index of them.

The index lets a combination find its folder again, however its values are spelled or ordered next time.
"""

import re
from collections.abc import Container, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path

from lehr.checkpoint.folder import LITTER, RunFolder
from lehr.config import Run
from lehr.config.schema import to_plain
from lehr.data.cache import key_of
from lehr.errors import Refusal
from lehr.files import PARTIAL_SUFFIX, check_format, explaining_write, read_json, write_json
from lehr.sweep.grid import Combination
from lehr.sweep.measure import Measure

FORMAT = 1
MAX_NAME = 80  # Windows ends a whole path at 260
MAX_VALUE = 32
_FOLDER_NAME = re.compile(r"[a-z0-9_][a-z0-9_.=+-]*")
_HOUSEKEEPING = ("output", "cache", "checkpoint", "report", "time_limit")  # they change no result


@dataclass(frozen=True)
class Member:
    """One run of a sweep."""

    combination: Combination
    run: Run  # with its own folder as `output`

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.run.output or ""))

    @property
    def name(self) -> str:
        return self.folder.path.name

    @property
    def label(self) -> str:
        return self.combination.label

    @property
    def log(self) -> Path:
        return self.folder.path.parent / "logs" / f"{self.name}.log"

    @property
    def has_given_up(self) -> bool:
        """Whether it has failed by diverging."""
        return bool(self.folder.status().get("diverged"))


@dataclass(frozen=True)
class Entry:
    values: dict[str, str]  # as in the latest sweep that had the run
    settings: str  # a hash of the run as it was asked for
    measure: Measure


@dataclass
class SweepFolder:
    path: Path
    entries: dict[str, Entry] = field(default_factory=dict)  # by the names of the run folders

    @classmethod
    def open(cls, path: Path) -> "SweepFolder":
        """Writes nothing."""
        folder = cls(path)
        if folder.index.is_file():
            return cls(path, _read_index(folder.index))
        ours = (".lock", PARTIAL_SUFFIX, *LITTER)
        try:
            is_taken = path.exists() and not all(entry.name.endswith(ours) for entry in path.iterdir())
        except OSError as error:
            raise Refusal(f"cannot use {path}: {error.strerror}. Choose another folder.", "output") from None
        if is_taken:
            problem = "is a run" if RunFolder(path).is_run else "is not empty"
            raise Refusal(
                f"{path} {problem} and not a sweep, so it is left alone. Choose another folder.", "output"
            )
        return folder

    @property
    def index(self) -> Path:
        return self.path / "sweep.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def members(self, asked: Sequence[Member]) -> list[Member]:
        """The same, each with its folder."""
        known = self._known_names(asked)
        taken = {*self.entries, *(entry.name.lower() for entry in self.path.glob("*"))}
        members = []
        for index, member in enumerate(asked):
            name = known.get(index) or _unused(folder_name(member.combination.values), taken)
            taken.add(name)
            members.append(replace(member, run=replace(member.run, output=str(self.path / name))))
        return members

    def _known_names(self, asked: Sequence[Member]) -> dict[int, str]:
        """The folder with a run's settings. Else the one with its values, whose run has then been edited."""
        wanted = [{"settings": settings_hash(each.run), "values": each.combination.values} for each in asked]
        free = dict(self.entries)
        names: dict[int, str] = {}
        for needed in (("settings", "values"), ("settings",), ("values",)):
            for index, own in enumerate(wanted):
                fitting = (
                    name
                    for name, entry in free.items()
                    if all(getattr(entry, key) == own[key] for key in needed)
                )
                if index not in names and (name := next(fitting, None)):
                    names[index] = name
                    del free[name]
        return names

    def record(self, entries: dict[str, Entry]) -> None:
        """Those of earlier sweeps stay, for a later one may have their values again."""
        self.entries |= entries
        runs = {name: asdict(entry) for name, entry in self.entries.items()}
        with explaining_write(self.index):
            write_json(self.index, {"format": FORMAT, "runs": runs})


def settings_hash(run: Run) -> str:
    settings = to_plain(run, brief=True)
    return key_of({key: value for key, value in settings.items() if key not in _HOUSEKEEPING})


def folder_name(values: dict[str, str]) -> str:
    """In lower-case ASCII, which no file system takes for another name. A comma would part it in a sweep."""
    parts = [f"{_plain(key)}={_plain(_ending(value))[:MAX_VALUE]}" for key, value in values.items()]
    return "+".join(parts)[:MAX_NAME].rstrip(".+-") or "as-written"


def _ending(value: str) -> str:
    """Paths mostly differ in their last parts."""
    if value.startswith(("{", "[")):
        return value
    return "-".join(re.split(r"[/\\]+", value.strip("/\\'\""))[-2:])


def _plain(text: str) -> str:
    sign = "-" if re.match(r"-[\d.]", text) else ""
    words = re.findall(r"[a-z0-9_]+(?:\.[a-z0-9_]+)*", re.sub(r"(?<!\w)\.(?=\d)", "0.", text.lower()))
    return sign + "-".join(words) + ("pct" if text.endswith("%") else "")


def _unused(name: str, taken: Container[str]) -> str:
    numbered = (f"{name}+{number}" if number > 1 else name for number in count(1))
    return next(candidate for candidate in numbered if candidate not in taken)


def _read_index(path: Path) -> dict[str, Entry]:
    content = read_json(path)
    try:
        check_format(path, content, FORMAT)
        entries = {
            name: Entry(dict(entry["values"]), entry["settings"], Measure(**entry["measure"]))
            for name, entry in content["runs"].items()
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        entries = {}
    if not entries or not all(map(_FOLDER_NAME.fullmatch, entries)):
        raise Refusal(f"{path} is not as lehr wrote it. Restore it, or choose another `output`.")
    return entries
