"""A run that starts from a PEFT adapter: the `lora` with which that goes on, and its first values."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from lehr.config import Run
from lehr.config.document import SHORTHAND
from lehr.config.optimizer import Lora
from lehr.config.sharding import Shard
from lehr.errors import Refusal
from lehr.formats.peft.folder import PeftReader
from lehr.formats.peft.unmerged import lora_of, unmerged_factors
from lehr.resolve.architecture import ChosenModel, base_under
from lehr.saved import SavedModel

log = logging.getLogger(__name__)


def with_adapter(run: Run, chosen: ChosenModel) -> tuple[Run, ChosenModel]:
    if not (chosen.base and isinstance(chosen.base.reader, PeftReader)):
        return run, chosen
    if run.take_over:
        problem = "lehr reads the Trainer's optimizer only for a whole model."
        raise Refusal(f"{problem} Remove this key, and name the adapter as `model`.", "take_over")
    run = with_lora_of(chosen.base, run)
    _tell(chosen.base.reader.under(run.lora))
    return run, replace(chosen, base=base_under(chosen.base, run.lora))


def with_lora_of(base: SavedModel, run: Run) -> Run:
    """An adapter's settings stand for what `lora` leaves open, even if that is all of it."""
    if not isinstance(base.reader, PeftReader):
        return run
    return replace(run, lora=lora_of(base.reader, run.lora or Lora(), keeps_rank=_states_rank(run)))


def _states_rank(run: Run) -> bool:
    """A rank that is left open reads as the usual one, so the run file is asked."""
    if run.lora is None:
        return False
    written = run.document.tree.get("lora") or {}
    is_written = not isinstance(written, dict) or bool(written.get("rank") or written.get(SHORTHAND))
    return is_written or run.lora.rank != Lora.rank


def _tell(reader: PeftReader) -> None:
    if reader.continued_pairs:
        log.info(f"The adapter of {reader.reference} goes on training, over {reader.base.reference}.")
    if merged := list(reader.merged_pairs):
        log.warning(
            f"{len(merged):,} of the adapters in {reader.reference}, such as that of `{merged[0]}`, "
            "exceed `lora.rank` or are no target of this run. They are merged into the frozen weights."
        )
    if dropout := reader.adapter.config.dropout:
        log.warning(f"The adapter has `lora_dropout: {dropout}`. lehr trains it without dropout.")
    if reader.adapter.changes.rows:
        log.warning(
            "The adapter's trained tokens keep their rows. `lora.train` would train the tables whole."
        )


def continued_adapters(
    run: Run, base: SavedModel | None, shards: Mapping[str, Shard]
) -> Iterator[tuple[str, Tensor]]:
    """These shards of the adapters that go on."""
    if run.lora and base and isinstance(base.reader, PeftReader):
        factors = unmerged_factors(base.reader, run.lora, run.seed, run.init)
        yield from ((name, whole[shards[name]]) for name, whole in factors if name in shards)
