"""The model in one of lehr's checkpoints, or the newest in a run folder."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lehr.checkpoint.checkpoint import WEIGHTS, Checkpoint
from lehr.checkpoint.folder import RunFolder
from lehr.checkpoint.record import Record
from lehr.checkpoint.seals import CHECKSUMS, DESCRIPTION
from lehr.checkpoint.thin import unchanging
from lehr.config import Plan, Run
from lehr.config.frozen import frozen_types, stored_parameters
from lehr.config.trainable import all_parameters
from lehr.errors import Refusal
from lehr.formats.base_place import changed, open_base, present_place
from lehr.formats.heritage import Heritage
from lehr.formats.hf_folder import HuggingFaceReader
from lehr.formats.model_card import model_card
from lehr.formats.reader import Reader
from lehr.values import decided

if TYPE_CHECKING:
    from torch import Tensor

    from lehr.formats.base_weights import BaseWeights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckpointReader(Reader):
    """Adapters are merged into the weights. A finished run may be read from its export instead."""

    base: Reader | None = field(default=None, kw_only=True)  # has what a thin checkpoint leaves out
    stands_for_run: bool = field(default=False, kw_only=True)  # the user has named the run folder

    dtype = "fp32"

    @property
    def is_lasting(self) -> bool:
        """`checkpoint.keep` removes it."""
        return False

    @classmethod
    def open(cls, reference: str, path: Path) -> Reader | None:
        run_folder = RunFolder(path)
        if not run_folder.is_run:
            return cls._of(reference, whole(Checkpoint(path))) if _is_checkpoint(path) else None
        model = decided(run_folder.record().run.model)  # it has the dropout and labels that an export lacks
        newest = run_folder.newest_model()  # which has verified it
        reader: Reader
        if _is_checkpoint(newest):
            reader = replace(cls._of(str(newest), Checkpoint(newest)), stands_for_run=True)
        else:
            reader = HuggingFaceReader.open(str(newest), newest)
        return replace(reader, spec=model.spec())

    @classmethod
    def _of(cls, reference: str, checkpoint: Checkpoint) -> "CheckpointReader":
        step, record = checkpoint.describe()
        spec = decided(record.run.model).spec()
        return cls(reference, checkpoint.path, spec, record.context_length(step), packing_of(record.run))

    def with_base(self, open_model: Callable[[str], Reader], named: str | None) -> Reader:
        if not Checkpoint(self.folder).is_thin:
            return super().with_base(open_model, named)
        record = self.record()
        run_folder = RunFolder.around(self.folder)
        place = named or present_place(record, run_folder)
        try:
            if self.folder.resolve().is_relative_to(Path(place).resolve()):
                raise changed(place, "it holds this very checkpoint")
            return replace(self, base=open_base(record, self.spec, place, open_model))
        except Refusal:
            export = run_folder and self.stands_for_run and not named and run_folder.whole_export()
            if not export:
                raise
        log.warning(f"The base {place} is not there for {self.folder}, so the rounded {export} is used.")
        return replace(HuggingFaceReader.open(str(export), export), spec=self.spec)

    def record(self) -> Record:
        return Checkpoint(self.folder).describe()[1]

    def tensors(self) -> Iterator[tuple[str, "Tensor"]]:
        return iter(self.weights().items())

    def weights(self) -> Mapping[str, "Tensor"]:
        """Each is read when it is asked for, as together they may be larger than memory."""
        from lehr.model.lora import MergedWeights

        return MergedWeights(self.spec, self.record().run.lora, self.fetch())

    def fetch(self) -> Callable[[str], "Tensor"]:
        """Gives any parameter whole and as it was trained, with no adapter merged into it."""
        import torch

        from lehr.model.frozen import as_trained, decoded
        from lehr.model.network import type_of

        checkpoint = Checkpoint(self.folder)
        run = self.record().run
        parameters = all_parameters(run, self.spec)
        frozen = frozen_types(run, self.spec)
        held = stored_parameters(parameters, frozen)
        stored = checkpoint.tensors(WEIGHTS)
        left_out = unchanging(run, self.spec) if checkpoint.is_thin else frozenset()
        inherited = self._base_weights() if left_out else None
        if inherited:
            inherited.check(skipped=left_out)  # those are verified as they are fetched

        def read(key: str) -> "Tensor":
            return stored.read(key, torch.empty(held[key].shape, dtype=type_of(held[key])))

        def fetch(name: str) -> "Tensor":
            part = parameters[name]
            if inherited and name in left_out:
                return as_trained(inherited.whole(name), frozen.get(name))
            return decoded(name, part.shape, frozen.get(name), read).to(type_of(part))

        return fetch

    def check_base(self) -> None:
        if self.base:
            self._base_weights().check()

    def _base_weights(self) -> "BaseWeights":
        from lehr.formats.base_weights import BaseWeights

        return BaseWeights.known_as(decided(self.record().base), decided(self.base), self.spec)

    def heritage(self) -> Heritage:
        return self.record().heritage

    def card(self, in_transformers: bool) -> str:
        step, record = Checkpoint(self.folder).describe()
        metrics = RunFolder(self.folder.absolute().parent.parent).metrics
        return model_card(record, Plan(record.run), self.spec, step, in_transformers, metrics)


def _is_checkpoint(path: Path) -> bool:
    return (path / DESCRIPTION).exists() or (path / CHECKSUMS).exists()


def whole(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.path.exists():
        raise Refusal(
            f"{checkpoint.path} does not exist. Name a checkpoint, like runs/NAME/checkpoints/step-100."
        )
    if damage := checkpoint.damage():
        raise Refusal(f"{checkpoint.path} is not a whole checkpoint: {damage}. Choose another.")
    return checkpoint


def packing_of(run: Run) -> dict[str, Any]:
    packing: dict[str, Any] = {"separators": run.separators, "isolate_documents": run.isolate_documents}
    rewarded = [objective for objective in map(run.objective_of, run.phases) if objective.reward]
    return packing | {"max_tokens": rewarded[-1].max_tokens} if rewarded else packing
