"""A trained model wherever it lies: a run folder, a checkpoint, a Hugging Face folder or a hub id."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lehr.checkpoint.checkpoint import CHECKSUMS, DESCRIPTION, WEIGHTS, Checkpoint
from lehr.checkpoint.folder import RunFolder
from lehr.config import PRESETS, ModelSpec, Run
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.interop import hf_hub
from lehr.interop.hf_config import read_config

if TYPE_CHECKING:
    from lehr.model import Transformer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedModel:
    """Opening one reads its settings. Weights are fetched only by `load_into`."""

    reference: str
    folder: Path
    spec: ModelSpec
    context_length: int
    packing: dict[str, Any]  # `separators` and `isolate_documents`, if lehr trained it

    @classmethod
    def open(cls, reference: str) -> "SavedModel":
        if reference.lower() in PRESETS and not Path(reference).exists():
            raise Refusal(f"`{reference}` is a preset, which has no weights. Name a trained model.")
        folder = hf_hub.locate(reference, hf_hub.SETTINGS)
        if folder.is_file():
            if folder.suffix.lower() != ".json":
                raise Refusal(f"{folder} is a file. Name the model's folder.")
            return cls._from_config(str(folder.parent), folder)
        if RunFolder(folder).is_run:
            return cls.open(str(newest_model(RunFolder(folder))))
        if (folder / DESCRIPTION).exists() or (folder / CHECKSUMS).exists():
            step, record = whole(Checkpoint(folder)).describe()
            assert record.run.model
            return cls(
                reference,
                folder,
                record.run.model.spec(),
                record.context_length(step),
                packing_of(record.run),
            )
        if not (folder / "config.json").is_file():
            raise Refusal(f"{reference} is no run folder, checkpoint or Hugging Face model: no config.json.")
        return cls._from_config(reference, folder / "config.json")

    @classmethod
    def _from_config(cls, reference: str, path: Path) -> "SavedModel":
        spec, config = read_config(path)
        context_length = config.get("max_position_embeddings") or 2048
        return cls(reference, path.parent, spec, context_length, config.get("lehr") or {})

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder)

    def load_into(self, model: "Transformer") -> None:
        from lehr.interop.hf_weights import read_weights

        weights = model.state_dict()
        if (self.folder / DESCRIPTION).exists():
            Checkpoint(self.folder).load(WEIGHTS, weights)
            return
        folder = hf_hub.locate(self.reference, hf_hub.SETTINGS + hf_hub.WEIGHTS)
        for name, tensor in read_weights(folder, self.spec):
            weights[name].copy_(tensor)

    def load(self, device: str) -> "Transformer":
        import torch

        from lehr.model import Transformer

        with torch.device(device):
            model = Transformer(self.spec)
        self.load_into(model)
        return model.requires_grad_(False)

    def export(self, path: Path) -> None:
        from lehr.interop import hf_weights

        weights = self.load("cpu").state_dict()
        hf_weights.export(path, self.spec, weights, self.tokenizer(), self.context_length, self.packing)


def newest_model(folder: RunFolder) -> Path:
    if folder.status().get("state") == "finished" and folder.final.exists():
        return folder.final
    if not (step := folder.newest_whole_step()):
        if folder.final.exists():
            return folder.final
        raise Refusal(f"{folder.path} has no model yet. Train it until its first checkpoint.")
    log.info(f"{folder.path} is not finished; using its checkpoint of step {step}.")
    return folder.checkpoint(step).path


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
