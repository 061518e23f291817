"""`lehr sweep`: find each combination's folder, check them all, train what is left, and rank."""

import json
import logging
import os
import subprocess
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lehr.checkpoint.folder import RunFolder
from lehr.cli import jobs
from lehr.cli.launch import Launched, launch_time, usual_processes
from lehr.cli.report import check_replaceable, write_sweep_report
from lehr.cli.sweep_display import SweepProgress, print_runs, print_summary
from lehr.compat.run_files import load_run
from lehr.config import Run
from lehr.config.paths import check_paths
from lehr.distributed.team import launched_processes, require_distributed
from lehr.errors import FAILED, Refusal
from lehr.hardware import gpu_count
from lehr.report import terminal
from lehr.sweep.checks import Checked, check_all, naming
from lehr.sweep.folder import Entry, Member, SweepFolder, settings_hash
from lehr.sweep.grid import Combination, Grid, label_of
from lehr.sweep.measure import Measure
from lehr.sweep.ranking import Ranking
from lehr.sweep.standing import Standing
from lehr.sweep.summary import caveats_of, describe, summarise
from lehr.text import printable, shell_word
from lehr.training.stopping import interrupting

log = logging.getLogger(__name__)

Result = dict[str, Any]


def sweep(grid: Grid, arguments: Namespace) -> Result:
    if launched_processes() > 1:
        raise Refusal("`lehr sweep` starts its processes itself. Start it once, with --nproc N.")
    folder, members = _members(grid, arguments)
    check_replaceable(folder.report)
    if os.environ.get("WANDB_RUN_ID") and any(member.run.report.wandb for member in members):
        raise Refusal("With WANDB_RUN_ID, all runs would log as one. Unset it.")
    uses_gpus = gpu_count() > 0 and any(member.run.device != "cpu" for member in members)
    slots = jobs.slots_for(arguments.jobs, arguments.nproc, uses_gpus)
    # A check sees what its run will see, and must leave nothing on a GPU.
    is_apart = arguments.jobs > 1 or (uses_gpus and not arguments.check)
    checked = _check_apart(arguments, slots[0]) if is_apart else _check(members, arguments)
    if not uses_gpus:
        _check_memory(checked, arguments.jobs)
    checked = [_as_measured(each, member, folder) for member, each in zip(members, checked, strict=True)]
    if arguments.check:
        return _describe_checks(folder, members, checked, arguments)
    with RunFolder(folder.path).locked():
        if SweepFolder.open(folder.path) != folder:
            raise Refusal(f"Another sweep has just run in {folder.path}. Run the command again.")
        return _train_and_rank(folder, members, checked, slots, arguments)


def _members(grid: Grid, arguments: Namespace) -> tuple[SweepFolder, list[Member]]:
    runs = []
    for combination in grid.combinations:
        with naming(combination.label):
            runs.append(_load(arguments, *combination.overrides, *filter(None, [grid.output])))
    # The run file's own folder stays free for `lehr train`.
    is_named = grid.output or arguments.output
    folder = SweepFolder.open(Path(f"{runs[0].output}{'' if is_named else '-sweep'}"))
    members = folder.members(_distinct(grid.combinations, runs, is_silent=arguments.is_inner))
    for member in members:
        with naming(member.label):
            check_paths(member.run)
    return folder, members


def _distinct(combinations: list[Combination], runs: list[Run], is_silent: bool) -> list[Member]:
    """Without their folders."""
    members: list[Member] = []
    for combination, run in zip(combinations, runs, strict=True):
        member = Member(combination, replace(run, output=None))
        twin = next((other.label for other in members if other.run == member.run), None)
        if twin is None:
            members.append(member)
        elif not is_silent:
            same = "is there twice" if twin == member.label else f"is the same run as {twin}"
            log.warning(f"{member.label} {same}, and is trained once.")
    return members


def _load(arguments: Namespace, *overrides: str) -> Run:
    names = {key: getattr(arguments, key) for key in ("model", "tokenizer", "output")}
    try:
        return load_run(arguments.file, *overrides, data=arguments.data, plugins=arguments.plugins, **names)
    except Refusal as refusal:
        is_list = "found a list" in str(refusal) and any("=[" in override for override in overrides)
        hint = " To try each of its entries, leave out the brackets." if is_list else ""
        raise Refusal(f"{refusal}{hint}", refusal.key) from None


def _train_words(member: Member, arguments: Namespace) -> list[str]:
    """An option and its value are one word, so that neither takes the next for its own."""
    options = [
        ("config-file", arguments.file),
        *(("data", path) for path in arguments.data),
        *(("plugin", path) for path in arguments.plugin),
        *((name, getattr(arguments, name)) for name in ("model", "tokenizer", "nproc")),
        ("stop-after", arguments.stop_after),
    ]
    given = [f"--{name}={value}" for name, value in options if value is not None]
    return ["train", *given, f"output={member.run.output}", *member.combination.overrides]


# Before training.


def _check(members: list[Member], arguments: Namespace) -> list[Checked]:
    def processes_for(run: Run) -> int:
        if (count := arguments.nproc or usual_processes(run) or 1) > 1:
            require_distributed()
        return count

    with interrupting(members[0].run.time_limit, launch_time()):
        return check_all(members, processes_for)


def _check_apart(arguments: Namespace, slot: jobs.Slot) -> list[Checked]:
    command, *words = arguments.words
    inner = [command, "--inner", *words, "--check", "--json", "--jobs=1"]
    with jobs.start(inner, slot, subprocess.PIPE, errors=None) as process:
        output = process.stdout.read() if process.stdout else b""
        if status := process.wait():
            raise Launched(status if status > 0 else FAILED)
    rows = (row["checked"] for row in json.loads(output.splitlines()[-1])["runs"])
    return [Checked(**row | {"measure": Measure(**row["measure"])}) for row in rows]


def _check_memory(checked: list[Checked], count: int) -> None:
    """Each run plans for all of it."""
    largest = sorted((each.memory_share for each in checked if not each.is_over), reverse=True)[:count]
    if largest[1:] and sum(largest) > 1:
        log.warning(
            f"{len(largest)} runs at once may need {sum(largest):.1f} times the memory. Lower --jobs."
        )


def _as_measured(checked: Checked, member: Member, folder: SweepFolder) -> Checked:
    """A run that is over is not evaluated again, whatever has happened to `eval` or its files since."""
    entry = folder.entries.get(member.name)
    return replace(checked, measure=entry.measure) if checked.is_over and entry else checked


def _introduce(folder: SweepFolder, members: list[Member], checked: list[Checked], count: int) -> None:
    left = [each.seconds for each in checked if not each.is_over]
    if not left:
        return
    print_runs(members, checked)
    seconds = terminal.duration(max(sum(left) / count, *left))
    disk = terminal.size(sum(each.disk_bytes for each in checked if not each.is_over))
    print(f"To train: {len(left)} of {len(members)} runs, in about {seconds} and {disk} of disk")
    print(printable(f"Output: {shell_word(folder.path)}"), end="\n\n", flush=True)
    for caveat in caveats_of([each.measure for each in checked]):
        log.warning(caveat)


def _describe_checks(
    folder: SweepFolder, members: list[Member], checked: list[Checked], arguments: Namespace
) -> Result:
    if not arguments.is_inner:
        _introduce(folder, members, checked, arguments.jobs)
        if all(each.is_over for each in checked):
            print("Nothing is left to train.")
    runs = [
        {
            "overrides": list(member.combination.overrides),
            "values": member.combination.values,
            "output": member.run.output,
            "checked": asdict(each),
        }
        for member, each in zip(members, checked, strict=True)
    ]
    return {"state": "checked", "output": str(folder.path), "runs": runs}


# Training, and after it.


def _train_and_rank(
    folder: SweepFolder,
    members: list[Member],
    checked: list[Checked],
    slots: list[jobs.Slot],
    arguments: Namespace,
) -> Result:
    known = {member.name: each for member, each in zip(members, checked, strict=True)}
    folder.record(
        {
            member.name: Entry(member.combination.values, settings_hash(member.run), each.measure)
            for member, each in zip(members, checked, strict=True)
        }
    )

    def read(member: Member, failure: str | None) -> Standing:
        return Standing.read(member, known[member.name].measure, known[member.name].steps, failure)

    due = [member for member in members if _is_due(known[member.name], arguments.stop_after)]
    _introduce(folder, members, checked, arguments.jobs)
    progress = SweepProgress({member.name: known[member.name].steps for member in due}, read)
    try:
        ending = jobs.train_all(due, lambda member: _train_words(member, arguments), slots, progress)
    finally:
        progress.close()

    ranking = Ranking.of([read(member, ending.failures.get(member.name)) for member in members])
    summary = summarise(ranking, folder.path.name)
    print_summary(summary)
    standings = [place.standing for place in ranking.places]
    write_sweep_report(folder.report, summary, {each.member.label: each.member.folder for each in standings})
    is_cut_short = ending.has_left_some or any(_is_short(each, arguments.stop_after) for each in standings)
    interrupted_by = (ending.stopped_by or "a signal to a run") if is_cut_short else None
    print(printable("\n".join(_closing_lines(ranking, folder, interrupted_by))), flush=True)
    places = {"output": str(folder.path), "report": str(folder.report)}
    return {
        "state": _state(standings, is_cut_short),
        "interrupted_by": interrupted_by,
        **places,
        **describe(ranking),
    }


def _is_due(checked: Checked, stop_after: int | None) -> bool:
    is_far_enough = stop_after is not None and stop_after <= checked.step < checked.steps
    return not (checked.is_over or is_far_enough)


def _is_short(standing: Standing, stop_after: int | None) -> bool:
    """Of where this launch was to take it."""
    is_far_enough = stop_after is not None and stop_after <= standing.step < standing.steps
    return standing.state in ("stopped", "waiting") and not is_far_enough


def _state(standings: list[Standing], is_cut_short: bool) -> str:
    """That some runs diverge is a finding. That all do, or that one breaks otherwise, is a failure."""
    states = {each.state for each in standings}
    if is_cut_short:
        return "stopped"
    if "failed" in states or states == {"diverged"}:
        return "failed"
    return "stopped" if "stopped" in states else "finished"


def _closing_lines(ranking: Ranking, folder: SweepFolder, interrupted_by: str | None) -> list[str]:
    states = {place.standing.state for place in ranking.places}
    is_open = bool(states & {"stopped", "waiting"})
    first = ranking.places[0]
    lines = []
    if first.rank and not (is_open or ranking.differences):
        if ranking.means[1:] and ranking.means[0].mean is not None:
            lines.append(f"Best on average: {label_of(ranking.means[0].values)}")
        lines.append(f"Best run: {shell_word(first.standing.member.folder.path)}")
    lines.append(f"Report: {shell_word(folder.report)}")
    if "failed" in states:
        lines.append(f"Logs: {shell_word(first.standing.member.log.parent)}")
        lines.append("Run the same command to try the failed runs again.")
    if interrupted_by:
        lines.append(f"Stopped by {interrupted_by}. Run the same command to carry on.")
    elif is_open:
        lines.append("To carry on, raise --stop-after or leave it out.")
    return lines
