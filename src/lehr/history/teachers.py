"""A begun run's teachers may move. The past then names the new places, and hashes tell who is there."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lehr.checkpoint.folder import RunFolder
from lehr.config import Run
from lehr.config.teachers import teachers_of, with_teachers
from lehr.formats.base_place import is_there
from lehr.history.edits import name_before_edits
from lehr.history.past import Past, is_same_reference


def carry_teachers(run: Run, past: Past, folder: RunFolder) -> Run:
    """One that is named as before stays at its commit, or has moved along with the run folder."""
    written = teachers_of(past.baseline.written)
    resolved = teachers_of(past.baseline.resolved)

    def carried(name: str | None, teacher: str) -> str:
        if not is_same_reference(teacher, written.get(name)):
            return teacher
        recorded = resolved.get(name, teacher)
        if is_there(recorded):
            return recorded
        with suppress(ValueError):  # on Windows, they were on different drives
            relative = os.path.relpath(recorded, past.record.run.output)
            if Path(beside := os.path.normpath(folder.path.absolute() / relative)).exists():
                return beside
        return recorded

    return with_teachers(run, carried)


def with_teachers_of(run: Run, past: Past) -> Past:
    """So that another place is no edit."""
    places = teachers_of(run)

    def moved(earlier: Run) -> Run:
        return with_teachers(
            earlier,
            lambda name, teacher: places.get(name) or places.get(name and name_before_edits(name), teacher),
        )

    record = replace(past.record, run=moved(past.record.run), request=moved(past.record.request))
    return replace(
        past, record=record, baseline=replace(past.baseline, resolved=moved(past.baseline.resolved))
    )
