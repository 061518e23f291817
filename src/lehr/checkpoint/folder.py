"""A run folder: where each thing lies, who may write to it, and which checkpoint is the newest whole one."""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from lehr.checkpoint.checkpoint import FILES, Checkpoint
from lehr.checkpoint.record import Record
from lehr.config import Run, dump_run, load_run
from lehr.config.paths import RECORD, is_run_folder
from lehr.errors import Refusal
from lehr.files import PARTIAL_SUFFIX, read_json, remove_folder, write_json, write_text

log = logging.getLogger(__name__)

LITTER = {".DS_Store", "desktop.ini", "Thumbs.db"}  # what file browsers leave in a folder

State = Literal["running", "stopped", "finished", "failed"]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.final = path / "final"
        self.phases = path / "phases"
        self.tokenizer = path / "tokenizer"
        self.metrics = path / "metrics.jsonl"
        self.events = path / "events.jsonl"
        self._record = path / RECORD
        self._status = path / "status.json"
        self._lock = path / ".lock"

    @property
    def is_run(self) -> bool:
        return is_run_folder(self.path)

    def record(self) -> Record:
        return Record.from_json(read_json(self._record), self._record)

    def write_record(self, record: Record) -> None:
        write_json(self._record, {"kind": "lehr_run"} | record.to_json())
        write_text(self.path / "run.yaml", dump_run(record.run))

    def keep_edited_run_file(self, launched_from: Path | None) -> None:
        """run.yaml is about to be rewritten, which must not lose an edit that was never run."""
        path = self.path / "run.yaml"
        if not path.exists() or (launched_from and launched_from.exists() and path.samefile(launched_from)):
            return
        if self.is_run and _is_edited(path, self.record().run):
            kept = path.replace(self.path / "run.edited.yaml")
            log.warning(
                f"{path} differs from the run, and this command does not read it. It is kept as {kept.name}."
            )

    def status(self) -> dict[str, Any]:
        """Empty if it is missing or damaged: the checkpoints tell the same."""
        try:
            return read_json(self._status)
        except Refusal:
            return {}

    def write_status(self, state: State, step: int, **details: Any) -> None:
        write_json(self._status, {"state": state, "step": step, "world_size": 1, **details})

    def check_ours(self) -> None:
        """Refuses a folder that holds anything but a run, and one that another process is training in."""
        if self.path.exists() and not self.is_run:
            ours = (self._lock.name, PARTIAL_SUFFIX, *LITTER)
            if self.path.is_file() or not all(
                entry.name.endswith(ours) or (entry / "locks/CACHEDIR.TAG").exists()
                for entry in self.path.iterdir()
            ):
                raise Refusal(
                    f"{self.path} is not empty and is not a lehr run, so it is left alone. "
                    "Choose another folder.",
                    "output",
                )
        self.check_idle()

    def check_idle(self) -> None:
        if self.status().get("state") == "running":
            with self.locked():
                pass

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The lock goes with its process, so a killed run leaves none behind."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self._lock, thread_local=False)
            lock.acquire(timeout=0.2)
        except Timeout:
            raise Refusal(
                f"Another process is training in {self.path}. Stop it first, or choose another `output`."
            ) from None
        except OSError as error:
            raise Refusal(
                f"Cannot write to {self.path}: {error.strerror}. Choose another `output`."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / "checkpoints" / f"step-{step}")

    def checkpoint_steps(self) -> list[int]:
        """Newest first, whole or not."""
        names = (re.fullmatch(r"step-([1-9]\d*)", path.name) for path in self.path.glob("checkpoints/*"))
        steps = (int(name[1]) for name in names if name)
        return sorted((step for step in steps if self._entries(step) & FILES), reverse=True)

    def newest_whole_step(self) -> int:
        """0 if there is none."""
        for step in self.checkpoint_steps():
            checkpoint = self.checkpoint(step)
            damage = checkpoint.damage()
            if not damage:
                return step
            log.warning(f"Passing over the damaged checkpoint {checkpoint.path}: {damage}.")
        return 0

    def clear_after(self, step: int) -> None:
        """Removes what a killed writer left, and moves the damaged checkpoints after `step` aside."""
        for pattern in (f".*{PARTIAL_SUFFIX}", f"*/.*{PARTIAL_SUFFIX}"):
            for partial in list(self.path.glob(pattern)):
                if partial.is_dir():
                    shutil.rmtree(partial)
                else:
                    partial.unlink()
        for known in self.checkpoint_steps():
            if known > step:
                self.set_aside(known)

    def set_aside(self, step: int) -> None:
        places = (self.path / "damaged" / f"step-{step}{f'.{n}' if n else ''}" for n in count())
        place = next(place for place in places if not place.exists())
        place.parent.mkdir(exist_ok=True)
        self.checkpoint(step).path.rename(place)

    def prune(self, keep: int) -> None:
        """A checkpoint into which somebody has put files of their own is left alone."""
        for step in self.checkpoint_steps()[keep:]:
            path = self.checkpoint(step).path
            if self._entries(step) == self.checkpoint(step).files and not path.is_symlink():
                with suppress(PermissionError):  # on Windows, it is open somewhere; the next save tries again
                    remove_folder(path)

    def _entries(self, step: int) -> set[str]:
        return {entry.name for entry in self.checkpoint(step).path.glob("*")} - LITTER


def _is_edited(run_file: Path, run: Run) -> bool:
    """An earlier lehr wrote the same run with fewer keys. Only a person writes comments."""
    if run_file.read_bytes() == dump_run(run).encode():
        return False
    if b"#" in run_file.read_bytes():
        return True
    try:
        return load_run(run_file) != replace(run, output=str(run_file.parent))
    except Refusal:
        return True
