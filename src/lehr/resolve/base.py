"""Whether a launch needs the run's base, and whether its checkpoints may leave the frozen weights to that."""

import logging
from dataclasses import replace
from typing import NamedTuple

from lehr.checkpoint.base import Base
from lehr.checkpoint.checkpoint import Checkpoint
from lehr.checkpoint.record import Record
from lehr.checkpoint.thin import left_to_base, unchanging
from lehr.config import ModelSpec, Run
from lehr.config.refusals import about
from lehr.errors import Refusal
from lehr.formats.base_place import is_there, open_base, recorded_place, unreadable
from lehr.formats.base_weights import BaseWeights
from lehr.formats.reader import Reader
from lehr.history.past import Past
from lehr.resolve.inputs import Inputs
from lehr.saved import SavedModel
from lehr.values import decided

log = logging.getLogger(__name__)


class BaseUse(NamedTuple):
    known: Base | None  # what the run remembers of it so far
    is_relied_on: bool  # so that checkpoints may be thin
    model: SavedModel | None = None  # if this launch reads weights from it


def at_first_step(base: SavedModel | None, run: Run, spec: ModelSpec, known: Base | None) -> BaseUse:
    has_frozen = bool(unchanging(run, spec))
    if base and has_frozen and not base.reader.is_lasting and not run.checkpoint.self_contained:
        log.warning(
            f"The checkpoints will hold the frozen weights too, as {base.reference} may not last as it is. "
            "For small ones, start from an export of it."
        )
    return BaseUse(known, bool(base and has_frozen and base.reader.is_lasting), base)


def on_resume(run: Run, spec: ModelSpec, past: Past, checkpoint: Checkpoint, inputs: Inputs) -> BaseUse:
    """A checkpoint that knows no hash, as an earlier lehr's, goes on without the base."""
    known = checkpoint.describe()[1].base
    record = replace(past.record, base=known)
    if not known or inputs.purpose != "train":
        if checkpoint.is_thin and inputs.purpose == "plan" and not is_there(recorded_place(record)):
            log.warning(str(unreadable(recorded_place(record))))
        return BaseUse(known, is_relied_on=bool(known))
    if checkpoint.is_thin:
        return BaseUse(known, is_relied_on=True, model=known_base(record, spec, run))
    if past.has_new_base:
        check_base(record, spec, run)
    elif left_to_base(run, spec):  # they are to become thin from here on
        try:
            check_base(record, spec, run)
        except Refusal:
            log.warning(
                f"The checkpoints keep the frozen weights, as the base {recorded_place(record)} has gone or "
                "changed. For small ones, name a copy of it with `model=PATH`."
            )
            return BaseUse(known, is_relied_on=False)
    return BaseUse(known, is_relied_on=True)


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
