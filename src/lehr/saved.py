"""A trained model wherever it lies and whoever wrote it, with the tables of the formats in and out."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lehr.checkpoint.folder import RunFolder
from lehr.compat.hermes import saved as hermes
from lehr.config import ModelSpec
from lehr.config.model import Model
from lehr.config.presets import find_preset
from lehr.data.tokenizer import Tokenizer, byte_definition
from lehr.errors import Refusal
from lehr.formats import hf_folder, hf_hub, run_folder
from lehr.formats.gguf import export as gguf
from lehr.formats.heritage import Heritage
from lehr.formats.peft import folder as peft_folder
from lehr.formats.reader import Reader
from lehr.formats.usage import Format, with_usage
from lehr.plugins import NO_PLUGINS, Plugins
from lehr.spec.general import is_general

if TYPE_CHECKING:
    from torch import Tensor

    from lehr.formats.holding import Holding
    from lehr.model.network import Network

log = logging.getLogger(__name__)

# The first that knows a path reads it.
READERS: tuple[type[Reader], ...] = (
    run_folder.CheckpointReader,
    hermes.HermesReader,
    hf_folder.HuggingFaceReader,
)

# By the name after --format. Each takes the model, the path, a dtype and a shard size in bytes.
EXPORTERS: dict[str, Callable[["SavedModel", Path, str | None, int | None], None]] = {
    "hf": partial(
        hf_folder.export_for_transformers,
        way_out="Try `--format hermes`, or `--format lehr` for a folder that lehr loads.",
    ),
    "hermes": hermes.export,
    "lehr": hf_folder.export_for_lehr,
    "gguf": gguf.export,
    "peft": peft_folder.export,
}

BYTES = Path("bytes")  # stands for the built-in tokenizer


@dataclass(frozen=True)
class SavedModel:
    """Opening one reads its settings. Weights are fetched only by `tensors`."""

    reader: Reader
    named_tokenizer: Path | None = None
    plugins: Plugins = NO_PLUGINS
    named_base: str | None = None

    @classmethod
    def open(cls, reference: str, plugins: Plugins = NO_PLUGINS, base: str | None = None) -> "SavedModel":
        """`reference` is a path, or a hub id with or without `@revision`.

        A model with a user's own modules needs their `plugins`. `base` is where its base lies now.
        """
        _check_has_weights(reference)
        path = hf_hub.locate(reference, hf_hub.SETTINGS)
        pinned = hf_hub.pinned(reference, path)

        def open_model(place: str) -> Reader:
            return cls.open(place, plugins).settled().reader

        if adapter := peft_folder.PeftReader.open(pinned, path, open_model, base):
            return cls(adapter, plugins=plugins, named_base=base)
        readers = (kind.open(pinned, path) for kind in READERS)
        reader = next(reader for reader in readers if reader)
        if not reader.spec.is_described:
            from lehr.model.describe import described

            try:
                reader = replace(reader, spec=described(reader.spec, plugins))
            except Refusal as refusal:
                raise Refusal(f"{reference} has code that is not lehr's: {refusal}") from None
        return cls(reader.with_base(open_model, base), plugins=plugins, named_base=base)

    @property
    def reference(self) -> str:
        return self.reader.reference

    @property
    def folder(self) -> Path:
        return self.reader.folder

    @property
    def spec(self) -> ModelSpec:
        return self.reader.spec

    @property
    def context_length(self) -> int:
        return self.reader.context_length

    @property
    def packing(self) -> dict[str, Any]:
        return self.reader.packing

    @property
    def is_on_hub(self) -> bool:
        return not Path(self.reference).exists()

    @property
    def tokenizer_folder(self) -> Path | None:
        folders = self.reader.tokenizer_folders()
        return next((folder for folder in folders if (folder / "tokenizer.json").is_file()), None)

    @property
    def needs_named_tokenizer(self) -> bool:
        return self.reader.keeps_tokenizer_apart and not self.tokenizer_folder

    def settled(self) -> "SavedModel":
        """Only the weights tell whether a model is as tied as its config says, so a hub's are fetched."""
        if not (self.is_on_hub and (self.spec.tie_embeddings or is_general(self.spec))):
            return self
        hf_hub.locate(self.reference, hf_hub.SETTINGS + hf_hub.WEIGHTS)
        return replace(self, reader=SavedModel.open(self.reference, self.plugins, self.named_base).reader)

    def tell_notices(self) -> None:
        for notice in self.reader.notices:
            log.warning(f"{self.reference}: {notice}")

    def with_tokenizer(self, reference: str | None) -> "SavedModel":
        if not reference:
            return self
        return replace(self, named_tokenizer=BYTES if reference == "bytes" else locate_tokenizer(reference))

    def tokenizer(self) -> Tokenizer:
        path = self.named_tokenizer or self.tokenizer_folder
        if not path:
            raise Refusal(f"{self.folder} has no tokenizer.json. Name the model's own with --tokenizer.")
        tokenizer = Tokenizer.parse(byte_definition()) if path is BYTES else Tokenizer.load(path)
        if self.named_tokenizer and tokenizer.size > self.spec.vocab_size:
            sizes = f"{tokenizer.size} tokens, and the model's table {self.spec.vocab_size} rows"
            raise Refusal(f"{path} has {sizes}. Name the tokenizer that it was trained with.")
        return self.reader.as_trained(tokenizer)

    def tokenizer_if_any(self) -> Tokenizer | None:
        """A model that was trained on token ids alone may have none."""
        return self.tokenizer() if self.named_tokenizer or self.tokenizer_folder else None

    def heritage(self) -> Heritage:
        return self.reader.heritage()

    def card(self, format: Format, file: str = "", remark: str = "") -> str | None:
        """The README.md of an export, which says how to use that format. `file` is a GGUF's name."""
        tokenizer = self.tokenizer_if_any()
        chats = bool(tokenizer and tokenizer.chat_template)
        return with_usage(self.reader.card(in_transformers=format != "lehr"), format, chats, file, remark)

    def tensors(self) -> Iterator[tuple[str, "Tensor"]]:
        """As they are stored, one at a time; a checkpoint's adapters are merged."""
        return self.reader.tensors()

    def load(self, device: str, held: "Holding | None" = None) -> "Network":
        """It computes in fp32. By default its weights are held in less only where they would not fit."""
        import torch

        from lehr.formats.holding import holding
        from lehr.hardware import detect
        from lehr.model.build import build_network, materialise
        from lehr.model.frozen import encoded
        from lehr.model.lora import add_adapters

        saved = self.settled()
        saved.tell_notices()
        held = held or holding(saved.reader, detect(device))
        model = build_network(saved.spec, self.context_length, self.plugins, frozen=held.frozen)
        if held.lora:
            add_adapters(model, held.lora)
        materialise(model, torch.device(device))
        weights = model.requires_grad_(False).weights()
        for name, tensor in held.tensors:
            for key, part in encoded(name, tensor, held.frozen.get(name)).items():
                weights[key].copy_(part)
        return model.eval()

    def export(
        self, path: Path, format: str = "hf", dtype: str | None = None, shard_bytes: int | None = None
    ) -> None:
        """Without a dtype, every tensor stays as it is stored; a GGUF file is in fp16."""
        if dtype in gguf.QUANTIZED_DTYPES and format != "gguf":
            raise Refusal(f"`{dtype}` is a type of GGUF. Add `--format gguf`, or choose fp32, bf16 or fp16.")
        EXPORTERS[format](self.settled(), path, dtype, shard_bytes)


def read_architecture(path: Path, hidden_size: int | None = None) -> Model | None:
    """The model in a file that describes one without weights, if `path` is such a file."""
    models = (kind.read_architecture(path, hidden_size) for kind in READERS)
    return next((model for model in models if model), None)


def spec_of(reference: str, plugins: Plugins) -> ModelSpec:
    """A checkpoint knows its own without its base."""
    checkpoint = run_folder.CheckpointReader.open(reference, Path(reference))
    return (checkpoint or SavedModel.open(reference, plugins)).spec


def runs_inside(output: Path) -> list[RunFolder]:
    """The places for lehr's own run folder, should `output` be one that it wrote as another program."""
    places = (kind.run_inside(output) for kind in READERS)
    return [RunFolder(place) for place in places if place]


def locate_tokenizer(reference: str) -> Path:
    path = hf_hub.locate(reference, hf_hub.SETTINGS)
    if base := peft_folder.tokenizer_place(reference, path):
        return locate_tokenizer(base)
    folder = RunFolder(path.parent if path.name == "tokenizer" else path)
    return (folder.whole_tokenizer() or folder.tokenizer) if folder.is_run else path


def _check_has_weights(reference: str) -> None:
    problem = "which has no weights. Name a trained model."
    if find_preset(reference) and not Path(reference).exists():
        raise Refusal(f"`{reference}` is a preset, {problem}")
    if gguf.is_export(Path(reference)):
        raise Refusal(
            f"`{reference}` is in GGUF, which lehr writes but does not read. Name the model that it came "
            "from. `lehr push` takes its folder as it is, without --format or --dtype."
        )
    for kind in READERS:
        if language := kind.architecture_language(reference):
            raise Refusal(f"`{reference}` is a {language} file, {problem}")
