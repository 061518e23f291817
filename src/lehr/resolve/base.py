"""Whether a launch needs the run's base, and whether its checkpoints may leave the frozen weights to that."""

import logging
from typing import NamedTuple

from lehr.checkpoint.folder import RunFolder
from lehr.checkpoint.record import Record
from lehr.checkpoint.thin import left_to_base, unchanging
from lehr.config import ModelSpec, Run
from lehr.config.refusals import about
from lehr.errors import Refusal
from lehr.formats.base_place import open_base, recorded_place
from lehr.formats.base_weights import BaseWeights
from lehr.formats.reader import Reader
from lehr.history.past import Past
from lehr.resolve.inputs import Inputs
from lehr.saved import SavedModel
from lehr.values import decided

log = logging.getLogger(__name__)


class BaseUse(NamedTuple):
    model: SavedModel | None  # from which this launch reads weights
    is_relied_on: bool  # so that checkpoints may be thin


def at_first_step(base: SavedModel | None, run: Run, spec: ModelSpec) -> BaseUse:
    if not (base and unchanging(run, spec)):
        return BaseUse(base, is_relied_on=False)
    if not base.reader.is_lasting and not run.checkpoint.self_contained:
        log.warning(
            f"The checkpoints will hold the frozen weights too, as {base.reference} may not last as it is. "
            "For small ones, start from an export of it."
        )
    return BaseUse(base, base.reader.is_lasting)


def on_resume(run: Run, spec: ModelSpec, past: Past, folder: RunFolder, step: int, inputs: Inputs) -> BaseUse:
    """A run that an earlier lehr began knows no hash, so it goes on without its base."""
    record = past.record
    if not record.base or inputs.purpose != "train":
        return BaseUse(None, is_relied_on=bool(record.base))
    if folder.checkpoint(step).is_thin:
        return BaseUse(known_base(record, spec, run), is_relied_on=True)
    if past.has_new_base:
        check_base(record, spec, run)
    elif left_to_base(run, spec):  # they become thin from here on
        try:
            check_base(record, spec, run)
        except Refusal as refusal:
            log.warning(f"The checkpoints keep the frozen weights. {refusal}")
            return BaseUse(None, is_relied_on=False)
    return BaseUse(None, is_relied_on=True)


def known_base(record: Record, spec: ModelSpec, run: Run) -> SavedModel:
    """Its weights are verified as they are read."""

    def open_model(place: str) -> Reader:
        return SavedModel.open(place, run.plugins).settled().reader

    with about("model"):
        return SavedModel(open_base(record, spec, recorded_place(record), open_model), plugins=run.plugins)


def check_base(record: Record, spec: ModelSpec, run: Run) -> None:
    """For a launch that would not read it otherwise."""
    with about("model"):
        BaseWeights.known_as(decided(record.base), known_base(record, spec, run).reader, spec).check()
