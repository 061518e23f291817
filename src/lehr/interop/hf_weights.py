"""A Hugging Face folder's tensors ↔ lehr's. Both turn halves of a head in RoPE, so no row moves."""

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
from lehr.interop.hf_config import OWN_TYPE, mismatch, own_config, to_config
from lehr.interop.hf_families import FAMILIES
from lehr.interop.names import renamed
from lehr.interop.tensors import Names, reading, write_in_turn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
INDEX = "model.safetensors.index.json"
# Buffers that some files hold, and that follow from the config.
_DERIVED = re.compile(r".*(inv_freq|\.attn\.(masked_)?bias)")
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def their_name(name: str) -> str:
    """In a Llama."""
    return renamed(name, [rename for part in FAMILIES["llama"].renames.values() for rename in part])


def _names(spec: ModelSpec, model_type: str, prefix: str = "") -> Names:
    """Without `prefix`, if one is given."""
    if model_type == OWN_TYPE:
        return Names(spec, {})
    family = FAMILIES[model_type]
    return Names(spec, family.renames | {"": (*family.renames[""], (f"^{prefix}", ""))}, family.transposed)


def export(
    path: Path,
    spec: ModelSpec,
    weights: Mapping[str, Tensor],
    tokenizer: Tokenizer,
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
    config |= {f"{role}_token_id": tokenizer.id_of(role) for role in ("bos", "eos", "pad")} | {
        "lehr": packing
    }
    names = _names(spec, config["model_type"])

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
    model_type, paths = read_json(folder / "config.json")["model_type"], _weight_files(folder)
    with reading(paths[0]) as file:  # the first GPT-2s were saved without their head's wrapper
        is_bare = model_type == "gpt2" and any(key.startswith(("wte.", "h.")) for key in file.keys())  # noqa: SIM118
    names = _names(spec, model_type, r"transformer\." if is_bare else "")
    found = names.check(paths)
    for key in sorted(found.keys() - names.parts.keys()):
        if not (_DERIVED.fullmatch(key) or (spec.tie_embeddings and key == "lm_head.weight")):
            raise Refusal(f"{found[key]} holds `{key}`, for which config.json has no place.")
    return names.read(found)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if (folder / INDEX).is_file() and (files := read_json(folder / INDEX).get("weight_map")):
        return sorted({folder / Path(name).name for name in files.values()})
    raise Refusal(
        f"{folder} has no model.safetensors. lehr reads no pickled weights; "
        "`save_pretrained` in transformers converts them."
    )
