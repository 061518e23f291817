"""A Hugging Face folder's tensors ↔ lehr's. Both turn halves of a head in RoPE, so no row moves."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from lehr.checkpoint.checkpoint import save_tensors
from lehr.config import ModelSpec
from lehr.data.tokenizer import Tokenizer
from lehr.errors import Refusal
from lehr.files import explaining_write, read_json, writing_folder
from lehr.interop.hf_config import OWN_TYPE, mismatch, own_config, to_config
from lehr.interop.tensors import MAMBA, Names, Renames, reading, renamed

_ATTENTION = (
    (r"\.mixer\.([qk]_norm)\.", r".self_attn.\1."),
    (r"\.mixer\.([qkvo])(ut)?\.", r".self_attn.\1_proj."),
)
_MAMBA = (*MAMBA, (r"\.a_log", ".A_log"), (r"\.skip", ".D"))
_LLAMA = (
    (r"^embedding\.", "model.embed_tokens."),
    (r"^norm\.", "model.norm."),
    (r"^head\.", "lm_head."),
    (r"^blocks\.", "model.layers."),
    (r"\.mixer_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.ffn\.(\w+)\.", r".mlp.\1_proj."),
)
_RENAMES: dict[str, dict[str, Renames]] = {
    OWN_TYPE: {},
    "llama": {"attention": _ATTENTION, "": _LLAMA},
    "mamba": {
        "mamba": _MAMBA,
        "": (
            *_LLAMA,
            (r"^model\.", "backbone."),
            ("embed_tokens", "embeddings"),
            ("input_layernorm", "norm"),
            (r"^backbone\.norm\.", "backbone.norm_f."),
        ),
    },
    "jamba": {
        "attention": _ATTENTION,
        "mamba": (
            *_MAMBA,
            (r"\.mixer\.(dt|b|c)(_in)?_norm", r".mixer.\1_layernorm"),
            (r"\.mixer\.", ".mamba."),
        ),
        "": (
            *_LLAMA,
            (r"^model\.norm\.", "model.final_layernorm."),
            ("post_attention_", "pre_ff_"),
            (r"\.mlp\.", ".feed_forward."),
        ),
    },
}


def their_name(name: str) -> str:
    """In a Llama."""
    return renamed(name, (*_ATTENTION, *_LLAMA))


def _names(spec: ModelSpec, config: dict[str, Any]) -> Names:
    return Names(spec, _RENAMES.get(config["model_type"], _RENAMES["llama"]))


def export(
    path: Path,
    spec: ModelSpec,
    weights: Mapping[str, Tensor],
    tokenizer: Tokenizer,
    context_length: int,
    packing: dict[str, Any],
    own_format: bool = False,
) -> None:
    """`packing` is how documents were joined in training, which `lehr eval` does likewise."""
    config = (own_config if own_format or mismatch(spec) else to_config)(spec, context_length)
    config |= {f"{role}_token_id": tokenizer.id_of(role) for role in ("bos", "eos", "pad")} | {
        "lehr": packing
    }
    with explaining_write(path), writing_folder(path) as folder:
        save_tensors(_names(spec, config).join(weights), folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        tokenizer.save(folder)


def read_weights(folder: Path, spec: ModelSpec) -> Iterator[tuple[str, Tensor]]:
    """Each of the spec's tensors under lehr's name. A missing, surplus or misshapen one is refused."""
    names, paths = _names(spec, read_json(folder / "config.json")), _weight_files(folder)
    found = names.check(paths, names.shape)
    for key in found.keys() - names.parts.keys():
        follows_from_the_rest = key.endswith("inv_freq") or (spec.tie_embeddings and key == "lm_head.weight")
        if not follows_from_the_rest:
            raise Refusal(f"{found[key]} holds `{key}`, for which config.json has no place.")
    for path in paths:
        with reading(path) as file:
            for key in (key for key in names.parts if found[key] == path):
                yield from names.split(key, file.get_tensor(key))


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if (index := folder / "model.safetensors.index.json").is_file():
        return sorted({folder / Path(name).name for name in read_json(index).get("weight_map", {}).values()})
    raise Refusal(
        f"{folder} has no model.safetensors. lehr reads no pickled weights; "
        "`save_pretrained` in transformers converts them."
    )
