"""A model that hermes's inference program loads: config.json and weights.safetensors."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from lehr.checkpoint.folder import RunFolder
from lehr.compat.hermes.config import to_config
from lehr.compat.hermes.definition import (
    is_hermes_config,
    is_mal,
    read_definition,
    report_surprises,
    to_model,
)
from lehr.compat.hermes.tree import Node, Text, parse_json
from lehr.config.model import Model
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.files import explaining_map, explaining_write, read_json, write_json, write_text, writing_folder
from lehr.formats import hf_hub
from lehr.formats.heritage import write_licence
from lehr.formats.reader import Reader

if TYPE_CHECKING:
    from torch import Tensor

    from lehr.saved import SavedModel

log = logging.getLogger(__name__)

CONFIG = "config.json"
WEIGHTS = "weights.safetensors"
STATE = "training-state.json"
RUN = "lehr"  # the run folder inside an output of `lehr hermes`
END_TOKENS = ("<eos>", "<|endoftext|>", "</s>", "<|end_of_text|>", "<|eot_id|>")  # hermes takes the first
_BY_TOKEN = ("embedding.weight", "head.weight", "head_bias")


@dataclass(frozen=True)
class HermesReader(Reader):
    weights_file: Path

    keeps_tokenizer_apart = True

    @property
    def is_lasting(self) -> bool:
        """A trainer's output is overwritten when its run goes on."""
        return not (self.folder / STATE).exists()

    @classmethod
    def open(cls, reference: str, path: Path) -> Reader | None:
        """A folder, its config under any name, or its weights."""
        if not path.is_file():
            return cls._open_config(reference, path / CONFIG)
        if path.suffix.lower() == ".json":
            return cls._open_config(str(path.parent), path)
        if path.suffix.lower() == ".safetensors" and (definition := trained_definition(path)):
            return cls._open_weights(reference, definition, path)
        return None

    @classmethod
    def _open_config(cls, reference: str, path: Path) -> Reader | None:
        if not path.is_file() or not is_hermes_config(read_json(path)):
            return None
        return cls._open_weights(reference, read_definition(path), path.with_name(WEIGHTS))

    @classmethod
    def _open_weights(cls, reference: str, definition: Node, weights: Path) -> Reader:
        spec = to_model(definition).spec()
        notes = notes_of(weights) if weights.exists() else {}
        context_length = notes.get("context_length") or definition["max_seq_len"]
        return cls(reference, weights.parent, spec, context_length, dict(notes.get("packing") or {}), weights)

    def tensors(self) -> Iterator[tuple[str, "Tensor"]]:
        from lehr.compat.hermes.weights import read_weights

        hf_hub.locate(self.reference, hf_hub.SETTINGS + hf_hub.WEIGHTS)  # fetches those of a hub id
        return read_weights(self.weights_file, self.spec)

    def tokenizer_folders(self) -> list[Path]:
        """hermes-train keeps no tokenizer beside its weights; `lehr hermes` has it in its run folder."""
        run = RunFolder(self.run_inside(self.folder))
        return [(run.is_run and run.whole_tokenizer()) or run.tokenizer, self.folder]

    def as_trained(self, tokenizer: Tokenizer) -> Tokenizer:
        """hermes puts no token before a text, in training or in a prompt."""
        if tokenizer.leading_ids and self.packing.get("separators", "eos") == "eos":
            return tokenizer.without_leading_ids()
        return tokenizer

    @classmethod
    def architecture_language(cls, reference: str) -> str | None:
        return "MAL" if is_mal(reference) else None

    @classmethod
    def read_architecture(cls, path: Path, hidden_size: int | None) -> Model | None:
        is_json = path.suffix.lower() == ".json" and path.is_file()
        if not is_json and not is_mal(path):
            return None
        definition = read_definition(path)
        if is_json and not is_hermes_config(definition):
            return None
        model = to_model(definition, hidden_size)
        report_surprises(definition)
        return model

    @classmethod
    def run_inside(cls, output: Path) -> Path:
        return output / RUN


def notes_of(weights: Path) -> dict[str, Any]:
    """What lehr has put into the file's header: `config`, `context_length` and `packing`."""
    try:
        with explaining_map(weights), safe_open(weights, "numpy") as file:
            notes = (file.metadata() or {}).get("lehr")
    except (SafetensorError, OSError) as error:
        raise Refusal(
            f"Cannot read {weights} as safetensors: {error}. Check the path, or copy it again."
        ) from None
    return parse_json(Text(f"the header of {weights}", notes)) if notes else {}


def trained_definition(weights: Path) -> Node | None:
    """The model that these weights were trained as: by the config.json beside them, or by their header."""
    beside = weights.with_name(CONFIG)
    own = notes_of(weights).get("config")
    if own and weights.name != WEIGHTS:  # a copy under another name may lie beside any config
        return own
    if beside.is_file():
        definition = read_definition(beside)
        if is_hermes_config(definition):
            return definition
    return own


def end_token(tokenizer: Tokenizer) -> str | None:
    return next((token for token in END_TOKENS if tokenizer.backend.token_to_id(token) is not None), None)


def export(saved: "SavedModel", path: Path, dtype: str | None, shard_bytes: int | None) -> None:
    from lehr.compat.hermes.weights import write_weights

    if dtype not in (None, "fp32") or shard_bytes:
        raise Refusal("hermes reads one file in fp32. Leave out --dtype and --shard-bytes.")
    spec = saved.spec
    config = to_config(spec, saved.context_length)  # refuses before the weights are read
    tokenizer = saved.tokenizer()
    weights = saved.reader.weights()
    if spec.vocab_size > tokenizer.size:
        log.warning(
            f"hermes wants a table of the tokenizer's size, so rows from {tokenizer.size} on are left out."
        )
        weights = {
            name: weight[: tokenizer.size] if name in _BY_TOKEN else weight
            for name, weight in weights.items()
        }
        spec = replace(spec, vocab_size=tokenizer.size)
        config = to_config(spec, saved.context_length)
    with explaining_write(path), writing_folder(path) as folder:
        write_json(folder / CONFIG, config)
        notes = {"config": config, "context_length": saved.context_length, "packing": saved.packing}
        write_weights(folder / WEIGHTS, spec, weights, notes)
        write_text(folder / "tokenizer.json", _definition_for_hermes(tokenizer))
        write_licence(folder, saved.heritage())


def _definition_for_hermes(tokenizer: Tokenizer) -> str:
    ours = tokenizer.settings["eos_token"]
    theirs = end_token(tokenizer)
    if theirs and theirs != ours:
        log.warning(f"hermes will stop at `{theirs}`, and this model ends its texts with `{ours}`.")
    if theirs:
        return tokenizer.definition
    log.warning(f"hermes does not know the end token `{ours}`, so its tokenizer.json calls it `<eos>`.")
    parts = json.loads(tokenizer.definition)
    for token in parts["added_tokens"]:
        if token["content"] == ours:
            token["content"] = "<eos>"
    vocabulary = parts["model"]["vocab"]
    if isinstance(vocabulary, list):  # a Unigram's, of tokens and scores
        parts["model"]["vocab"] = [
            ["<eos>" if token == ours else token, score] for token, score in vocabulary
        ]
    elif ours in vocabulary:
        vocabulary["<eos>"] = vocabulary.pop(ours)
    return json.dumps(parts, ensure_ascii=False)
