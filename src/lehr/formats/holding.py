"""How a saved model is held while it is scored or sampled: in fp32, or in less where that does not fit."""

import logging
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from torch import Tensor

from lehr.config.frozen import frozen_types, types_for
from lehr.config.optimizer import FrozenType, Lora
from lehr.config.trainable import all_matching, all_parameters
from lehr.formats.peft.folder import PeftReader
from lehr.formats.peft.unmerged import lora_of, unmerged_factors
from lehr.formats.reader import Reader
from lehr.formats.run_folder import CheckpointReader
from lehr.hardware import Hardware

log = logging.getLogger(__name__)

WEIGHTS_SHARE = 0.8  # of a device's memory; the rest is for activations and the cache


class Holding(NamedTuple):
    frozen: dict[str, FrozenType]
    lora: Lora | None
    tensors: Iterable[tuple[str, Tensor]]


def holding(reader: Reader, hardware: Hardware) -> Holding:
    if 4 * reader.spec.parameter_count <= WEIGHTS_SHARE * hardware.memory:
        return Holding({}, None, reader.tensors())
    if isinstance(reader, PeftReader):
        return _as_unmerged(reader, hardware)
    return _as_trained(reader) or _as_stored(reader, hardware)


def _as_trained(reader: Reader) -> Holding | None:
    """Adapters stay apart, as rounding the merged weights would lose most of what they have learnt."""
    if not isinstance(reader, CheckpointReader):
        return None
    run = reader.record().run
    frozen = frozen_types(run, reader.spec)
    if not frozen:
        return None
    fetch = reader.fetch()
    return Holding(frozen, run.lora, ((name, fetch(name)) for name in all_parameters(run, reader.spec)))


def _as_unmerged(reader: PeftReader, hardware: Hardware) -> Holding:
    lora = lora_of(reader, Lora(), keeps_rank=False)
    reader = reader.under(lora)
    base = _as_stored(reader, hardware)
    if not reader.continued_pairs:
        return base
    frozen = {name: kind for name, kind in base.frozen.items() if name not in reader.adapter.changes.trained}
    return Holding(frozen, lora, chain(base.tensors, unmerged_factors(reader, lora)))


def _as_stored(reader: Reader, hardware: Hardware) -> Holding:
    stored = reader.stored_types(may_fetch=True)
    matrices, tables = ("bf16" if kind == "fp32" else kind for kind in (stored.matrices, stored.tables))
    if "fp32" in stored:
        log.warning(f"In fp32 the model does not fit on {hardware.name}, so its weights are rounded to bf16.")
    parameters = reader.spec.parameters()
    plain = all_matching(parameters, stored.unquantized or (), "lora.unquantized")
    return Holding(types_for(parameters, matrices, tables, plain), None, reader.tensors())
