"""A run that starts from a PEFT adapter: the `lora` with which that goes on, and its first values."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from lehr.config import Run
from lehr.config.document import SHORTHAND
from lehr.config.optimizer import Lora
from lehr.config.schema import filled
from lehr.config.sharding import Shard
from lehr.config.trainable import adapted, adapter, condensed
from lehr.formats.peft.folder import PeftReader
from lehr.model.initialise import initial_weights
from lehr.resolve.architecture import ChosenModel, base_under
from lehr.saved import SavedModel
from lehr.spec.parameters import within

log = logging.getLogger(__name__)


def with_adapter(run: Run, chosen: ChosenModel) -> tuple[Run, ChosenModel]:
    """The adapter's settings stand for what `lora` leaves open, even if that is all of it."""
    if not (chosen.base and isinstance(chosen.base.reader, PeftReader)):
        return run, chosen
    lora = _lora_to_go_on(run, chosen.base.reader)
    _tell(chosen.base.reader.under(lora))
    return replace(run, lora=lora), replace(chosen, base=base_under(chosen.base, lora))


def _lora_to_go_on(run: Run, reader: PeftReader) -> Lora:
    parameters = reader.spec.parameters()
    changes = reader.adapter.changes
    adaptable = {name for name, part in parameters.items() if part.role == "hidden" and part.takes_adapter}
    pairs = {name: pair for name, pair in changes.pairs.items() if name in adaptable}
    lora = run.lora or Lora()
    if pairs:
        if not _states_rank(run):
            lora = replace(lora, rank=max(pair.rank for pair in pairs.values()))
        if not lora.targets and pairs.keys() != {f"{layer}.weight" for layer in adapted(lora, reader.spec)}:
            lora = replace(lora, targets=tuple(condensed(pairs.keys(), parameters)))
        lora = filled(lora, alpha=next(iter(pairs.values())).scale * lora.rank)
    trained = {name for name in changes.trained if parameters[name].is_trainable}
    return filled(lora, train=tuple(condensed(trained, parameters)) or None)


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
    if reader.adapter.changes.rows:
        log.warning(
            "The adapter's trained tokens keep their rows. `lora.train` would train the tables whole."
        )


def continued_adapters(
    run: Run, base: SavedModel | None, shards: Mapping[str, Shard]
) -> Iterator[tuple[str, Tensor]]:
    """These shards of the adapters that go on. Further ranks start as those of a new adapter do."""
    reader = base and base.reader
    if not (run.lora and isinstance(reader, PeftReader)):
        return
    parameters = reader.spec.parameters()
    for name, pair in reader.continued_pairs.items():
        factors = within(name.removesuffix(".weight"), adapter(parameters[name], run.lora.rank))
        name_a, name_b = factors
        if name_a in shards:
            values = dict(initial_weights(factors, run.seed, run.init))
            values[name_a][..., : pair.rank, :] = pair.a
            values[name_b][..., : pair.rank] = pair.at_scale(run.lora.scale).b
            yield from ((factor, whole[shards[factor]]) for factor, whole in values.items())
