"""A Hugging Face folder's tensors ↔ lehr's. Both turn halves of a head in RoPE, so no row moves."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor

from lehr.config import ModelSpec
from lehr.config.run import Export
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Failure, Refusal
from lehr.files import explaining_write, read_json, write_json, write_text, writing_folder
from lehr.formats.hf_config import family_of, own_config, read_naming
from lehr.formats.names import Naming, matches
from lehr.formats.tensors import Names, shapes_in, write_in_turn
from lehr.model.network import type_of

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
INDEX = "model.safetensors.index.json"
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def export(
    path: Path,
    spec: ModelSpec,
    weights: Mapping[str, Tensor],
    tokenizer: Tokenizer | None,
    context_length: int,
    packing: dict[str, Any],
    *,
    dtype: str | None = None,
    shard_bytes: int = Export.shard_bytes,
    card: str | None = None,
    own_format: bool = False,
) -> None:
    """`packing` is how documents were joined in training, which `lehr eval` does likewise."""
    family = None if own_format else family_of(spec)
    names = Names(spec, family.naming if family else Naming())
    outline = _outline(names, weights, dtype)

    def fetch(key: str) -> Tensor:
        tensor = names.joined(key, weights).to(outline[key].dtype)
        if dtype == "fp16" and tensor.isinf().any():
            raise Failure(f"`{key}` holds a value that is too large for fp16. Export in bf16 or fp32.")
        return tensor

    config = family.write(spec, context_length) if family else own_config(spec, context_length)
    for role in ("bos", "eos", "pad"):
        config[f"{role}_token_id"] = tokenizer.id_of(role) if tokenizer else None
    config["lehr"] = packing
    first_dtype = str(next(iter(outline.values())).dtype).removeprefix("torch.")
    config |= {"dtype": first_dtype, "torch_dtype": first_dtype}  # for transformers 5 and 4

    with explaining_write(path):
        with writing_folder(path) as folder:
            _write_shards(folder, outline, fetch, shard_bytes)
            write_json(folder / "config.json", config)
            if tokenizer:
                tokenizer.save(folder)
            if card:
                write_text(folder / "README.md", card)
            written = {file.name for file in folder.iterdir()}
        for file in path.iterdir():  # an earlier export may have had other shards
            if _WEIGHT_FILE.fullmatch(file.name) and file.name not in written:
                file.unlink()


def _outline(names: Names, weights: Mapping[str, Tensor], dtype: str | None) -> dict[str, Tensor]:
    """Each tensor's shape and type in the export, without its values."""
    outline = {}
    for key, parts in names.parts.items():
        if parts[0] not in weights:
            continue
        stored_as = DTYPES[dtype] if dtype else weights[parts[0]].dtype
        if stored_as not in DTYPES.values():
            stored_as = torch.float32
        stored_as = type_of(names.parameters[parts[0]], stored_as)
        outline[key] = torch.empty(names.shape(key), dtype=stored_as, device="meta")
    return outline


def _write_shards(
    folder: Path, outline: dict[str, Tensor], fetch: Callable[[str], Tensor], shard_bytes: int
) -> None:
    split = split_torch_state_dict_into_shards(outline, max_shard_size=shard_bytes)
    for name, keys in split.filename_to_tensors.items():
        write_in_turn(folder / name, {key: outline[key] for key in keys}, fetch)
    if split.is_sharded:
        write_json(folder / INDEX, {"metadata": split.metadata, "weight_map": split.tensor_to_filename})


def read_weights(folder: Path, spec: ModelSpec) -> Iterator[tuple[str, Tensor]]:
    """Each of the spec's tensors under lehr's name. A missing, surplus or misshapen one is refused."""
    paths = _weight_files(folder)
    naming = read_naming(folder).as_stored(key for path in paths for key in shapes_in(path))
    names = Names(spec, naming)
    files = names.check(paths)
    left_out = {key for key in files if matches(naming.left_out, key)}
    for key in sorted(files.keys() - names.parts.keys() - left_out):
        is_tied_copy = key == "lm_head.weight" and spec.tie_embeddings
        if not is_tied_copy and not matches(naming.derived, key):
            raise Refusal(f"{files[key]} holds `{key}`, for which config.json has no place.")
    if left_out:
        log.warning(
            f"Only the text model is read: {len(left_out):,} tensors for images and drafts are left out."
        )
    return names.read(files)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if (folder / INDEX).is_file() and (files := read_json(folder / INDEX).get("weight_map")):
        return sorted({folder / Path(name).name for name in files.values()})
    raise Refusal(
        f"{folder} has no model.safetensors. lehr reads no pickled weights; "
        "`save_pretrained` in transformers converts them."
    )
