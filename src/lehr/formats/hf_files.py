"""The safetensors files of a Hugging Face folder, as far as they can be read without torch."""

import logging
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from lehr.errors import Refusal
from lehr.files import read_json, tensor_spans

log = logging.getLogger(__name__)

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
HEAD = "lm_head.weight"
HEADS = (HEAD, f"language_model.{HEAD}")  # the second in a multimodal model
EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "backbone.embeddings.weight")
_BLOCK_BYTES = 1 << 20


def weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE).is_file():
        return [folder / SINGLE]
    if (folder / INDEX).is_file() and (files := read_json(folder / INDEX).get("weight_map")):
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise Refusal(f"{folder / INDEX}: `weight_map` must name each tensor's file. Restore the file.")
        return sorted({folder / Path(name).name for name in files.values()})
    raise Refusal(
        f"{folder} has no model.safetensors. lehr reads no pickled weights; "
        "`save_pretrained` in transformers converts them."
    )


def warn_of_adapter(folder: Path) -> None:
    if (folder / "adapter_config.json").is_file():
        log.warning(f"The adapter in {folder} is not applied. If the weights lack it, merge it with peft.")


def has_own_head(folder: Path) -> bool:
    """Whether a head is stored that is no copy of the embedding. transformers then does not tie the two."""
    try:
        places = {key: place for path in weight_files(folder) for key, place in _places(path)}
        embedding = next((key for key in places if key.endswith(EMBEDDINGS)), None)
        head = next((key for key in HEADS if key in places), None)
        if head is None or embedding is None:
            return False
        pairs = zip_longest(_blocks(*places[head]), _blocks(*places[embedding]))
        return any(left != right for left, right in pairs)
    except (Refusal, OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return False  # files that are missing or damaged are refused when the weights are read


def _places(path: Path) -> Iterator[tuple[str, tuple[Path, int, int]]]:
    """Each tensor's file, with its first byte and its end. The library gives bf16 only to torch."""
    for key, span in tensor_spans(path).items():
        yield key, (path, span.start, min(span.stop, path.stat().st_size))


def _blocks(path: Path, start: int, end: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        for place in range(start, end, _BLOCK_BYTES):
            yield file.read(min(_BLOCK_BYTES, end - place))
