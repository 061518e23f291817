"""A run folder: where each thing lies, who may write to it, and which copy of a thing is whole.

Reading never writes: what is damaged is read from a copy, and stays until a launch holds the lock.
"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Literal, get_args

from filelock import FileLock, Timeout

from lehr.checkpoint import run_file
from lehr.checkpoint.checkpoint import FILES, Checkpoint
from lehr.checkpoint.record import Record
from lehr.checkpoint.record_file import KIND, checkpoint_folders, read_record
from lehr.checkpoint.seals import CARD, CHECKSUM, SealedFolder, checkpoint_damage, read_sealed, write_sealed
from lehr.config import Plan
from lehr.config.load import dump_plain
from lehr.config.paths import RECORD, is_run_folder
from lehr.data.tokenizer import Tokenizer
from lehr.distributed.team import Team
from lehr.errors import Refusal
from lehr.files import PARTIAL_SUFFIX, move, remove_folder, write_text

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
        self.answers = path / "answers"  # those that each step has sampled
        self.run_file = path / run_file.RUN_FILE
        self.record_file = path / RECORD
        self.status_file = path / "status.json"
        self.branch_file = path / "branch.json"  # what a cool-down was made from
        self._lock = path / ".lock"

    @classmethod
    def around(cls, checkpoint: Path) -> "RunFolder | None":
        """The one among whose checkpoints it lies."""
        checkpoints = checkpoint.absolute().parent
        return cls(checkpoints.parent) if checkpoints.name == "checkpoints" else None

    @property
    def is_run(self) -> bool:
        return is_run_folder(self.path)

    @property
    def has_saved(self) -> bool:
        return bool(self.checkpoint_steps()) or self.final.exists() or any(self.phases.glob("[!.]*"))

    # The record, and run.yaml.

    def record(self) -> Record:
        content, damage = self.record_json()
        if damage and not content:
            raise Refusal(
                f"{self.record_file} {damage}, and no checkpoint has a copy. The run's models can still be "
                f"used by their folders, like {self.final}. To train, choose another `output`."
            )
        if damage:
            log.warning(f"{self.record_file} {damage}, so the copy in the newest checkpoint is used.")
        return Record.from_json(content, self.record_file)

    def record_json(self) -> tuple[dict[str, Any], str | None]:
        return read_record(self.path)

    def write_record(self, record: Record) -> None:
        """And run.yaml. What either held that is not lehr's own is kept."""
        old, damage = self.record_json()
        written = dump_plain(old["run"]) if old else ""
        if run_file.is_lost(self.run_file, written):
            self.set_aside(self.run_file)
        elif self.run_file.is_file() and not run_file.holds(self.run_file, written):
            before = Record.from_json(old, self.record_file) if old else record
            if run_file.has_unused_edits(self.run_file, before.run, record):
                self._keep_run_file()
        if damage:
            self.set_aside(self.record_file)
        content = record.to_json()
        write_sealed(self.record_file, KIND | content)
        write_text(self.run_file, dump_plain(content["run"]))

    def _keep_run_file(self) -> None:
        kept = _unused(self.path / f"run.edited{f'-{n}' if n > 1 else ''}.yaml" for n in count(1))
        move(self.run_file, kept)
        log.warning(
            f"{self.run_file} is written anew. It had edits of its own, so it is kept as {kept.name}."
        )

    # The status.

    def status(self) -> dict[str, Any]:
        """Empty if it is missing or damaged: the checkpoints tell the same."""
        content, damage = read_sealed(self.status_file)
        content.pop(CHECKSUM, None)
        peaks = content.get("peak_memory", {})
        is_sound = (
            content.get("state") in get_args(State)
            and type(content.get("step")) is int
            and isinstance(peaks, dict)
            and all(type(peak) is int for peak in peaks.values())
        )
        return content if is_sound and not damage else {}

    def write_status(self, state: State, step: int, **details: Any) -> None:
        write_sealed(self.status_file, {"state": state, "step": step, "world_size": 1, **details})

    # The tokenizer and the models.

    def sealed_tokenizer(self) -> SealedFolder:
        checkpoints = checkpoint_folders(self.path).values()
        copy = next(
            (path for path in checkpoints if not checkpoint_damage(path, list(Tokenizer.FILES))), None
        )
        return SealedFolder(self.tokenizer, self._checksums_of(self.tokenizer), Tokenizer.FILES, copy)

    def whole_tokenizer(self) -> Path | None:
        """The folder with the run's tokenizer: its own, or else a checkpoint or the final model."""
        own = self.sealed_tokenizer()
        if not (damage := own.damage()):
            return own.path
        copy = own.twin
        if not copy and (self.final / Tokenizer.FILES[0]).exists():
            copy = None if self.sealed_model(self.final).damage() else self.final
        if copy:
            log.warning(f"{own.path} is damaged: {damage}. The copy in {copy} is used.")
        return copy

    def sealed_model(self, path: Path, twin: Path | None = None) -> SealedFolder:
        """`final` or one of the `phases`."""
        index, _ = read_sealed(path / "model.safetensors.index.json")
        shards = index.get("weight_map")
        needs = ["config.json", *(sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else ())]
        if len(needs) == 1:
            needs.append("model.safetensors")
        if any((path / name).exists() for name in Tokenizer.FILES):
            needs.extend(Tokenizer.FILES)
        return SealedFolder(path, self._checksums_of(path), tuple(needs), twin, is_model=True)

    @property
    def finished_step(self) -> int:
        """0 if the run has not finished."""
        status = self.status()
        return status["step"] if status.get("state") == "finished" else 0

    def model_at(self, step: int) -> Path | None:
        """An export of the weights after that step, or else their checkpoint. No weights are read."""
        phases = [
            self.phases / each.name for each in Plan(self.record().run).phases if each.last_step == step
        ]
        exports = [self.final, *phases] if self.finished_step == step else phases
        whole = [path for path in exports if not self.sealed_model(path).damage(thorough=False)]
        return next((path for path in (*whole, self.checkpoint(step).path) if path.exists()), None)

    def whole_export(self) -> Path | None:
        """Of a finished run: `final`, or else the last phase's model."""
        if not self.finished_step:
            return None
        return next((model.path for model in self._last_models() if not model.damage()), None)

    def newest_model(self) -> Path:
        """`final`, or else a checkpoint or the last phase's model."""
        if (step := self.finished_step) and (model := self._finished_model(step)):
            return model
        if step := self.newest_whole_step():
            log.info(f"{self.path} is not finished; using its checkpoint of step {step}.")
            return self.checkpoint(step).path
        if self.final.exists():
            return self.final
        raise Refusal(f"{self.path} has no model yet. Train it until its first checkpoint.")

    def _last_models(self) -> tuple[SealedFolder, SealedFolder]:
        """`final` and its twin, the last phase's."""
        phase = self.phases / self.record().run.phase_names[-1]
        return self.sealed_model(self.final, twin=phase), self.sealed_model(phase, twin=self.final)

    def _finished_model(self, step: int) -> Path | None:
        last = self.checkpoint(step)
        final, phase = self._last_models()
        if self.record().run.export.dtype != "fp32" and not last.damage():
            if edits := [name for name in final.edits() if name != CARD]:
                log.warning(
                    f"{last.path} is used, as it is more exact than {self.final}. To have your edits of "
                    f"{', '.join(edits)}, name that folder."
                )
            return last.path
        if not (damage := final.damage()):
            return self.final
        copies = (phase, last) if last.is_thin else (last, phase)  # best one that needs no base
        copy = next((each.path for each in copies if not each.damage()), None)
        if self.final.exists():
            problem = f"{self.final} is not as it was written: {damage}."
            if not copy:
                raise Refusal(f"{problem} No copy is left. Name that folder to use it as it is.")
            log.warning(f"{problem} {copy} is used instead.")
        return copy

    def _checksums_of(self, folder: Path) -> Path:
        return self.path / "checksums" / f"{folder.relative_to(self.path)}.json"

    # What is kept of a reference, which is the model as it was after `step`.

    def reference_values(self, step: int) -> Path:
        return self.path / "reference" / f"step-{step}.safetensors"

    def reference_weights(self, step: int) -> Path:
        return self.path / "reference" / f"step-{step}-weights.safetensors"

    # Who may write.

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

    # Checkpoints.

    def checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / "checkpoints" / f"step-{step}")

    def checkpoint_steps(self) -> list[int]:
        """Newest first, whole or not."""
        return [step for step in checkpoint_folders(self.path) if self._entries(step) & FILES]

    def newest_whole_step(self, team: Team | None = None) -> int:
        """0 if there is none."""
        for step in self.checkpoint_steps():
            checkpoint = self.checkpoint(step)
            damage = checkpoint.damage(team)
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
                self.set_aside(self.checkpoint(known).path, f"step-{known}")

    def set_aside(self, path: Path, name: str | None = None) -> None:
        """Into damaged/, for it may hold a user's work. By default it keeps its path within the folder."""
        if path.exists():
            move(path, self._place_in("damaged", name or path.relative_to(self.path)))

    def keep_edited(self, path: Path) -> Path:
        """Copies a file into edited/."""
        return Path(shutil.copy(path, self._place_in("edited", path.relative_to(self.path))))

    def _place_in(self, folder: str, name: str | Path) -> Path:
        place = _unused(self.path / folder / f"{name}{f'.{n}' if n else ''}" for n in count())
        place.parent.mkdir(parents=True, exist_ok=True)
        return place

    def prune(self, keep: int) -> None:
        """A checkpoint into which somebody has put files of their own is left alone."""
        for step in self.checkpoint_steps()[keep:]:
            path = self.checkpoint(step).path
            if self._entries(step) == self.checkpoint(step).files and not path.is_symlink():
                with suppress(PermissionError):  # on Windows, it is open somewhere; the next save tries again
                    remove_folder(path)

    def _entries(self, step: int) -> set[str]:
        return {entry.name for entry in self.checkpoint(step).path.glob("*")} - LITTER


def _unused(places: Iterator[Path]) -> Path:
    return next(place for place in places if not place.exists())
