"""A begun run's base may move. The past then names its new place, and its hash tells if it is the same."""

from dataclasses import replace

from lehr.checkpoint.folder import RunFolder
from lehr.checkpoint.record import Record
from lehr.config import Run
from lehr.config.model import Model
from lehr.config.refusals import about
from lehr.formats import hf_hub
from lehr.formats.base_place import present_place
from lehr.history.past import Baseline, Past, is_same_reference
from lehr.values import decided


def with_moved_base(asked: Run, past: Past, folder: RunFolder) -> tuple[Run, Past]:
    """The user may have named it anew, or it has moved along with the run folder."""
    record = past.record
    if not (record.base and asked.model and (named := asked.model.pretrained)):
        return asked, past
    written = past.baseline.written
    if asked.model == Model(named) and written == record.run:  # `model=PATH` has replaced run.yaml's sizes
        asked = replace(asked, model=based_on(named, written).model)
    found = present_place(record, folder)
    place = found
    if not is_same_reference(named, decided(written.model).base):
        with about("model"):
            place = hf_hub.pinned(named, hf_hub.locate(named, hf_hub.SETTINGS))
        written = based_on(named, written)
    return asked, replace(
        past,
        record=with_base_at(place, record),
        baseline=Baseline(written, based_on(place, past.baseline.resolved)),
        has_new_base=place != found,
    )


def with_base_at(place: str, record: Record) -> Record:
    """What the user wrote stays, so that their command goes on working."""
    return replace(record, run=based_on(place, record.run), request=based_on(place, record.request))


def based_on(place: str, run: Run) -> Run:
    return replace(run, model=replace(decided(run.model), base=place))
