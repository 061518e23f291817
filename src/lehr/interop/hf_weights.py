"""A Hugging Face folder's tensors ↔ lehr's. Only the names differ: both turn halves of a head in RoPE."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from lehr.checkpoint.checkpoint import save_tensors
from lehr.config import ModelSpec
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.files import explaining_write, read_json, writing_folder
from lehr.interop.hf_config import to_config

_RENAMES = (
    (r"^embedding\.", "model.embed_tokens."),
    (r"^norm\.", "model.norm."),
    (r"^head\.", "lm_head."),
    (r"^blocks\.", "model.layers."),
    (r"\.mixer_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.mixer\.([qk]_norm)\.", r".self_attn.\1."),
    (r"\.mixer\.([qkvo])(ut)?\.", r".self_attn.\1_proj."),
    (r"\.ffn\.(\w+)\.", r".mlp.\1_proj."),
)


def their_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def export(
    path: Path,
    spec: ModelSpec,
    weights: Mapping[str, Tensor],
    tokenizer: Tokenizer,
    context_length: int,
    packing: dict[str, Any],
) -> None:
    """`packing` is how documents were joined in training, which `lehr eval` does likewise."""
    special = {f"{role}_token_id": tokenizer.id_of(role) for role in ("bos", "eos", "pad")}
    config = to_config(spec, context_length) | special | {"lehr": packing}
    with explaining_write(path), writing_folder(path) as folder:
        tensors = {their_name(name): tensor.detach().cpu() for name, tensor in weights.items()}
        save_tensors(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        tokenizer.save(folder)


def read_weights(folder: Path, spec: ModelSpec) -> Iterator[tuple[str, Tensor]]:
    """Each of the spec's tensors under lehr's name. A missing, surplus or misshapen one is refused."""
    parameters = spec.parameters()
    wanted = {their_name(name): name for name in parameters}
    for path in _weight_files(folder):
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118, not a mapping
                    if key not in wanted:
                        if key.endswith("inv_freq") or (spec.tie_embeddings and key == "lm_head.weight"):
                            continue  # both follow from the rest
                        raise Refusal(f"{path} holds `{key}`, for which config.json has no place.")
                    name, tensor = wanted.pop(key), file.get_tensor(key)
                    if tensor.shape != (shape := parameters[name].shape):
                        raise Refusal(f"{path}: `{key}` is {tuple(tensor.shape)}; config.json says {shape}.")
                    yield name, tensor
        except (SafetensorError, OSError) as error:
            raise Refusal(f"Cannot read {path}: {error}. Download or copy it again.") from None
    if wanted:
        raise Refusal(f"{folder} lacks the tensor `{next(iter(wanted))}`. Download or copy it again.")


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if (index := folder / "model.safetensors.index.json").is_file():
        return sorted({folder / Path(name).name for name in read_json(index).get("weight_map", {}).values()})
    raise Refusal(
        f"{folder} has no model.safetensors. lehr reads no pickled weights; "
        "`save_pretrained` in transformers converts them."
    )
