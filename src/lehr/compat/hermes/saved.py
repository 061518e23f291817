"""A model that hermes's inference program loads: config.json and weights.safetensors."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from lehr.compat.hermes.config import to_config
from lehr.compat.hermes.definition import is_hermes_config, read_definition
from lehr.compat.hermes.tree import Node, Text, parse_json
from lehr.config import ModelSpec
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.files import explaining_map, explaining_write, write_json, write_text, writing_folder

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

CONFIG, WEIGHTS = "config.json", "weights.safetensors"
RUN = "lehr"  # the run folder inside an output of `lehr hermes`
END_TOKENS = ("<eos>", "<|endoftext|>", "</s>", "<|end_of_text|>", "<|eot_id|>")  # hermes takes the first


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
    return definition if beside.is_file() and is_hermes_config(definition := read_definition(beside)) else own


def end_token(tokenizer: Tokenizer) -> str | None:
    return next((token for token in END_TOKENS if tokenizer.backend.token_to_id(token) is not None), None)


def export(
    path: Path,
    spec: ModelSpec,
    weights: Mapping[str, "Tensor"],
    tokenizer: Tokenizer,
    context_length: int,
    packing: dict[str, Any],
) -> None:
    from lehr.compat.hermes.weights import write_weights

    if spec.vocab_size > tokenizer.size:
        log.warning(
            f"hermes wants a table of the tokenizer's size, so rows from {tokenizer.size} on are left out."
        )
        tables = ("embedding.weight", "head.weight", "head_bias")
        weights = {name: w[: tokenizer.size] if name in tables else w for name, w in weights.items()}
        spec = replace(spec, vocab_size=tokenizer.size)
    config = to_config(spec, context_length)
    with explaining_write(path), writing_folder(path) as folder:
        write_json(folder / CONFIG, config)
        notes = {"config": config, "context_length": context_length, "packing": packing}
        write_weights(folder / WEIGHTS, spec, weights, notes)
        write_text(folder / "tokenizer.json", _definition_for_hermes(tokenizer))


def _definition_for_hermes(tokenizer: Tokenizer) -> str:
    ours, theirs = tokenizer.settings["eos_token"], end_token(tokenizer)
    if theirs and theirs != ours:
        log.warning(f"hermes will stop at `{theirs}`, and this model ends its texts with `{ours}`.")
    if theirs:
        return tokenizer.definition
    log.warning(f"hermes does not know the end token `{ours}`, so its tokenizer.json calls it `<eos>`.")
    parts = json.loads(tokenizer.definition)
    for token in parts["added_tokens"]:
        token["content"] = "<eos>" if token["content"] == ours else token["content"]
    vocabulary = parts["model"]["vocab"]
    if isinstance(vocabulary, list):  # a Unigram's, of tokens and scores
        parts["model"]["vocab"] = [
            ["<eos>" if token == ours else token, score] for token, score in vocabulary
        ]
    elif ours in vocabulary:
        vocabulary["<eos>"] = vocabulary.pop(ours)
    return json.dumps(parts, ensure_ascii=False)
