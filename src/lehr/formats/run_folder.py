"""The model in one of lehr's checkpoints, or the newest in a run folder."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lehr.checkpoint.checkpoint import WEIGHTS, Checkpoint
from lehr.checkpoint.folder import RunFolder
from lehr.checkpoint.seals import CHECKSUMS, DESCRIPTION
from lehr.config import ModelSpec, Plan, Run
from lehr.config.trainable import all_parameters
from lehr.errors import Refusal
from lehr.formats.heritage import Heritage
from lehr.formats.hf_folder import HuggingFaceReader
from lehr.formats.model_card import model_card
from lehr.formats.reader import Reader
from lehr.values import decided

if TYPE_CHECKING:
    from torch import Tensor


class CheckpointReader(Reader):
    """Adapters are merged into the weights. A finished run may be read from its export instead."""

    dtype = "fp32"

    @classmethod
    def open(cls, reference: str, path: Path) -> Reader | None:
        run_folder = RunFolder(path)
        if not run_folder.is_run:
            return cls._of(reference, whole(Checkpoint(path))) if _is_checkpoint(path) else None
        model = decided(run_folder.record().run.model)  # it has the dropout and labels that an export lacks
        newest = run_folder.newest_model()  # which has verified it
        if _is_checkpoint(newest):
            reader = cls._of(str(newest), Checkpoint(newest))
        else:
            reader = HuggingFaceReader.open(str(newest), newest)
        return replace(reader, spec=model.spec())

    @classmethod
    def _of(cls, reference: str, checkpoint: Checkpoint) -> Reader:
        step, record = checkpoint.describe()
        spec = decided(record.run.model).spec()
        return cls(reference, checkpoint.path, spec, record.context_length(step), packing_of(record.run))

    def tensors(self) -> Iterator[tuple[str, "Tensor"]]:
        return iter(self.weights().items())

    def weights(self) -> Mapping[str, "Tensor"]:
        return checkpoint_weights(Checkpoint(self.folder), self.spec)

    def heritage(self) -> Heritage:
        return Checkpoint(self.folder).describe()[1].heritage

    def card(self, in_transformers: bool) -> str:
        step, record = Checkpoint(self.folder).describe()
        log = RunFolder(self.folder.absolute().parent.parent).metrics
        return model_card(record, Plan(record.run), self.spec, step, in_transformers, log)


def checkpoint_weights(checkpoint: Checkpoint, spec: ModelSpec) -> Mapping[str, "Tensor"]:
    """Each is read when it is asked for, as together they may be larger than memory."""
    import torch

    from lehr.model.lora import MergedWeights
    from lehr.model.network import type_of

    _, record = checkpoint.describe()
    stored = checkpoint.tensors(WEIGHTS)
    parameters = all_parameters(record.run, spec)

    def fetch(name: str) -> "Tensor":
        return stored.read(name, torch.empty(parameters[name].shape, dtype=type_of(parameters[name])))

    return MergedWeights(spec, record.run.lora, fetch)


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
    return {"separators": run.separators, "isolate_documents": run.isolate_documents}
