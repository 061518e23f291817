"""A trained model wherever it lies: a run, a checkpoint, a Hugging Face or hermes folder, or a hub id."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lehr.checkpoint.checkpoint import CHECKSUMS, DESCRIPTION, WEIGHTS, Checkpoint
from lehr.checkpoint.folder import RunFolder
from lehr.compat.hermes import saved as hermes
from lehr.compat.hermes.config import to_config
from lehr.compat.hermes.definition import is_hermes_config, is_mal, read_definition, to_model
from lehr.compat.hermes.tree import Node
from lehr.config import ModelSpec, Run
from lehr.config.presets import find_preset
from lehr.config.run import Export
from lehr.config.trainable import all_parameters
from lehr.data.tokenizer import Tokenizer, byte_definition
from lehr.errors import Refusal
from lehr.files import read_json, read_text
from lehr.formats import hf_hub
from lehr.formats.hf_config import mismatch, read_config
from lehr.formats.model_card import model_card
from lehr.spec.parameters import Parameters

if TYPE_CHECKING:
    from torch import Tensor

    from lehr.model import Transformer

log = logging.getLogger(__name__)

BYTES = Path("bytes")  # stands for the built-in tokenizer


@dataclass(frozen=True)
class SavedModel:
    """Opening one reads its settings. Weights are fetched only by `tensors`."""

    reference: str
    folder: Path
    spec: ModelSpec
    context_length: int
    packing: dict[str, Any]  # `separators` and `isolate_documents`, if lehr trained it
    hermes_weights: Path | None = None  # their file, in a model of hermes's
    named_tokenizer: Path | None = None

    @classmethod
    def open(cls, reference: str) -> "SavedModel":
        if (find_preset(reference) and not Path(reference).exists()) or is_mal(reference):
            kind = "MAL file" if is_mal(reference) else "preset"
            raise Refusal(f"`{reference}` is a {kind}, which has no weights. Name a trained model.")
        folder = hf_hub.locate(reference, hf_hub.SETTINGS)
        if folder.is_file():
            if folder.suffix.lower() == ".json":
                return cls._from_config(str(folder.parent), folder)
            if folder.suffix.lower() == ".safetensors" and (definition := hermes.trained_definition(folder)):
                return cls._from_hermes(reference, definition, folder)
            raise Refusal(f"{folder} is a file. Name the model's folder, which holds its config.json.")
        if (run := RunFolder(folder)).is_run:
            model = run.record().run.model  # it has the dropout and the labels, which an export may lack
            assert model
            return replace(cls.open(str(newest_model(run))), spec=model.spec())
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
        if is_hermes_config(read_json(path)):
            return cls._from_hermes(reference, read_definition(path), path.with_name(hermes.WEIGHTS))
        spec, config = read_config(path)
        context_length = spec.position_table or config.get("max_position_embeddings") or 2048
        return cls(reference, path.parent, spec, context_length, config.get("lehr") or {})

    @classmethod
    def _from_hermes(cls, reference: str, definition: Node, weights: Path) -> "SavedModel":
        spec = to_model(definition).spec()
        notes = hermes.notes_of(weights) if weights.exists() else {}
        context_length = notes.get("context_length") or definition["max_seq_len"]
        return cls(reference, weights.parent, spec, context_length, dict(notes.get("packing") or {}), weights)

    def with_tokenizer(self, reference: str | None) -> "SavedModel":
        named = BYTES if reference == "bytes" else reference and locate_tokenizer(reference)
        return replace(self, named_tokenizer=named) if named else self

    @property
    def tokenizer_folder(self) -> Path | None:
        """hermes-train keeps no tokenizer beside its weights; `lehr hermes` has it in its run folder."""
        places = [RunFolder(self.folder / hermes.RUN).tokenizer] * bool(self.hermes_weights) + [self.folder]
        return next((place for place in places if (place / "tokenizer.json").is_file()), None)

    def tokenizer(self) -> Tokenizer:
        path = self.named_tokenizer or self.tokenizer_folder
        if not path:
            raise Refusal(f"{self.folder} has no tokenizer.json. Name the model's own with --tokenizer.")
        tokenizer = Tokenizer.parse(byte_definition()) if path is BYTES else Tokenizer.load(path)
        if self.named_tokenizer and tokenizer.size > self.spec.vocab_size:
            sizes = f"{tokenizer.size} tokens, and the model's table {self.spec.vocab_size} rows"
            raise Refusal(f"{path} has {sizes}. Name the tokenizer that it was trained with.")
        if self.hermes_weights and tokenizer.leading_ids and self.packing.get("separators", "eos") == "eos":
            return tokenizer.without_leading_ids()  # hermes adds none, in training or to a prompt
        return tokenizer

    def tokenizer_if_any(self) -> Tokenizer | None:
        """A model that was trained on token ids alone may have none."""
        return self.tokenizer() if self.named_tokenizer or self.tokenizer_folder else None

    def tensors(self) -> Iterator[tuple[str, "Tensor"]]:
        """As they are stored, one at a time; a checkpoint's adapters are merged."""
        from lehr.compat.hermes.weights import read_weights
        from lehr.formats import hf_weights

        if (self.folder / DESCRIPTION).exists():
            return checkpoint_tensors(Checkpoint(self.folder), self.spec)
        folder = hf_hub.locate(self.reference, hf_hub.SETTINGS + hf_hub.WEIGHTS)
        if self.hermes_weights:
            return read_weights(self.hermes_weights, self.spec)
        return hf_weights.read_weights(folder, self.spec)

    def fitted(self, parameters: Parameters) -> Iterator[tuple[str, "Tensor"]]:
        """Rows for new tokens start as the mean of the others, so they hardly change a prediction."""
        import torch

        for name, tensor in (pair for pair in self.tensors() if pair[0] in parameters):
            if added := parameters[name].shape[0] - len(tensor):
                tensor = torch.cat([tensor.float(), tensor.float().mean(0).expand(added, *tensor.shape[1:])])
            yield name, tensor

    def load_into(self, model: "Transformer") -> None:
        weights = model.state_dict()
        for name, tensor in self.fitted(model.spec.parameters()):
            weights[name].copy_(tensor)

    def load(self, device: str) -> "Transformer":
        import torch

        from lehr.model import Transformer

        with torch.device(device):
            model = Transformer(self.spec)
        self.load_into(model)
        return model.requires_grad_(False)

    def export(
        self, path: Path, format: str = "hf", dtype: str | None = None, shard_bytes: int | None = None
    ) -> None:
        """Without a dtype, every tensor stays as it is stored."""
        from lehr.formats import hf_weights

        if format == "hf" and (reason := mismatch(self.spec)):
            raise Refusal(f"{reason} Try `--format hermes`, or `--format lehr` for a folder that lehr loads.")
        if format == "hermes":
            if dtype not in (None, "fp32") or shard_bytes:
                raise Refusal("hermes reads one file in fp32. Leave out --dtype and --shard-bytes.")
            to_config(self.spec, self.context_length)  # refuses before the weights are read
        is_from_ids = bool(self.packing) and not self.hermes_weights and format != "hermes"
        tokenizer = self.tokenizer_if_any() if is_from_ids else self.tokenizer()
        if (self.folder / DESCRIPTION).exists():  # it may be larger than memory
            weights, dtype = _checkpoint_weights(Checkpoint(self.folder), self.spec), dtype or "fp32"
        else:
            weights = dict(self.tensors())
        if tokenizer and format == "hermes":
            hermes.export(path, self.spec, weights, tokenizer, self.context_length, self.packing)
            return
        model = self.spec, weights, tokenizer, self.context_length, self.packing
        size, card = shard_bytes or Export.shard_bytes, self._card(in_transformers=format == "hf")
        hf_weights.export(path, *model, dtype=dtype, shard_bytes=size, card=card, own_format=format == "lehr")

    def _card(self, in_transformers: bool) -> str | None:
        if (self.folder / DESCRIPTION).exists():
            step, record = Checkpoint(self.folder).describe()
            return model_card(record.run, self.spec, step, in_transformers)
        return read_text(self.folder / "README.md", 16) if (self.folder / "README.md").is_file() else None


def checkpoint_tensors(checkpoint: Checkpoint, spec: ModelSpec) -> Iterator[tuple[str, "Tensor"]]:
    return iter(_checkpoint_weights(checkpoint, spec).items())


def _checkpoint_weights(checkpoint: Checkpoint, spec: ModelSpec) -> Mapping[str, "Tensor"]:
    import torch

    from lehr.model.lora import MergedWeights

    run, stored = checkpoint.describe()[1].run, checkpoint.tensors(WEIGHTS)
    parameters = all_parameters(run, spec)
    return MergedWeights(spec, run.lora, lambda name: stored.read(name, torch.empty(parameters[name].shape)))


def locate_tokenizer(reference: str) -> Path:
    path = hf_hub.locate(reference, hf_hub.SETTINGS)
    return RunFolder(path).tokenizer if RunFolder(path).is_run else path


def newest_model(folder: RunFolder) -> Path:
    status = folder.status()
    if status.get("state") == "finished" and folder.final.exists():
        is_rounded = (
            folder.record().run.export.dtype != "fp32" and status["step"] in folder.checkpoint_steps()
        )
        return folder.checkpoint(status["step"]).path if is_rounded else folder.final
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
