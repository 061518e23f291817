"""The checksums of what a run folder holds: JSON files, checkpoints, the tokenizer and the models."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_128

from lehr.checkpoint.hashing import hash_files
from lehr.errors import Refusal
from lehr.files import file_checksum, read_json, tensor_spans, write_json

if TYPE_CHECKING:
    from lehr.distributed.team import Team

CHECKSUM = "checksum"
DESCRIPTION = "checkpoint.json"
CHECKSUMS = "checksums.json"  # in a checkpoint
MISSING = "is missing"
GARBLED = "is cut short or garbled"
CHANGED = "fails its checksum"
CARD = "README.md"


def write_sealed(path: Path, content: dict[str, Any]) -> None:
    write_json(path, content | {CHECKSUM: _checksum_of(content)})


def read_sealed(path: Path) -> tuple[dict[str, Any], str | None]:
    """What could be read, and its damage. A file that was written without a checksum has none to fail."""
    if not path.is_file():
        return {}, MISSING
    try:
        content = read_json(path)
    except Refusal:
        return {}, GARBLED
    rest = {key: value for key, value in content.items() if key != CHECKSUM}
    is_changed = CHECKSUM in content and content[CHECKSUM] != _checksum_of(rest)
    return content, CHANGED if is_changed else None


def _checksum_of(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def checkpoint_damage(folder: Path, names: list[str], team: "Team | None" = None) -> str | None:
    """In these of its files. Here and below, a `team` helps as in `hash_files`."""
    if missing := [name for name in (*names, CHECKSUMS) if not (folder / name).is_file()]:
        return f"{missing[0]} {MISSING}"
    try:
        checksums = json.loads((folder / CHECKSUMS).read_bytes())
        found = hash_files(file_checksum, [folder / name for name in names], team)
        changed = [name for name, checksum in zip(names, found, strict=True) if checksum != checksums[name]]
    except (ValueError, KeyError, TypeError):
        changed = [CHECKSUMS]
    except OSError as error:
        return f"{error.filename} cannot be read"
    return f"{changed[0]} {CHANGED}" if changed else None


@dataclass(frozen=True)
class SealedFolder:
    """Its checksums lie outside it, since it is handed on as it is.

    One that has none is judged by the files that it `needs`, and by a `twin` that had the same content.
    The settings of a model are there to be edited, so there a change is damage only if it breaks the file.
    """

    path: Path
    checksums: Path
    needs: tuple[str, ...]
    twin: Path | None = None
    is_model: bool = False

    @contextmanager
    def sealing(self, team: "Team | None" = None) -> Iterator[None]:
        """Takes the checksums of what is written meanwhile. Files that a user has put there are not ours."""
        self.checksums.unlink(missing_ok=True)  # a kill must not leave the old ones beside new files
        before = self._versions()
        yield
        self.seal([name for name, version in self._versions().items() if version != before.get(name)], team)

    def seal(self, names: Sequence[str], team: "Team | None" = None) -> None:
        self._write(self._marks(names, team))

    def seal_as_twin(self) -> None:
        """For one without checksums, before it stops being that folder's twin."""
        if self.twin and not self.sealed_files and (settings := self._written_settings()):
            self._write({name: _mark(self.twin / name) for name in self.needs} | settings)

    @property
    def sealed_files(self) -> dict[str, list]:
        """The size and the checksum of each. There are none if their own file is lost."""
        content, damage = read_sealed(self.checksums)
        return content["files"] if CHECKSUM in content and not damage else {}

    def damage(self, thorough: bool = True) -> str | None:
        return next((f"{name} {fault}" for name, fault in self.faults(thorough).items()), None)

    def faults(self, thorough: bool = True, team: "Team | None" = None) -> dict[str, str]:
        """By the names of the files. Unless it is `thorough`, no weights are read."""
        files = self.sealed_files
        found = {name: self._fault(name, files.get(name), thorough) for name in files or self.needs}
        if thorough:
            marks = self._marks([name for name in files if not (found[name] or self._is_setting(name))], team)
            found |= {name: CHANGED for name, mark in marks.items() if mark != files[name]}
        return {name: fault for name, fault in found.items() if fault}

    def edits(self) -> list[str]:
        """The settings that a user has changed, and the templates that one has added."""
        if not (self.is_model and (written := self._written_settings())):
            return []
        templates = (file.relative_to(self.path).as_posix() for file in self.path.rglob("*.jinja"))
        sound = (name for name in sorted({*written, *templates}) if not self._fault_of_setting(name))
        return [name for name in sound if _mark(self.path / name) != written.get(name)]

    def _marks(self, names: Sequence[str], team: "Team | None") -> dict[str, list]:
        return dict(zip(names, hash_files(_mark, [self.path / name for name in names], team), strict=True))

    def _write(self, files: dict[str, list]) -> None:
        self.checksums.parent.mkdir(parents=True, exist_ok=True)
        write_sealed(self.checksums, {"format": 1, "files": files})

    def _written_settings(self) -> dict[str, list]:
        if files := self.sealed_files:
            return {name: mark for name, mark in files.items() if self._is_setting(name)}
        if not self.twin or any(_fault_of_form(self.twin / name) for name in self.needs):
            return {}
        names = (name for name in (*self.needs, CARD) if self._is_setting(name))
        return {name: _mark(self.twin / name) for name in names if (self.twin / name).is_file()}

    def _is_setting(self, name: str) -> bool:
        return self.is_model and ".safetensors" not in name and name != "tokenizer.json"

    def _fault(self, name: str, mark: list | None, thorough: bool) -> str | None:
        """Of sealed weights, only the size is looked at."""
        path = self.path / name
        if not path.is_file():
            return None if name == CARD else MISSING
        if self._is_setting(name):
            return None if _mark(path) == mark else self._fault_of_setting(name)
        if mark is None:
            return _fault_without_seal(path, self.twin if thorough else None)
        return None if path.stat().st_size == mark[0] else CHANGED

    def _fault_of_setting(self, name: str) -> str | None:
        path = self.path / name
        if path.suffix == ".json" or not path.is_file():
            return _fault_of_form(path)
        text = path.read_bytes()
        is_cut = False
        if path.suffix == ".jinja" and self.twin and (self.twin / name).is_file():
            whole = (self.twin / name).read_bytes().rstrip()
            is_cut = len(text) < len(whole) and whole.startswith(text)
        return GARBLED if is_cut or not text or b"\0" in text else None

    def _versions(self) -> dict[str, tuple[int, int]]:
        files = {file: file.stat() for file in sorted(self.path.rglob("*")) if file.is_file()}
        return {
            file.relative_to(self.path).as_posix(): (status.st_ino, status.st_mtime_ns)
            for file, status in files.items()
        }


def _mark(path: Path) -> list:
    """Its size and its XXH3, which is taken about as fast as the file can be read."""
    with path.open("rb") as file:
        return [path.stat().st_size, hashlib.file_digest(file, xxh3_128).hexdigest()]


def _fault_without_seal(path: Path, twin: Path | None) -> str | None:
    if fault := _fault_of_form(path):
        return fault
    if twin is None or _fault_of_form(other := twin / path.name):
        return None
    if _mark(path) == _mark(other):
        return None
    is_reordered = path.suffix == ".json" and read_json(path) == read_json(other)
    return None if is_reordered else f"differs from the one in {twin}"


def _fault_of_form(path: Path) -> str | None:
    """Of JSON or safetensors."""
    if path.suffix == ".json":
        return read_sealed(path)[1]
    if not path.is_file():
        return MISSING
    try:
        end = max(span.stop for span in tensor_spans(path).values())
    except (ValueError, LookupError, TypeError, AttributeError):
        return GARBLED
    return None if path.stat().st_size == end else GARBLED
