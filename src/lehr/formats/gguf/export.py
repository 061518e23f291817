"""`--format gguf`: a folder with the file that llama.cpp runs, and a Modelfile for Ollama.

Whatever stands in the way is found from the spec and the tokenizer, so a plan can name it without weights.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lehr.checkpoint.seals import CARD
from lehr.config import ModelSpec
from lehr.data.chat import with_template
from lehr.data.tokenizer import Tokenizer
from lehr.data.tokenizer_folder import stop_ids_in
from lehr.errors import Refusal
from lehr.files import explaining_write, write_text, writing_folder
from lehr.formats.gguf.architectures import Keys
from lehr.formats.gguf.chat import prompt_of, template_metadata, trial_chats
from lehr.formats.gguf.fit import architecture_for
from lehr.formats.gguf.modelfile import MODELFILE, modelfile
from lehr.formats.gguf.padding import padded
from lehr.formats.gguf.sampling import sampling_metadata, sampling_parameters
from lehr.formats.gguf.settings import model_settings
from lehr.formats.gguf.vocabulary import Vocabulary
from lehr.formats.heritage import Heritage, write_licence

if TYPE_CHECKING:
    from lehr.saved import SavedModel

log = logging.getLogger(__name__)

WEIGHTS_FILE = "model.gguf"
USUAL_DTYPE = "fp16"
QUANTIZED_DTYPES = ("q8_0", "q4_0")


def is_export(path: Path) -> bool:
    """A GGUF file, or a folder with nothing else to load."""
    if path.is_file():
        return path.suffix == ".gguf"
    return (path / WEIGHTS_FILE).is_file() and not any(path.glob("*.json"))


def obstacle(spec: ModelSpec, context_length: int, tokenizer: Tokenizer | None) -> str | None:
    """Why this model cannot become a GGUF file, if it cannot. Without a tokenizer, the rest is judged."""
    try:
        architecture_for(spec, context_length)
        if tokenizer:
            _vocabulary(tokenizer)
    except Refusal as refusal:
        return str(refusal)
    return None


def export(saved: "SavedModel", path: Path, dtype: str | None, shard_bytes: int | None) -> None:
    if shard_bytes:
        raise Refusal("A GGUF export is one file. Leave out --shard-bytes; `llama-gguf-split` can cut it.")
    heritage = saved.heritage()
    generation = heritage.get("generation", {})
    tokenizer = _with_all_stops(saved.tokenizer(), generation)
    try:
        architecture = architecture_for(saved.spec, saved.context_length)
        vocabulary = _vocabulary(tokenizer)
    except Refusal as refusal:
        raise Refusal(f"{refusal} Export it with `--format hf` or `--format lehr`.") from None
    # lehr never samples the rows that a table has to spare, and llama.cpp would.
    spec = replace(saved.spec, vocab_size=min(saved.spec.vocab_size, tokenizer.size))
    metadata = _about(spec, vocabulary, heritage) | sampling_metadata(generation)
    metadata |= model_settings(architecture, padded(architecture, spec), saved.context_length)
    metadata |= vocabulary.metadata(spec.vocab_size) | template_metadata(tokenizer, vocabulary.start)
    parameters = sampling_parameters(generation)
    for notice in vocabulary.notices():
        log.warning(notice)
    for switch in spec.rope_switches:
        parameters["num_ctx"] = switch
        log.warning(
            "llama.cpp picks LongRoPE's factors by the size of its context, and lehr by that of the text. "
            f"For texts of up to {switch} tokens, run it with `-c {switch}`."
        )

    from lehr.formats.gguf.tensors import entries
    from lehr.formats.gguf.writer import write_file

    tensors = list(entries(architecture, spec, saved.reader.weights()))
    with explaining_write(path), writing_folder(path) as folder:
        write_file(folder / WEIGHTS_FILE, architecture.name, metadata, tensors, dtype or USUAL_DTYPE)
        write_text(folder / MODELFILE, modelfile(WEIGHTS_FILE, architecture.name, vocabulary, parameters))
        write_licence(folder, heritage)
        if card := saved.card("gguf", WEIGHTS_FILE):
            write_text(folder / CARD, card)


def _vocabulary(tokenizer: Tokenizer) -> Vocabulary:
    prompts = (prompt_of(tokenizer, messages) for messages in trial_chats())
    return Vocabulary.of(tokenizer, [prompt for prompt in prompts if prompt])


def _with_all_stops(tokenizer: Tokenizer, generation: dict[str, Any]) -> Tokenizer:
    """The end token, what ends an answer in the template, then those of the tokenizer and of the base."""
    first = replace(tokenizer, stop_ids=(tokenizer.eos_id,))
    if tokenizer.chat_template:
        try:
            first = with_template(first, "own")
        except Refusal as refusal:
            log.warning(f"The file has the chat template, though in lehr {refusal}")
    inherited = [stop for stop in stop_ids_in(generation) if stop < tokenizer.size]
    return replace(
        tokenizer, stop_ids=tuple(dict.fromkeys([*first.stop_ids, *tokenizer.stop_ids, *inherited]))
    )


def _about(spec: ModelSpec, vocabulary: Vocabulary, heritage: Heritage) -> Keys:
    licence = heritage.get("licence", {})
    about = {
        "name": vocabulary.model_name(spec.name),
        "description": spec.description,
        "license": licence.get("license"),
        "license.name": licence.get("license_name"),
        "license.link": licence.get("license_link"),
    }
    return {f"general.{key}": text for key, text in about.items() if text and isinstance(text, str)}
