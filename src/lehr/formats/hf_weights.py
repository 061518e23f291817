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
from lehr.formats.hf_config import OWN_TYPE, mismatch, own_config, text_config, to_config
from lehr.formats.hf_families import FAMILIES, QWEN3_5
from lehr.formats.names import renamed
from lehr.formats.tensors import Names, reading, write_in_turn

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
INDEX = "model.safetensors.index.json"
# Buffers that some files hold, and that follow from the config.
_DERIVED = re.compile(r".*(inv_freq|\.attn\.(masked_)?bias)")
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_LANGUAGE_MODEL, _BESIDE_TEXT = "model.language_model.", ("model.visual.", "mtp.")


def their_name(name: str) -> str:
    """In a Llama."""
    return renamed(name, [rename for part in FAMILIES["llama"].renames.values() for rename in part])


def names_in(spec: ModelSpec, model_type: str, prefix: tuple[str, str] = ("", "")) -> Names:
    """`prefix` is a pattern at the start of the family's names, and what a file has in its place."""
    if model_type == OWN_TYPE:
        return Names(spec, {})
    family, wrapper = FAMILIES[model_type], (f"^{prefix[0]}", prefix[1])
    return Names(spec, family.renames | {"": (*family.renames[""], wrapper)}, family.transposed)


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
    config = (own_config if own_format or mismatch(spec) else to_config)(spec, context_length)
    config |= {f"{role}_token_id": tokenizer and tokenizer.id_of(role) for role in ("bos", "eos", "pad")}
    config |= {"lehr": packing}
    names = names_in(spec, config["model_type"])

    def type_of(name: str) -> torch.dtype:
        found = DTYPES[dtype] if dtype else weights[name].dtype
        return found if found in DTYPES.values() else torch.float32

    def fetch(key: str) -> Tensor:
        tensor = names.joined(key, weights).to(outline[key].dtype)
        if dtype == "fp16" and tensor.isinf().any():
            raise Failure(f"`{key}` holds a value that is too large for fp16. Export in bf16 or fp32.")
        return tensor

    outline = {
        key: torch.empty(names.shape(key), dtype=type_of(parts[0]), device="meta")
        for key, parts in names.parts.items()
        if parts[0] in weights
    }
    config |= dict.fromkeys(("dtype", "torch_dtype"), str(type_of("embedding.weight")).removeprefix("torch."))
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
    model_type, paths = text_config(read_json(folder / "config.json"))["model_type"], _weight_files(folder)
    keys = [key for path in paths for key in _keys_in(path)]
    prefix = "", ""
    if model_type == "gpt2" and any(key.startswith(("wte.", "h.")) for key in keys):
        prefix = r"transformer\.", ""  # the first GPT-2s were saved without their head's wrapper
    elif any(key.startswith(_LANGUAGE_MODEL) for key in keys):
        prefix = r"model\.", _LANGUAGE_MODEL
    names = names_in(spec, model_type, prefix)
    found = names.check(paths)
    beside = {key for key in found if model_type == QWEN3_5 and key.startswith(_BESIDE_TEXT)}
    for key in sorted(found.keys() - names.parts.keys() - beside):
        if not (_DERIVED.fullmatch(key) or (spec.tie_embeddings and key == "lm_head.weight")):
            raise Refusal(f"{found[key]} holds `{key}`, for which config.json has no place.")
    if beside:
        log.warning(
            f"Only the text model is read: {len(beside):,} tensors for images and drafts are left out."
        )
    return names.read(found)


def _keys_in(path: Path) -> list[str]:
    with reading(path) as file:
        return file.keys()


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if (folder / INDEX).is_file() and (files := read_json(folder / INDEX).get("weight_map")):
        return sorted({folder / Path(name).name for name in files.values()})
    raise Refusal(
        f"{folder} has no model.safetensors. lehr reads no pickled weights; "
        "`save_pretrained` in transformers converts them."
    )
