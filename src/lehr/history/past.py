"""What a run folder has saved, and what of a run therefore can no longer change."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lehr.checkpoint.folder import RunFolder
from lehr.checkpoint.record import Record
from lehr.config import Plan, Run, run_to_mapping
from lehr.config.schema import flattened
from lehr.config.sources import Source
from lehr.distributed.team import Team
from lehr.errors import Refusal
from lehr.spec.model import LABELS

FIXED = (
    "seed",
    "model",
    "separators",
    "isolate_documents",
    "chunk_length",
    "optimizer",
    "freeze",
    "lora",
    "init",
    "take_over",
    "z_loss",
    "objective",
    "padding_id",
)
FREE_KEYS = (*(f"model.{label}" for label in LABELS), "optimizer.offload")  # in sections that are fixed
# A run that began without one of these has used the portable kernel, and keeps it.
KERNELS_THAT_STAY = (
    "prefixes",
    "deltanet",
    "muon",
    "head",
    "shapes",
    "fp32_products",
    "projections",
    "residual",
)
# The words that say the same as a key which is left out of a resolved run.
OFF = {
    "lora.base": "fp32",
    "lora.tables": "fp32",
    "optimizer.state": "fp32",
    "optimizer.offload": False,
    "checkpoint.self_contained": False,
    **{f"kernels.{key}": "portable" for key in KERNELS_THAT_STAY},
}


class PastChanged(Refusal):
    def __init__(
        self,
        key: str,
        change: str,
        step: int,
        way_back: str = "undo the edit or run `lehr train` on the folder",
    ) -> None:
        super().__init__(
            f"{change}, but the run in this output folder has trained {step:,} steps the earlier way. "
            f"To carry on, {way_back}. For a new run, set another `output`.",
            key,
        )
        self.setting = key
        self.change = change


@dataclass(frozen=True)
class Baseline:
    """What a run file is an edit of: the user's own earlier one, or the folder's run.yaml."""

    written: Run
    resolved: Run

    @classmethod
    def of(cls, asked: Run, record: Record) -> "Baseline":
        own = cls(record.asked, record.request)
        if not set(record.run.phase_names) <= set(asked.phase_names):
            return own
        return min(own, cls(record.run, record.run), key=lambda each: len(changes(each.written, asked)))


@dataclass(frozen=True)
class Past:
    record: Record
    baseline: Baseline
    step: int  # up to which the run is fixed, because something was saved there
    finished: bool
    recorded_at: float  # when a launch last found the data unchanged
    has_new_base: bool = False  # the user has named another place for it, which `record` has here

    @classmethod
    def of(cls, folder: RunFolder, asked: Run) -> "Past | None":
        """None where nothing has been saved yet."""
        if not folder.is_run or (not folder.has_saved and folder.record_json()[1]):
            return None
        record = folder.record()
        status = folder.status()
        saved = folder.checkpoint_steps()
        plan = Plan(record.run)
        baseline = Baseline.of(with_begun_rules(asked, record), record)
        recorded_at = folder.record_file.stat().st_mtime if folder.record_file.exists() else time.time()
        has_ended = status.get("state") == "finished" and status["step"] == plan.steps
        if not status:  # it is lost, and the models tell
            has_ended = folder.final.exists() and (folder.phases / plan.phases[-1].name).exists()
        if has_ended and (folder.final.exists() or not saved):
            return cls(record, baseline, plan.steps, True, recorded_at)
        saved += [phase.last_step for phase in plan.phases if (folder.phases / phase.name).exists()]
        return cls(record, baseline, max(saved), False, recorded_at) if saved else None

    def step_to_resume(self, folder: RunFolder, team: Team | None) -> int:
        """If that is before `step`, the steps between are trained again as they were."""
        step = folder.newest_whole_step(team)
        if self.finished and not step:
            raise Refusal(
                f"{folder.path} has no checkpoint left to extend the run from. To train its model further, "
                f"choose another `output` and set `model: {folder.final}`.",
                "output",
            )
        return step


def with_begun_rules(asked: Run, record: Record) -> Run:
    """A source keeps the rules that it was first read by, and so its files, its ids and its kind."""

    def kept(sources: dict[str, Source], begun: dict[str, Source]) -> dict[str, Source]:
        return {
            name: replace(source, rules=min(source.rules, begun.get(name, source).rules))
            for name, source in sources.items()
        }

    evaluation = replace(asked.eval, sources=kept(asked.eval.sources, record.run.eval.sources))
    return replace(asked, sources=kept(asked.sources, record.run.sources), eval=evaluation)


def is_same_reference(now: str | None, then: str | None) -> bool:
    """The name of a folder that is gone since now reads like a hub id."""
    if not (now and then):
        return False
    is_gone = Path(then).is_absolute() and not Path(then).exists()
    return now == then or (is_gone and Path(then).parts[-len(Path(now).parts) :] == Path(now).parts)


def settings_of(run: Run) -> dict[str, Any]:
    """By dotted key. Where the run lies is none of them."""
    return {key: value for key, value in flattened(run_to_mapping(run)) if key != "output"}


def changes(old: Run, new: Run) -> dict[str, str]:
    """By dotted key: "old → new"."""
    before = settings_of(old)
    after = settings_of(new)
    found = {}
    for key in before | after:
        old_value = before.get(key, OFF.get(key))
        new_value = after.get(key, OFF.get(key))
        if old_value == new_value:
            continue
        if key.endswith(".kind") and {before.get(key), after.get(key)} == {None, "text"}:
            continue  # the kind of plain text may stay open
        found[key] = f"{before.get(key, 'not set')} → {after.get(key, 'not set')}"
    return found
