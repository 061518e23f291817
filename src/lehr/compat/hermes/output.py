"""hermes-train's output folder. lehr keeps its own run inside it, and what that run started from."""

import logging
import os
import shutil
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

from lehr.checkpoint.folder import RunFolder
from lehr.compat.hermes.saved import CONFIG, RUN, STATE, WEIGHTS
from lehr.errors import Refusal
from lehr.files import move, read_json, write_json, writing_folder

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
START = "lehr-start"
OPTIMIZER_STATES = ("adamw-state.bin", "muon-state.bin")  # Burn's own records


class Output:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = RunFolder(path / RUN)
        self.start = path / START
        self.config = path / CONFIG
        self.weights = path / WEIGHTS
        self.metrics = path / METRICS
        if any(place.is_file() for place in (path, *path.parents)):
            raise Refusal(f"{path} is a file, or lies inside one. Name a folder with --output.")

    def state(self) -> dict[str, Any]:
        return _state(self.path)

    def write_state(self, state: dict[str, Any]) -> None:
        write_json(self.path / STATE, state | {"parameter_ids": [], "producer": "lehr"})

    @property
    def start_step(self) -> int:
        """Up to which hermes-train trained the run."""
        return _state(self.start).get("step", 0)

    def is_to_be_adopted(self) -> bool:
        """For --resume: whether weights and a step are all that lehr can carry on from."""
        state = self.state() if self.weights.exists() else {}
        has_own_run = self.run.is_run or self.start.exists()
        if not state and not has_own_run:
            problem = f"{self.path} has no {STATE} with weights to resume from. Leave out --resume"
            if self.weights.exists():
                raise Refusal(f"{problem}, and start from its weights with --checkpoint {self.weights}.")
            raise Refusal(f"{problem}, or check --output.")
        if not state:
            return False
        if not has_own_run or state.get("producer") != "lehr":
            return True
        return state["step"] > self.start_step and not self.run.newest_whole_step()

    def adopt(self, config: dict[str, Any]) -> None:
        """Keeps the folder's files as the start of a new run. Cut short, it is simply done again."""
        self._move_within([self.run.path, self.start])
        copies = {STATE: STATE, METRICS: METRICS, CONFIG: "config-before.json"}
        present = {name: copy for name, copy in copies.items() if (self.path / name).exists()}
        self.keep_start(self.weights, config, present)
        self.write_state(self.state())
        for name in OPTIMIZER_STATES:
            if (self.path / name).exists():
                move(self.path / name, self.start / name)

    def keep_start(self, weights: Path, config: dict[str, Any], others: dict[str, str] | None = None) -> None:
        """`others` are files of the output, with the names of their copies."""
        with writing_folder(self.start) as folder:
            shutil.copyfile(weights, folder / WEIGHTS)
            write_json(folder / CONFIG, config)
            for name, copy in (others or {}).items():
                shutil.copyfile(self.path / name, folder / copy)

    def set_aside(self, inputs: Iterable[Path], checkpoint: Path | None) -> Path | None:
        """Clears the way for a new run, and returns where `checkpoint` is afterwards."""
        names = (CONFIG, WEIGHTS, METRICS, STATE, *OPTIMIZER_STATES, RUN, START)
        real = self.path.resolve()
        checkpoint = checkpoint.resolve() if checkpoint else None
        moved = [real / name for name in names if (real / name).exists()]
        if not moved:
            return checkpoint
        must_stay = any(path.resolve().is_relative_to(real) for path in (*inputs, Path.cwd()))
        must_stay |= moved == [real / CONFIG]  # which any folder might have
        if must_stay or self.path.is_symlink() or os.path.ismount(real):
            place = self._move_within(moved)
        else:
            moved = [real]
            place = _free(real.parent, f"{real.name}-previous")
            move(real, place)
            log.warning(f"{self.path} held an earlier run, which is now in {place}.")
        if checkpoint and any(checkpoint.is_relative_to(path) for path in moved):
            return place / checkpoint.relative_to(real)
        return checkpoint

    def _move_within(self, entries: list[Path]) -> Path:
        place = _free(self.path, "previous")
        if entries := [entry for entry in entries if entry.exists()]:
            place.mkdir()
            for entry in entries:
                move(entry, place / entry.name)
            log.warning(f"{self.path} held an earlier run, whose files are now in {place}.")
        return place


def _state(folder: Path) -> dict[str, Any]:
    if not (folder / STATE).exists():
        return {}
    state = read_json(folder / STATE)
    if type(state.get("step")) is not int or state["step"] < 0:
        raise Refusal(
            f"{folder / STATE} has no `step`. Restore it, or start from the weights with --checkpoint."
        )
    return state


def _free(parent: Path, stem: str) -> Path:
    places = (parent / f"{stem}-{number}" for number in count(1))
    return next(place for place in places if not os.path.lexists(place))
