"""The model in one of lehr's checkpoints, or the newest in a run folder."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lehr.checkpoint.checkpoint import CHECKSUMS, DESCRIPTION, WEIGHTS, Checkpoint
from lehr.checkpoint.folder import RunFolder
from lehr.config import ModelSpec, Run
from lehr.config.trainable import all_parameters
from lehr.errors import Refusal
from lehr.formats.hf_folder import HuggingFaceReader
from lehr.formats.model_card import model_card
from lehr.formats.reader import Reader
from lehr.values import decided

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)


class CheckpointReader(Reader):
    """Adapters are merged into the weights. A finished run may be read from its export instead."""

    dtype = "fp32"

    @classmethod
    def open(cls, reference: str, path: Path) -> Reader | None:
        run_folder = RunFolder(path)
        if not run_folder.is_run:
            return cls._open_checkpoint(reference, path)
        model = decided(run_folder.record().run.model)  # it has the dropout and labels that an export lacks
        newest = newest_model(run_folder)
        reader = cls._open_checkpoint(str(newest), newest) or HuggingFaceReader.open(str(newest), newest)
        return replace(reader, spec=model.spec())

    @classmethod
    def _open_checkpoint(cls, reference: str, path: Path) -> Reader | None:
        if not (path / DESCRIPTION).exists() and not (path / CHECKSUMS).exists():
            return None
        step, record = whole(Checkpoint(path)).describe()
        spec = decided(record.run.model).spec()
        return cls(reference, path, spec, record.context_length(step), packing_of(record.run))

    def tensors(self) -> Iterator[tuple[str, "Tensor"]]:
        return iter(self.weights().items())

    def weights(self) -> Mapping[str, "Tensor"]:
        return checkpoint_weights(Checkpoint(self.folder), self.spec)

    def card(self, in_transformers: bool) -> str:
        step, record = Checkpoint(self.folder).describe()
        return model_card(record.run, self.spec, step, in_transformers)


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


def newest_model(folder: RunFolder) -> Path:
    status = folder.status()
    if status.get("state") == "finished" and folder.final.exists():
        is_rounded = folder.record().run.export.dtype != "fp32"
        if is_rounded and status["step"] in folder.checkpoint_steps():
            return folder.checkpoint(status["step"]).path
        return folder.final
    if step := folder.newest_whole_step():
        log.info(f"{folder.path} is not finished; using its checkpoint of step {step}.")
        return folder.checkpoint(step).path
    if folder.final.exists():
        return folder.final
    raise Refusal(f"{folder.path} has no model yet. Train it until its first checkpoint.")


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
