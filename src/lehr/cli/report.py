"""Run folders, finished or running → their report. It only reads them, and needs no torch."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lehr.checkpoint.folder import RunFolder
from lehr.config import Plan, Run
from lehr.config.plan import PlannedPhase
from lehr.config.schema import flattened, to_plain
from lehr.errors import Refusal
from lehr.files import explaining_write, write_text
from lehr.report import events, page, terminal
from lehr.report.history import History
from lehr.saved import runs_inside

MAX_RUNS = 32


def write_report(paths: Sequence[str], output: str | None = None) -> Path:
    folders = list({folder.path: folder for folder in map(_run_folder, paths)}.values())
    if len(folders) > MAX_RUNS:
        raise Refusal(f"A report compares up to {MAX_RUNS} runs, and these are {len(folders)}. Name fewer.")
    target = Path(output or paths[0]).absolute()
    target = target / "report.html" if target.is_dir() else target
    if target.exists() and not _is_report(target):
        raise Refusal(f"{target} is no report of lehr's, so it is left alone. Choose another --output.")
    points = page.points_for(len(folders))
    text = page.render([_shown(*pair, points) for pair in zip(folders, _names(folders), strict=True)])
    with explaining_write(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        write_text(target, text)
    return target


def _run_folder(path: str) -> RunFolder:
    place = Path(os.path.abspath(path))  # noqa: PTH100, without `..` and with its links
    for folder in (RunFolder(place), *runs_inside(place)):
        if folder.is_run or folder.metrics.is_file():
            return folder
    raise Refusal(f"{path} is not a run folder. Name the `output` of a run that has begun, like runs/NAME.")


def _is_report(path: Path) -> bool:
    with explaining_write(path), path.open("rb") as file:
        return page.SIGNATURE.encode() in (head := file.read(300)) or not head


def _names(folders: list[RunFolder]) -> list[str]:
    """As many of their paths' last parts as tell them apart."""
    depth = 1
    while len(set(names := ["/".join(folder.path.parts[-depth:]) for folder in folders])) < len(folders):
        depth += 1
    return names


def _shown(folder: RunFolder, name: str, points: int) -> page.Shown:
    history = History.read(folder.metrics, points)
    latest = history.latest
    seen = events.read(folder.events)
    status = folder.status()
    record = folder.record() if folder.is_run else None
    phases = Plan(record.run).phases if record else []
    if not seen["memory"]:  # a run from before there were events has the peak of each phase
        peaks = status.get("peak_memory", {})
        done = latest.get("step", 0)
        seen["memory"] = [
            {"step": min(done, p.last_step), "bytes": peaks[p.name]} for p in phases if p.name in peaks
        ]
    facts = {
        "state": str(status.get("state", "")),
        "step": f"{latest.get('step', 0):,}" + (f" of {phases[-1].last_step:,}" if phases else ""),
        "tokens": terminal.count(latest.get("tokens", 0)),
        "loss": terminal.loss(latest.get("loss")),
        "held out": terminal.loss(latest.get("eval_loss")),
    }
    if record and record.run.model:
        spec = record.run.model.spec()
        if spec.is_described:  # a plain module would have to be built
            facts["parameters"] = terminal.count(spec.parameter_count)
        devices = record.run.mesh.size
        facts["device"] = f"{devices} x {record.hardware}" if devices > 1 else record.hardware
    described: list[dict[str, Any]] = [
        {
            "name": phase.name,
            "steps": f"{phase.steps_before + 1:,} to {phase.last_step:,}",
            "batch": _batch(phase),
            "mix": phase.mix.shares,
        }
        for phase in phases
    ]
    return page.Shown(name, history, seen, facts, described, _settings(record.run) if record else {})


def _batch(phase: PlannedPhase) -> str:
    unit = " samples" if phase.samples_per_step else ""
    return f"{phase.rows_per_step:,}{unit} x {phase.seq_len:,}"


def _as_typed(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _settings(run: Run) -> dict[str, str]:
    """As they would be typed in an override."""
    values = flattened(to_plain(replace(run, output=None)))
    return {key: _as_typed(value) for key, value in values}
