"""What a saved model has learnt on top of its base: pairs, and parameters that have changed whole."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lehr.checkpoint.folder import RunFolder
from lehr.config import ModelSpec, Plan
from lehr.config.frozen import frozen_types
from lehr.config.model import TRAINING_KEYS, differences
from lehr.config.optimizer import FrozenType
from lehr.config.trainable import adapted, trainable
from lehr.errors import Refusal
from lehr.formats.base_place import present_place
from lehr.formats.peft.adapter import Notes
from lehr.formats.peft.folder import PeftReader
from lehr.formats.peft.pairs import Pair, summed
from lehr.formats.reader import Reader
from lehr.formats.run_folder import CheckpointReader
from lehr.model.frozen import as_trained
from lehr.spec.general import is_general
from lehr.values import decided

if TYPE_CHECKING:
    from lehr.saved import SavedModel

log = logging.getLogger(__name__)

WHOLE_MODEL = "Export the whole model, with `--format hf`."


@dataclass(frozen=True)
class Trained:
    place: str  # of the base
    base: Reader | None  # None if it has gone
    pairs: Mapping[str, Pair]  # by the name of the weight
    whole: frozenset[str]
    weights: Mapping[str, Tensor]  # of the model, with the pairs merged
    frozen: Mapping[str, FrozenType]
    notes: Notes


def trained_in(saved: "SavedModel") -> Trained:
    def open_model(reference: str) -> Reader:
        return saved.open(reference, saved.plugins).settled().reader

    reader = saved.reader
    if isinstance(reader, PeftReader):
        return _of_adapter(reader)
    if not isinstance(reader, CheckpointReader):
        reader = saved.open(str(_checkpoint_behind(reader)), saved.plugins, saved.named_base).reader
    assert isinstance(reader, CheckpointReader)
    return _of_checkpoint(reader, open_model)


def _of_adapter(reader: PeftReader) -> Trained:
    adapter = reader.adapter
    changes = adapter.changes
    whole = frozenset((*changes.whole, *changes.rows))
    base = reader.base
    return Trained(
        base.reference, base, changes.pairs, whole, reader.weights(), adapter.frozen_types, adapter.notes
    )


def _checkpoint_behind(reader: Reader) -> Path:
    """A run's `final/` and its phases' models are merged, so the adapter is taken from their checkpoint."""
    path = reader.folder.resolve()
    candidates = (RunFolder(path.parent), RunFolder(path.parent.parent))
    folder = next((each for each in candidates if each.is_run and path in _models_of(each)), None)
    if folder is None:
        raise Refusal(
            f"{reader.reference} is a whole model, and has no adapter. "
            "Name the folder of a run with `lora`, or one of its checkpoints."
        )
    _check_has_lora(folder.record().run.lora is not None, folder.path)
    step = _models_of(folder)[path]
    checkpoint = folder.checkpoint(step).path if step else None
    if not (checkpoint and checkpoint.exists()):
        raise Refusal(
            f"The adapter is merged into {reader.folder}, and no checkpoint of that step is known. "
            f"Name one that is left in {folder.path / 'checkpoints'}. Or: {WHOLE_MODEL}"
        )
    return checkpoint


def _models_of(folder: RunFolder) -> dict[Path, int | None]:
    """With their steps. A run that was finished and then extended has a `final/` of an earlier one."""
    status = folder.status()
    phases = Plan(folder.record().run).phases
    steps: dict[Path, int | None] = {folder.phases / phase.name: phase.last_step for phase in phases}
    if status.get("state") == "finished":
        return steps | {folder.final: status["step"]}
    return steps | {folder.final: None, folder.phases / phases[-1].name: None}


def _check_has_lora(has_lora: bool, place: Path) -> None:
    if not has_lora:
        raise Refusal(f"{place} was trained without `lora`, so it has no adapter. {WHOLE_MODEL}")


def _of_checkpoint(reader: CheckpointReader, open_model: Callable[[str], Reader]) -> Trained:
    record = reader.record()
    run = record.run
    spec = reader.spec
    _check_has_lora(run.lora is not None, reader.folder)
    lora = decided(run.lora)
    fetch = reader.fetch()
    frozen = frozen_types(run, spec)
    parameters = spec.parameters()
    whole = parameters.keys() & trainable(run, spec).keys()
    pairs = {
        f"{layer}.weight": Pair(fetch(f"{layer}.lora_a"), fetch(f"{layer}.lora_b"), lora.scale)
        for layer in adapted(lora, spec)
    }

    place = present_place(record, RunFolder.around(reader.folder))
    base = reader.base or _base_if_there(place, open_model)
    # New tokens change a frozen table, and a mixture's balance its buffers.
    unsure = {name for name, part in parameters.items() if part.role in ("embedding", "head", "buffer")}
    unsure |= parameters.keys() & {"head_bias"}
    if base is None:
        log.warning(f"The base {place} is gone, so the adapter has the tables whole. Correct its name there.")
        whole |= unsure
    else:
        base = base.under(lora)
        _check_same_model(base, spec)
        inherited = base.weights()

        def has_changed(name: str) -> bool:
            return not torch.equal(as_trained(inherited[name], frozen.get(name)), fetch(name).float())

        resized = {
            name for name, part in base.spec.parameters().items() if part.shape != parameters[name].shape
        }
        whole |= resized | set(filter(has_changed, unsure - whole - resized))
        if reader.base:
            reader.check_base()
        elif other := next(filter(has_changed, sorted(parameters.keys() - whole - unsure)), None):
            raise Refusal(
                f"The base {place} has another `{other}` than the run began with, so the adapter would not "
                f"fit it. Bring the base back. Or: {WHOLE_MODEL}"
            )

    notes = Notes(lora.base, lora.tables, lora.unquantized, reader.context_length, **reader.packing)
    place = base.reference if base else place
    trained = Trained(place, base, pairs, frozenset(whole), reader.weights(), frozen, notes)
    return _with_earlier(trained, base) if isinstance(base, PeftReader) else trained


def _base_if_there(place: str, open_model: Callable[[str], Reader]) -> Reader | None:
    return None if Path(place).is_absolute() and not Path(place).exists() else open_model(place)


def _check_same_model(base: Reader, spec: ModelSpec) -> None:
    if is_general(spec):
        return
    for key, (theirs, ours) in differences(base.spec, spec).items():
        if key not in ("vocab_size", *TRAINING_KEYS):
            problem = f"The run has `model.{key}: {ours}` and its base {theirs}, which no adapter can say."
            raise Refusal(f"{problem} {WHOLE_MODEL}")


def _with_earlier(trained: Trained, earlier: PeftReader) -> Trained:
    """A run that began with an adapter gives one for that adapter's base, with the ranks of both."""
    changes = earlier.adapter.changes
    whole = trained.whole | changes.whole.keys() | changes.rows.keys()
    merged = {name: pair for name, pair in earlier.merged_pairs.items() if name not in whole}
    if merged and "nf4" in (earlier.adapter.notes.base, *map(trained.frozen.get, merged)):
        raise Refusal(
            f"The run merged the adapter of {earlier.reference} into weights in NF4, "
            f"which no adapter for {earlier.base.reference} can say. {WHOLE_MODEL}"
        )
    if rounded := next(filter(None, map(trained.frozen.get, merged)), None):
        log.warning(f"The run rounded the earlier adapter's sums to {rounded}, which this one leaves out.")
    pairs = dict(trained.pairs)
    for name, pair in merged.items():
        pairs[name] = summed([pairs[name], pair]) if name in pairs else pair
    return replace(trained, place=earlier.base.reference, base=earlier.base, pairs=pairs, whole=whole)
