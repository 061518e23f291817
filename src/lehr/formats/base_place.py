"""Where a run's base lies now, and the refusal of one that has gone or changed."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from lehr.checkpoint.folder import RunFolder
from lehr.checkpoint.record import Record
from lehr.config import ModelSpec
from lehr.errors import Refusal
from lehr.formats import hf_hub
from lehr.formats.reader import Reader
from lehr.values import decided

WAY_OUT = (
    "Bring it back, or name a copy of it: with `model=PATH` to resume or anneal the run, "
    "and with `--base PATH` for eval, generate and export. A new run can start from such an export."
)


def changed(reference: str, difference: str) -> Refusal:
    return Refusal(f"The base {reference} is not the one that the run began with: {difference}. {WAY_OUT}")


def unreadable(place: str, reason: str = "") -> Refusal:
    problem = f"cannot be read ({reason.rstrip('.')})" if is_there(place) else "is gone"
    return Refusal(
        f"The base {place} {problem}, and the run's checkpoints hold only what is trained. {WAY_OUT}"
    )


def recorded_place(record: Record) -> str:
    return decided(decided(record.run.model).pretrained)


def present_place(record: Record, folder: RunFolder | None) -> str:
    """`folder` has the run now. It knows of a later move, and may have moved along with its base."""
    return next((place for place in _places(record, folder) if is_there(place)), recorded_place(record))


def run_behind(place: str) -> RunFolder | None:
    """The run whose newest model this names: by its folder, or by the `final` in that."""
    named = RunFolder(Path(place))
    if named.is_run:
        return named
    around = RunFolder(named.path.parent)
    return around if named.path == around.final and around.is_run else None


def open_base(record: Record, spec: ModelSpec, place: str, open_model: Callable[[str], Reader]) -> Reader:
    """Its settings alone are read. `spec` is the run's."""
    base = decided(record.base)
    if base.step and (folder := run_behind(place)):  # it may have been trained further
        place = str(folder.model_at(base.step) or place)
    try:
        reader = open_model(place).under(record.run.lora)
        hf_hub.locate(reader.reference, hf_hub.SETTINGS + hf_hub.WEIGHTS)
    except Refusal as refusal:
        raise unreadable(place, str(refusal)) from None
    theirs = reader.spec.parameters()
    for name, ours in spec.parameters().items():
        if name not in theirs:
            raise changed(place, f"it has no `{name}`")
        if ours.is_stack and ours.shape != theirs[name].shape:
            raise changed(place, f"`{name}` has another shape")
    return reader


def _places(record: Record, folder: RunFolder | None) -> Iterator[str]:
    records = [record]
    content = folder.record_json()[0] if folder else {}
    if folder and content and (newest := Record.from_json(content, folder.record_file)).base == record.base:
        records.insert(0, newest)
    yield from map(recorded_place, records)
    for each in records if folder else ():
        with suppress(ValueError):  # on Windows, they were on different drives
            relative = os.path.relpath(recorded_place(each), each.run.output)
            yield os.path.normpath(decided(folder).path.absolute() / relative)


def is_there(place: str) -> bool:
    """A hub's model is taken to be."""
    return Path(place).exists() or not Path(place).is_absolute()
