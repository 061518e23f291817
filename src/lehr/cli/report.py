"""Run folders, finished or running → their report. It only reads them, and needs no torch."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lehr.checkpoint.folder import RunFolder
from lehr.checkpoint.record import Record
from lehr.config import Plan
from lehr.config.plan import PlannedPhase
from lehr.errors import Refusal
from lehr.files import explaining_write, write_text
from lehr.history.collapse import CollapseWatch
from lehr.history.compare import differing_settings
from lehr.history.divergence import DivergenceWatch
from lehr.history.gaps import describe_gaps
from lehr.history.past import settings_of
from lehr.report import answers, events, page, terminal
from lehr.report.history import History
from lehr.report.ranking import Summary
from lehr.report.views import PLAIN, shown, views_of
from lehr.saved import runs_inside

log = logging.getLogger(__name__)

MAX_RUNS = 32


def write_report(paths: Sequence[str], output: str | None = None) -> Path:
    folders = list({folder.path: folder for folder in map(_run_folder, paths)}.values())
    if len(folders) > MAX_RUNS:
        raise Refusal(f"A report compares up to {MAX_RUNS} runs, and these are {len(folders)}. Name fewer.")
    target = Path(output or paths[0]).absolute()
    target = target / "report.html" if target.is_dir() else target
    check_replaceable(target)
    described = _described(folders, _names(folders))
    for run in described:
        for finding in run.findings:
            log.warning(f"{run.name}: {finding}")
    _write(target, page.render(described))
    return target


def write_sweep_report(target: Path, summary: Summary, runs: Mapping[str, RunFolder]) -> None:
    """The summary has all runs. Of `runs`, which are by name from best to worst, the first are drawn."""
    names = [name for name, folder in runs.items() if folder.is_run]
    if len(names) > MAX_RUNS:
        caveat = f"Below the ranking are the best {MAX_RUNS} runs. `lehr report` draws any others."
        summary = replace(summary, caveats=[*summary.caveats, caveat])
        names = names[:MAX_RUNS]
    check_replaceable(target)
    _write(target, page.render(_described([runs[name] for name in names], names), summary))


def check_replaceable(target: Path) -> None:
    if target.exists() and not _is_report(target):
        raise Refusal(f"{target} is no report of lehr's, so it is left alone. Choose another --output.")


def _described(folders: list[RunFolder], names: list[str]) -> list[page.Shown]:
    if not folders:
        return []
    points = page.points_for(len(folders))
    records = [folder.record() if folder.is_run else None for folder in folders]
    runs = zip(folders, records, names, _settings(records), strict=True)
    return [_shown(folder, record, name, settings, points) for folder, record, name, settings in runs]


def _write(target: Path, text: str) -> None:
    with explaining_write(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        write_text(target, text)


def _run_folder(path: str) -> RunFolder:
    place = Path(os.path.abspath(path))  # noqa: PTH100, without `..` and with its links
    for folder in (RunFolder(place), *runs_inside(place)):
        if folder.is_run or folder.metrics.is_file():
            return folder
    if (place / "sweep.json").is_file():
        raise Refusal(
            f"{path} is a sweep, which writes its report.html when it ends or stops. Name runs in it."
        )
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


def _shown(
    folder: RunFolder, record: Record | None, name: str, settings: dict[str, str], points: int
) -> page.Shown:
    phases = Plan(record.run).phases if record else []
    views = views_of(record.run) if record else {}
    history = History.read(folder.metrics, points, views, {phase.name: phase.steps for phase in phases})
    latest = history.latest
    seen = events.read(folder.events)
    status = folder.status()
    if not seen["memory"]:  # a run from before there were events has the peak of each phase
        peaks = status.get("peak_memory", {})
        done = latest.get("step", 0)
        seen["memory"] = [
            {"step": min(done, p.last_step), "bytes": peaks[p.name]} for p in phases if p.name in peaks
        ]
    facts = {
        "state": str(status.get("state", "unknown" if record else "")),
        "step": f"{latest.get('step', 0):,}" + (f" of {phases[-1].last_step:,}" if phases else ""),
        "tokens": terminal.count(latest.get("tokens", 0)),
        **_last_figures(history),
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
            "objective": views[phase.name].label,
            "steps": f"{phase.steps_before + 1:,} to {phase.last_step:,}",
            "batch": _batch(phase),
            "mix": phase.mix.shares,
        }
        for phase in phases
    ]
    watch = DivergenceWatch.after(folder.metrics, record) if record else None
    findings = _findings(folder, record, watch) if record and watch else []
    step = max(answers.kept_steps(folder.answers), default=0)
    try:
        groups = answers.read(folder.answers, step) or []
    except Refusal as damage:
        findings.append(str(damage))
        groups = []
    is_wrecked = status.get("state") == "failed" or bool(watch and watch.ongoing)
    return page.Shown(
        name, history, seen, facts, described, settings, findings, groups, step, is_wrecked, folder.path.name
    )


def _last_figures(history: History) -> dict[str, str]:
    """Runs share a column only where their figures are alike."""
    view = history.view
    facts = {}
    for figure, title in view.summary_with(history.figures).items():
        measure = view.measure(figure, history.figures)
        heading = title if measure in ("", PLAIN.label) else f"{title}: {measure}"
        facts[heading] = shown(figure, history.latest.get(figure))
    return facts


def _findings(folder: RunFolder, record: Record, watch: DivergenceWatch) -> list[str]:
    """What a reader must know, and might not see in the curves."""
    divergence = watch.divergence
    gaps = describe_gaps(
        folder, record.run, max([folder.status().get("step", 0), *folder.checkpoint_steps()])
    )
    findings = (divergence and divergence.message, _collapse(folder, record), gaps)
    return [finding for finding in findings if finding]


def _collapse(folder: RunFolder, record: Record) -> str | None:
    spec = record.run.model.spec() if record.run.model else None
    if not (spec and spec.is_described):
        return None
    return CollapseWatch.after(folder.metrics, record.run, spec).notice


def _batch(phase: PlannedPhase) -> str:
    unit = " samples" if phase.samples_per_step else ""
    return f"{phase.rows_per_step:,}{unit} x {phase.seq_len:,}"


def _as_typed(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _settings(records: list[Record | None]) -> list[dict[str, str]]:
    """Of one run all, and of several those that differ, as they would be typed in an override."""
    known = [record for record in records if record]
    found = iter(differing_settings(known) if len(records) > 1 else [settings_of(each.run) for each in known])
    return [{key: _as_typed(value) for key, value in next(found).items()} if each else {} for each in records]
