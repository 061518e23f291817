"""A Hugging Face folder that no family of lehr's reads, in and out through transformers itself."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from lehr.config.model import MAX_LAYERS
from lehr.errors import Refusal
from lehr.formats import hf_hub, quantization
from lehr.formats.general_weights import GeneralWeights
from lehr.formats.heritage import Heritage, read_processors
from lehr.formats.hf_config import NOTES, length_in, notes_in
from lehr.formats.hf_files import has_own_head
from lehr.formats.reader import USUAL_CONTEXT_LENGTH, Reader
from lehr.formats.stored_types import StoredTypes, with_four_bit
from lehr.model.general import library
from lehr.model.general.describe import described_general, failure_of, positions_in
from lehr.spec.general import Config, GeneralSpec, config_of, undescribed

_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layers", "n_layer")


@dataclass(frozen=True)
class GeneralReader(Reader):
    """Unlike the other kinds, it needs torch to open."""

    spec: GeneralSpec

    @classmethod
    def open(cls, reference: str, path: Path) -> Reader:
        """`path` is the config."""
        given = quantization.dequantized_config(path)
        packing = notes_in(given, path)
        noted_length = length_in(packing, "context_length", path)
        packing.pop("context_length", None)
        given.pop(NOTES, None)
        try:
            spec, positions = _spec_and_positions(given, is_untied=has_own_head(path.parent))
        except Refusal as refusal:
            raise Refusal(f"{path}: {refusal}") from None
        length = spec.position_table or noted_length or positions or USUAL_CONTEXT_LENGTH
        return cls(reference, path.parent, spec, length, packing, notices=tuple(_notices(given, spec)))

    def heritage(self) -> Heritage:
        processors = read_processors(self.folder)
        return super().heritage() | library.cleaned(processors)  # they too may name code

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self.weights().items())

    def weights(self) -> GeneralWeights:
        return GeneralWeights(hf_hub.locate(self.reference, hf_hub.SETTINGS + hf_hub.WEIGHTS), self.spec)

    def stored_types(self, may_fetch: bool) -> StoredTypes:
        types = super().stored_types(may_fetch)
        return with_four_bit(types, self.folder, self.spec, lambda: self.weights().nf4_names())


def exported_config(spec: GeneralSpec, context_length: int, packing: dict[str, Any]) -> Config:
    """The base's. Its positions and its padding token may be a part of what it computes, so they stay."""
    return config_of(spec) | {NOTES: packing | {"context_length": context_length}}


def untied_config(config: Config) -> Config:
    untied = {"tie_word_embeddings": False}
    inner = config.get("text_config")
    return config | untied | ({"text_config": inner | untied} if inner else {})


def _spec_and_positions(given: Config, is_untied: bool) -> tuple[GeneralSpec, int]:
    _check(given)
    config = library.cleaned(given)
    try:
        config = library.text_config(untied_config(config) if is_untied else config)
        model = library.outline(config)
        config["architectures"] = [type(model).__name__]
        spec = undescribed(config, library.text_settings(model).vocab_size)
    except Exception as error:
        raise failure_of(error, config["model_type"]) from error
    return described_general(spec), positions_in(model)


def _notices(given: Config, spec: GeneralSpec) -> Iterator[str]:
    if config_of(spec)["model_type"] != given["model_type"]:
        yield "Only its text model is read."
    if "auto_map" in given:
        yield f"The code that `auto_map` names is not run, but transformers' {spec.architecture}."


def _check(config: Config) -> None:
    model_type = str(config.get("model_type"))
    if not library.is_installed():
        problem = f"lehr has no `{model_type}` architecture of its own, and takes others from transformers."
        raise Refusal(f"{problem} {library.INSTALL}")
    if not library.has_causal_model(model_type):
        problem = f"neither lehr nor transformers {library.version()} has a causal `{model_type}` model"
        if "auto_map" in config:
            raise Refusal(f"{problem}, and lehr runs no code that comes with a model. Choose another.")
        raise Refusal(f"{problem}. Upgrade transformers, or choose another model.")
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        if (settings := part.get(quantization.SETTINGS)) is not None:
            method = quantization.method_of(settings)
            raise Refusal(f"this `{model_type}` model has a `{method}`. Choose one without it.")
        for key, value in part.items():
            if key.endswith(("_layer", "_layers")) and isinstance(value, int) and value > MAX_LAYERS:
                raise Refusal(f"`{key}` is past the limit of {MAX_LAYERS:,} layers. Restore the file.")
    for key in _LAYER_COUNTS:
        if isinstance(config.get(key), int) and config[key] < 1:
            raise Refusal(f"`{key}: {config[key]}` would leave out every layer. Restore the file.")
